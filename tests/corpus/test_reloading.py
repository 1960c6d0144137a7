import itertools
import os
import re
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import pytest

from cagserver.corpus import interim, publisher, reading, retries, watcher
from cagserver.documents import folders
from cagserver.errors import Unavailable
from cagserver.models.embedding import DEFAULT_EMBEDDER, Embedder
from support.scripted import ScriptedEngine, quoting
from support.servers import eventually, write_files, write_tenants

FACTS = r"\d+ days|\$\d+"
LONG = "".join(f"Rule {number} is about parking space {number}.\n\n" for number in range(300))


@pytest.fixture
def start(serve):
    def start(window=8192, capacity=100_000, **settings):
        engine = ScriptedEngine(window, capacity)
        engine.script = quoting(FACTS)
        return serve(engine=engine, **settings)

    return start


def ask(server, question="Vacation days and hotel limit?"):
    reply = server.ask(question)
    assert reply.status_code == 200, reply.text
    facts = sorted(re.findall(FACTS, reply.json()["choices"][0]["message"]["content"]))
    return reply.headers["x-cag-cache"], reply.headers["x-cag-mode"], facts


def test_every_kind_of_change_gives_a_new_version_and_the_new_facts(start, kb):
    server = start()
    versions = [server.ask("Vacation days and hotel limit?").headers["x-cag-corpus"]]

    def reloaded(facts, added=(), changed=(), removed=()):
        report = server.reload()
        changes = [tuple(report[kind]) for kind in ("added", "changed", "removed")]
        assert changes == [added, changed, removed]
        assert ask(server) == ("miss", "full", facts)
        assert report["corpus"] not in versions
        versions.append(report["corpus"])

    (kb / "meals.md").write_text("Meals: $60.")
    reloaded(["$180", "$60", "25 days"], added=("meals.md",))
    stamp = (kb / "meals.md").stat()
    (kb / "meals.md").write_text("Meals: $70.")
    os.utime(kb / "meals.md", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    reloaded(["$180", "$70", "25 days"], changed=("meals.md",))
    (kb / "meals.md").rename(kb / "food.md")
    reloaded(["$180", "$70", "25 days"], added=("food.md",), removed=("meals.md",))
    (kb / "travel.md").unlink()
    reloaded(["$70", "25 days"], removed=("travel.md",))
    assert len(server.engine.resident) == 1


def test_litter_and_touching_change_nothing(start, kb):
    server = start()
    ask(server)
    write_files(kb, {"~$a.docx": "x", ".a.md.swp": "x", ".git/HEAD": "x"})
    (kb / "leave.md").touch()
    assert (server.reload()["prefilled_tokens"], ask(server)[0]) == (0, "exact")
    server.reload(fresh=True)
    assert [fresh for _, fresh in server.engine.warmed] == [False, True]


def test_an_edited_document_goes_last_and_stays_there_after_a_restart(start, kb):
    server = start()
    (kb / "leave.md").write_text("Now 30 days.")
    server.reload()
    assert server.text("?") == "$180 30 days"
    server.stop()
    assert list(start().engine.resident) == list(server.engine.resident)


def test_retrieval_answers_from_the_new_text_while_a_long_prefill_runs(start, kb):
    server = start()
    assert ask(server) == ("miss", "full", ["$180", "25 days"])
    server.engine.may_warm.clear()
    (kb / "leave.md").write_text("Vacation is now 30 days.")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.reload)
        try:
            eventually(lambda: server.status()["tenants"][0]["mode"] == "retrieval")
            assert ask(server) == ("miss", "retrieval", ["$180", "30 days"])
            assert "into memory" in server.status()["step"]["label"]
            assert list(server.engine.resident) == [server.engine.warmed[0][0].key]
            (kb / "leave.md").write_text("Now 35 days.")
            second = pool.submit(server.reload)
        finally:
            server.engine.may_warm.set()
    assert first.result()["corpus"] != second.result()["corpus"]
    assert ask(server) == ("miss", "full", ["$180", "35 days"])
    assert len(server.engine.resident) == 1


