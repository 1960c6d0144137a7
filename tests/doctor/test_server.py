import os
import subprocess
import sys

import psutil
import pytest

import vllm_support
from cagserver.doctor.server import Reply, check_answer, check_warm, environment
from cagserver.errors import CagError
from cagserver.settings import load_settings
from support.servers import eventually, write_tenants


def prove(folder, variables):
    (folder / "tmp").mkdir()
    return subprocess.Popen(
        [sys.executable, "-m", "cagserver.doctor.server"],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder / "tmp")} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def leftovers(folder):
    processes = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]
    return processes + list(folder.glob("tmp/cag-*")) + list(folder.glob(".cag"))


def test_every_check_passes_on_a_real_vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("p")  # short, as vLLM's sockets go under it
    write_tenants(folder, {"acme": {}})
    proof = prove(folder, vllm_support.serve_environment() | {"CAG_ADMIN_KEY": "the-operator's"})
    out, err = proof.communicate()
    names = ["start", "warmth", "answer", "repeat", "reload", "stop"]
    assert [line.split()[:2] for line in out.splitlines()] == [["ok", n] for n in names], out + err
    assert (proof.returncode, leftovers(folder)) == (0, [])


def test_a_failed_start_gives_the_servers_reason(tmp_path):
    (tmp_path / "empty").mkdir()
    proof = prove(tmp_path, {"CAG_MODEL": "empty"})
    (line,) = proof.communicate()[0].splitlines()
    assert line.startswith("FAIL  start") and "has no config.json" in line
    assert (proof.returncode, leftovers(tmp_path)) == (1, [])


def test_a_signal_leaves_nothing_behind(tmp_path):
    proof = prove(tmp_path, vllm_support.serve_environment())
    eventually(lambda: list(tmp_path.glob("tmp/*/.cag/address.json")), 120)
    proof.terminate()
    proof.communicate()
    assert (proof.returncode, leftovers(tmp_path)) == (143, [])


def test_only_the_model_and_engine_settings_carry_over(tmp_path, monkeypatch):
    kept = {"model": "a/b", "drafts": True, "vllm_args": ("-tp", "2"), "vllm_api_key": "secret"}
    theirs = {"redis_url": "redis://127.0.0.1:1", "state_dir": "state", "exclude": "*", "port": 9}
    monkeypatch.chdir(tmp_path)
    write_tenants(tmp_path, {"acme": {}})
    operator = load_settings(kept | theirs)
    (folder := tmp_path / "proof").mkdir()
    (folder / "cag.toml").touch()
    for name, value in environment(operator, folder).items():
        monkeypatch.setenv(name, value)
    private = load_settings({})
    assert all(getattr(private, name) == getattr(operator, name) for name in kept)
    assert (private.redis_url, private.tenants, private.exclude, private.port) == (None, {}, (), 0)
    assert private.state_dir.parent == private.kb[0].parent == folder


def test_a_cold_corpus_fails():
    assert "1,408 tokens" in check_warm(Reply("", "miss", 1408), 1500)
    with pytest.raises(CagError, match="Only 128 tokens"):
        check_warm(Reply("", "miss", 128), 1500)


@pytest.mark.parametrize("reply", [Reply("It is 1.", "miss", 0), Reply("It is 2.", "exact", 0)])
def test_a_wrong_or_stale_answer_fails(reply):
    with pytest.raises(CagError):
        check_answer(reply, "2", "miss")
