"""Once a reload has begun, no question that arrives is answered from outdated text."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cagserver.corpus import interim
from cagserver.documents import folders
from support.scripted import quoting
from support.servers import eventually

FACTS = r"\d+ days|\$\d+"
QUESTION = "Vacation days and hotel limit?"


@pytest.fixture
def server(serve):
    server = serve()
    server.engine.script = quoting(FACTS)
    assert facts(server) == ["$180", "25 days"]
    return server


@pytest.fixture
def slow_reload(server, monkeypatch):
    """The folders are read when the block ends."""
    began, go_on, read = threading.Event(), threading.Event(), folders.read

    def stalled(*args):
        began.set()
        go_on.wait(60)
        return read(*args)

    @contextlib.contextmanager
    def reloading():
        monkeypatch.setattr(folders, "read", stalled)
        with ThreadPoolExecutor() as pool:
            pool.submit(server.reload)
            try:
                assert began.wait(20)
                yield pool
            finally:
                go_on.set()

    return reloading


def facts(server):
    return sorted(re.findall(FACTS, server.text(QUESTION)))


def found(server):
    return sorted(re.findall(FACTS, server.http.post("/v1/search", json={"query": QUESTION}).text))


@pytest.mark.parametrize("ask", [facts, found])
def test_a_request_waits_for_the_new_text(server, kb, slow_reload, monkeypatch, ask):
    monkeypatch.setattr(interim, "_QUICK_READING_SECONDS", 60)
    waits, wait = [], interim.Interim.wait
    monkeypatch.setattr(interim.Interim, "wait", lambda self: waits.append(1) or wait(self))
    (kb / "leave.md").write_text("Vacation is now 30 days.")
    with slow_reload() as pool:
        asking = pool.submit(ask, server)
        eventually(lambda: waits)
    assert asking.result() == ["$180", "30 days"]


def test_unchanged_documents_answer_while_a_reading_is_slow(server, kb, slow_reload, monkeypatch):
    monkeypatch.setattr(interim, "_QUICK_READING_SECONDS", 0)
    (kb / "leave.md").write_text("Vacation is now 30 days.")
    with slow_reload():
        assert facts(server) == found(server) == ["$180"]
        assert server.cache(QUESTION) == "miss"
    assert facts(server) == ["$180", "30 days"]


def test_with_no_unchanged_document_the_wait_has_an_end(server, kb, slow_reload, monkeypatch):
    monkeypatch.setattr(interim, "_QUICK_READING_SECONDS", 0)
    monkeypatch.setattr(interim, "_LONGEST_WAIT_SECONDS", 0.1)
    (kb / "leave.md").write_text("Vacation is now 30 days.")
    (kb / "travel.md").unlink()
    with slow_reload():
        assert server.ask(QUESTION).status_code == 503
    assert facts(server) == ["30 days"]


def test_an_addition_holds_nobody_up(server, kb, slow_reload):
    (kb / "meals.md").write_text("Meals: $60.")
    with slow_reload():
        assert server.cache(QUESTION) == "exact"