@pytest.mark.parametrize(
    ("added", "mode"), [("", "full"), (LONG, "retrieval")], ids=["few", "many"]
)
def test_requests_wait_for_fewer_tokens_than_retrieval_reads(start, kb, monkeypatch, added, mode):
    monkeypatch.setattr(publisher, "_QUICK_PREFILL_SECONDS", 0)
    monkeypatch.setattr(interim, "_QUICK_READING_SECONDS", 60)
    server = start()
    server.engine.may_warm.clear()
    (kb / "leave.md").write_text(f"Vacation is now 30 days.\n\n{added}")
    with ThreadPoolExecutor() as pool:
        pool.submit(server.reload)
        eventually(lambda: len(server.engine.warmed) == 2)
        asking = pool.submit(ask, server)
        wait([asking], timeout=30 if added else 0.5)
        server.engine.may_warm.set()
    assert asking.result()[1] == mode and "30 days" in asking.result()[2]


def test_the_whole_corpus_goes_on_answering_while_an_addition_is_prefilled(start, kb, monkeypatch):
    monkeypatch.setattr(publisher, "_QUICK_PREFILL_SECONDS", 0)
    server = start()
    server.engine.may_warm.clear()
    (kb / "meals.md").write_text("Meals: $60.")
    with ThreadPoolExecutor() as pool:
        pool.submit(server.reload)
        eventually(lambda: len(server.engine.warmed) == 2)
        meanwhile = ask(server)
        server.engine.may_warm.set()
    assert meanwhile == ("miss", "full", ["$180", "25 days"])


def test_a_request_keeps_its_corpus_and_its_prefix_to_the_end(start, kb):
    server, go_on = start(), threading.Event()
    server.engine.script = lambda call: [go_on, *quoting(FACTS)(call)]
    with ThreadPoolExecutor() as pool:
        flying = pool.submit(ask, server)
        eventually(lambda: server.engine.running)
        (kb / "leave.md").write_text("Now 30 days.")
        server.reload()
        assert len(server.engine.resident) == 2
        go_on.set()
    assert flying.result()[2] == ["$180", "25 days"]
    assert ask(server) == ("miss", "full", ["$180", "30 days"])
    assert len(server.engine.resident) == 1


def test_retrieval_answers_from_the_new_corpus_while_both_do_not_fit(start, kb):
    (kb / "parking.md").write_text(LONG)
    server = start(capacity=8000)
    assert ask(server)[1] == "full"
    server.engine.may_warm.clear()
    (kb / "leave.md").write_text("Vacation is now 30 days.")
    with ThreadPoolExecutor() as pool:
        pool.submit(server.reload)
        eventually(lambda: len(server.engine.warmed) == 2)
        meanwhile = ask(server)
        server.engine.may_warm.set()
    assert meanwhile == ("miss", "retrieval", ["$180", "30 days"])
    assert ask(server) == ("miss", "full", ["$180", "30 days"])


def test_auto_moves_to_retrieval_and_back_and_says_why(start, kb):
    server = start(window=2048)
    (kb / "parking.md").write_text(LONG)
    server.reload()
    assert ask(server) == ("miss", "retrieval", ["$180", "25 days"])
    assert "window of 2,048" in server.status()["tenants"][0]["reason"]
    assert not server.engine.resident
    (kb / "parking.md").unlink()
    assert server.reload()["mode"] == "full"


def test_full_refuses_growth_with_both_counts_but_applies_a_deletion(start, kb):
    server = start(window=2048, mode="full")
    (kb / "parking.md").write_text(LONG)
    (kb / "travel.md").unlink()
    refused = server.admin("reload", {})
    assert refused.status_code == 409
    assert re.search(r"\d,\d{3} tokens.*2,048", refused.json()["error"]["message"])
    assert ask(server) == ("miss", "full", ["25 days"])
    assert "the rest is left out" in server.status()["warnings"][0]


def test_a_tenant_that_grows_gives_way_and_one_that_shrinks_makes_room(start, tmp_path):
    write_files(tmp_path, {"a/a.md": LONG, "b/b.md": LONG + "More."})
    write_tenants(tmp_path, {"a": {"kb": "a"}, "b": {"kb": "b"}})
    server = start(capacity=8000)
    assert [each["mode"] for each in server.status()["tenants"]] == ["full", "retrieval"]
    (tmp_path / "a/a.md").write_text("Short.")
    server.reload(tenant="a")
    assert [each["mode"] for each in server.status()["tenants"]] == ["full", "full"]


def test_an_unreadable_file_is_dropped_and_named_and_blocks_nothing(start, kb):
    server = start()
    (kb / "travel.md").write_bytes(bytes(range(256)))
    (kb / "leave.md").write_text("Now 30 days.")
    assert [file["path"] for file in server.reload()["failed"]] == ["travel.md"]
    assert ask(server)[2] == ["30 days"]
    assert "travel.md failed" in server.status()["warnings"][0]


