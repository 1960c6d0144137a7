"""The child process and the cache in front of it."""

import subprocess
import sys
import time

import psutil
import pytest

from cagserver.documents import Limits, child
from cagserver.errors import CagError

# The real worker, with faults that a file's content sets off, and a log of what it was asked.
FAULTY = """
import ctypes, os, sys
from cagserver.documents import worker

def convert(data, *arguments, real=worker.convert):
    with open({log!r}, "a") as log:
        print(os.getpid(), data.decode(), file=log)
    if data == b"hang":
        ctypes.PyDLL(None).sleep(600)  # holds the GIL, as native code may
    if data == b"wait":
        ctypes.CDLL(None).sleep(600)
    if data == b"crash":
        os.abort()
    if data == b"grow":
        bytes(6 * 2**30)
    if data == b"modules":
        heavy = {{"torch", "numpy", "xberg", "pypdfium2", "pydantic"}} & sys.modules.keys()
        data = " ".join(heavy).encode() or b"light"
    if data == b"lacking":
        sys.modules["selectolax.lexbor"] = None
    os.write(1, b"noise from a library\\n")
    return real(data, *arguments)

worker.convert = convert
worker.main(int(sys.argv[1]), float(sys.argv[2]))
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    log = tmp_path / "calls"
    log.touch()
    monkeypatch.setattr(child, "COMMAND", [sys.executable, "-c", FAULTY.format(log=str(log))])
    return lambda: [line.split() for line in log.read_text().splitlines()]


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_one_light_child_serves_a_read_and_ends_with_it(kb, calls):
    kb.write({"a.html": "one", "b.html": "modules"}).read()
    assert kb.texts == {"a.html": "one", "b.html": "light"}
    (pid,) = {pid for pid, _ in calls()}
    assert not is_running(pid)


def test_text_needs_no_child_and_a_broken_one_is_named(kb, monkeypatch):
    monkeypatch.setattr(child, "COMMAND", [sys.executable, "-c", "import missing_module"])
    assert len(kb.write({"a.md": "one", "b.csv": "x,y"}).read().documents) == 2
    with pytest.raises(CagError, match="converter does not start"):
        kb.write({"c.html": "two"}).read()


def test_a_missing_library_is_named_and_not_held_against_the_file(kb, calls, tmp_path):
    with pytest.raises(CagError, match=r"lacks a library: .*selectolax"):
        kb.write({"a.html": "lacking"}).read(cache=tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*"))


def test_long_text_gets_the_childs_limits_and_reads_the_same(kb, calls):
    text = "fact" * 70_000
    kb.write({"a.md": f"{text}<!-- unseen -->", "b.md": "short"}).read()
    assert (kb.texts, len(calls())) == ({"a.md": text, "b.md": "short"}, 1)


def test_a_hang_costs_one_file_and_one_deadline(kb, calls):
    kb.write({"a.html": "hang", "b.html": "fact"})
    for _ in range(2):
        kb.read(Limits(convert_seconds=2))
        assert kb.texts == {"b.html": "fact"}
        assert "convert_seconds" in kb.outcome("a.html")
    assert [data for _, data in calls()].count("hang") == 1
    assert not any(is_running(pid) for pid, _ in calls())


@pytest.mark.parametrize(
    "fault",
    [
        "crash",
        pytest.param("grow", marks=pytest.mark.skipif(sys.platform != "linux", reason="no cap")),
    ],
)
def test_a_crash_costs_one_file_and_is_not_cached(kb, calls, tmp_path, fault):
    kb.write({"a.html": fault, "b.html": "fact"}).read(cache=tmp_path / "cache")
    assert kb.texts == {"b.html": "fact"}
    assert "crashed or ran out of memory" in kb.outcome("a.html")
    assert len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.parametrize(("fault", "seconds"), [("wait", 600), ("hang", 2)])
def test_the_child_does_not_outlive_a_killed_parent(kb, calls, fault, seconds):
    kb.write({"a.html": fault})
    script = (
        "from pathlib import Path; from cagserver.documents import *\n"
        "from cagserver.documents.reader import read\n"
        f"from cagserver.documents import child; child.COMMAND = {child.COMMAND!r}\n"
        f"read(Selection((Path({str(kb.path)!r}),)), Limits(convert_seconds={seconds}), None)"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            wait_for(calls)
        finally:
            parent.kill()
    wait_for(lambda: not is_running(calls()[0][0]))


def test_conversions_are_cached_by_content_and_erased_with_their_files(kb, calls, tmp_path):
    cache = tmp_path / "cache"
    kb.write({"a.html": "one", "b.html": "two"}).read(cache=cache)
    (kb.path / "a.html").rename(kb.path / "c.html")
    (kb.path / "b.html").unlink()
    kb.read(cache=cache)
    assert kb.texts == {"c.html": "one"}
    assert len(calls()) == 2
    (entry,) = cache.iterdir()
    assert (cache.stat().st_mode | entry.stat().st_mode) & 0o077 == 0

    entry.write_bytes(entry.read_bytes().replace(b"one", b"six"))
    kb.read(cache=cache)
    assert kb.texts == {"c.html": "one"}


def test_a_cache_that_cannot_be_written_costs_nothing_else(kb, tmp_path):
    (tmp_path / "file").touch()
    kb.write({"a.html": "one"}).read(cache=tmp_path / "file" / "cache")
    assert kb.texts == {"a.html": "one"}
