import os
import subprocess
import sys

import pytest

from cagserver import state
from cagserver.errors import CagError
from cagserver.state import State, erase_folder
from support.model import TINY_MODEL
from support.servers import run_cag

HOLDER = """
import pathlib, sys
from cagserver.state import State
state = State(pathlib.Path(sys.argv[1]))
state.claim()
print(flush=True)
input()
"""


def test_a_second_server_is_refused_and_other_commands_are_not(serve, tmp_path):
    first = serve()
    first.cache("Kept?")
    second = run_cag(tmp_path, "serve", "kb", "--port", 0, "--model", "never fetched")
    assert (second.returncode, "Traceback" in second.stderr) == (1, False)
    assert "already in use by a server" in " ".join(second.stderr.split())
    assert first.cag("status").returncode == 0
    assert run_cag(tmp_path, "check", "kb", "--model", TINY_MODEL).returncode == 0
    first.stop()
    assert serve().cache("Kept?") == "exact"


def test_a_killed_server_leaves_the_folder_free(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_CLAIM_SECONDS", 0)
    command, successor = [sys.executable, "-c", HOLDER, tmp_path], State(tmp_path)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(CagError, match="already in use"):
            successor.claim()
        holder.kill()
    successor.claim()
    successor.release()


def test_a_file_that_vanishes_meanwhile_does_not_stop_an_erasure(tmp_path, monkeypatch):
    (folder := tmp_path / "tenant").mkdir()
    for name in "abc":
        (folder / name).touch()
    unlink = os.unlink

    def too_late(*args, **more):
        monkeypatch.setattr(os, "unlink", unlink)
        unlink(*args, **more)
        raise FileNotFoundError

    monkeypatch.setattr(os, "unlink", too_late)
    erase_folder(folder)
    assert not folder.exists()