@pytest.mark.parametrize("vanishes", [True, False])
def test_a_dropped_mount_has_a_grace_period(start, kb, monkeypatch, vanishes):
    server = start(watch=True, settle_seconds=0.1)
    away = kb.rename(kb.with_name("away"))
    if not vanishes:
        kb.mkdir()
    assert "s more" in eventually(lambda: server.status()["warnings"])[0]
    assert ask(server)[2] == ["$180", "25 days"]
    monkeypatch.setattr(reading, "GRACE_SECONDS", 0)
    server.mend()
    refused = server.ask("?")
    assert (refused.status_code, str(kb) in refused.text) == (503, False)
    assert str(kb) in server.status()["warnings"][0]
    away.rename(kb)
    eventually(lambda: server.ask("?").status_code == 200 and not server.status()["warnings"])


def test_an_explicit_reload_of_a_missing_folder_has_none(start, kb):
    server = start()
    shutil.rmtree(kb)
    assert server.admin("reload", {}).status_code == 409
    assert (server.ask("?").status_code, server.http.get("/readyz").status_code) == (503, 503)
    assert not server.engine.resident


def test_the_watcher_follows_a_folder_that_is_deployed_by_a_link(start, tmp_path, kb):
    (tmp_path / "current").symlink_to(kb)
    server = start(kb=tmp_path / "current", watch=True, settle_seconds=0.1)
    (tmp_path / "next").symlink_to(write_files(tmp_path / "v2", {"a.md": "Now 30 days."}))
    (tmp_path / "next").replace(tmp_path / "current")
    eventually(lambda: ask(server)[2] == ["30 days"])


def test_changes_must_rest_before_they_are_read():
    debounce = watcher.Debounce(settle=2)
    seen = [(0, "served"), (1, "a"), (2, "b"), (3.5, "c"), (5, "c"), (5.5, "c")]
    due = [debounce.observe(now, snapshot, "served") for now, snapshot in seen]
    assert due == [None] * 5 + [folders.Rested("c")]


def test_a_file_that_never_rests_does_not_hold_back_a_deletion(start, kb, monkeypatch):
    monkeypatch.setattr(watcher, "_OVERDUE_SECONDS", 0.5)
    server = start(watch=True, settle_seconds=1.5)
    (kb / "travel.md").unlink()
    numbers = itertools.count()

    def keep_writing():
        with (kb / "leave.md").open("a") as file:
            file.write(f"Half of {next(numbers)} days\n")
        return server.status()["warnings"]

    assert "still being written" in eventually(keep_writing)[0]
    assert ask(server)[2] == ["25 days"]


def test_a_deleted_document_leaves_nothing_behind(start, kb):
    (kb / "zoo.html").write_text("<h1>Zoo</h1><p>The zebra ticket costs $99 at the gate.</p>")
    server = start(embedder=DEFAULT_EMBEDDER)
    server.engine.script = lambda call: ["The zebra ticket costs $99."]
    eventually(lambda: server.status()["tenants"][0]["retrieval"] != "bm25", 120)
    assert server.ask("Tickets?").json()["cag"]["sources"][0]["path"] == "zoo.html"

    def traces():
        vectors = sqlite3.connect(server.state / "tenants/default/vectors.sqlite")
        rows = vectors.execute("SELECT count(*) FROM vectors").fetchone()[0]
        return sum(b"zebra" in content for content in server.stored().values()), rows

    files, rows = traces()
    (kb / "zoo.html").unlink()
    server.reload()
    assert (files >= 2, traces()) == (True, (0, rows - 1))


def test_an_answer_retrieved_without_vectors_does_not_outlive_their_arrival(start, monkeypatch):
    may_embed = threading.Event()
    monkeypatch.setattr(
        "cagserver.tasks.traffic.Traffic.wait_for_lull", lambda _: may_embed.wait(120)
    )
    settings = {"mode": "retrieval", "embedder": DEFAULT_EMBEDDER}
    server = start(**settings)
    assert [ask(server)[0], ask(server)[0]] == ["miss", "exact"]
    may_embed.set()
    eventually(lambda: server.status()["tenants"][0]["retrieval"] != "bm25", 120)
    assert [ask(server)[0], ask(server)[0]] == ["miss", "exact"]
    server.stop()
    assert ask(start(**settings))[0] == "exact"


def test_a_failed_embedder_is_reported_and_tried_again(start, monkeypatch):
    faults = [Unavailable("The hub cannot be reached.")]

    def encode(self, texts):
        if faults:
            raise faults[0]
        return np.ones((len(texts), 1), np.float32)

    monkeypatch.setattr(Embedder, "encode", encode)
    monkeypatch.setattr(retries, "_PAUSE_SECONDS", (0,))
    server = start(embedder=DEFAULT_EMBEDDER)
    assert "hub cannot be reached" in eventually(lambda: server.status()["warnings"])[0]
    assert ask(server)[2] == ["$180", "25 days"]
    faults.clear()

    def has_vectors():
        server.mend()
        return server.status()["tenants"][0]["retrieval"] != "bm25"

    eventually(has_vectors)
    assert server.status()["warnings"] == []


def test_too_many_files_keep_the_last_good_corpus_but_for_its_deletions(start, kb):
    server = start(max_files=3, watch=True, settle_seconds=0.1)
    write_files(kb, {f"{number}.md": "$1" for number in range(5)})
    assert "max_files" in eventually(lambda: server.status()["warnings"])[0]
    assert ask(server)[2] == ["$180", "25 days"]
    (kb / "travel.md").unlink()
    server.mend()
    assert ask(server)[2] == ["25 days"]


@pytest.mark.parametrize(
    "place", ["cagserver.corpus.candidates.measure", "support.scripted._until"]
)
def test_an_unforeseen_failure_is_reported_and_tried_again(start, kb, monkeypatch, place):
    server = start(mode="full")
    (kb / "leave.md").write_text("Vacation is now 30 days.")
    with monkeypatch.context() as broken:
        broken.setattr(place, lambda *args: 1 / 0)
        assert server.admin("reload", {}).status_code == 409
    assert server.status()["warnings"]
    server.mend()
    assert (ask(server)[1:], server.status()["warnings"]) == (("full", ["$180", "30 days"]), [])


@pytest.mark.parametrize(
    "place", ["cagserver.corpus.candidates.measure", "support.scripted._until"]
)
def test_a_lasting_failure_is_tried_ever_more_rarely(start, kb, monkeypatch, place):
    server, attempts = start(), []
    (kb / "leave.md").write_text("Vacation is now 30 days.")
    clock = SimpleNamespace(monotonic=lambda: now)
    now = began = round(time.monotonic())
    monkeypatch.setattr(retries, "time", clock)

    def mend_for(seconds):
        nonlocal now
        for _ in range(seconds // 10):
            now += 10
            server.mend()

    with monkeypatch.context() as broken:
        broken.setattr(place, lambda *args: attempts.append(now - began) or 1 / 0)
        server.admin("reload", {})
        mend_for(1500)
    attempts = sorted(set(attempts))  # falling back may fail in the same way
    assert attempts[2:] == [attempts[1] + seconds for seconds in (20, 80, 260, 860, 1460)]
    mend_for(600)
    assert ask(server)[1:] == ("full", ["$180", "30 days"])


def test_a_tenant_whose_first_prefill_fails_is_tried_again(start, tmp_path, monkeypatch):
    write_tenants(tmp_path, {"a": {"mode": "full"}, "b": {"mode": "retrieval"}})
    with monkeypatch.context() as broken:
        broken.setattr("support.scripted._until", lambda *args: 1 / 0)
        broken.setattr(retries, "_PAUSE_SECONDS", (0,))
        server = start()
        assert server.ask("?", key="key-a").status_code == 503
    server.mend()
    assert server.ask("?", key="key-a").headers["x-cag-mode"] == "full"


def test_a_new_cache_policy_applies_even_if_its_reload_is_refused(start, kb, tmp_path):
    server = start(window=2048, mode="full")
    (kb / "parking.md").write_text(LONG)
    (tmp_path / "cag.toml").write_text('cache_never = ["salary"]')
    assert server.admin("reload", {}).status_code == 409
    assert server.cache("My salary?") == "bypass"


def test_answers_of_earlier_versions_are_erased(start, kb):
    def stored(server):
        return server.run(server.service.running().caches.store.ranked("default", "answer", 9))

    server = start()
    ask(server)
    (kb / "leave.md").write_text("Now 30 days.")
    server.reload()
    eventually(lambda: not stored(server))
    ask(server)
    server.stop()
    (kb / "travel.md").unlink()
    server = start()
    eventually(lambda: not stored(server))
