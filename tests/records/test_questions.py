"""What is recorded, rated, searched and erased, on both databases."""

import csv
import io
import json
import random
import sqlite3
import threading
from contextlib import closing

import psycopg
import pytest

from cagserver.app import feedback
from cagserver.app.questions import recorder
from cagserver.records.questions import erasing, signatures
from cagserver.records.questions import log as reading
from support.keys import bearer, entry, write_keys
from support.questions import answer, asked, everything, log, rate
from support.servers import InProcess, eventually, user, write_files, write_tenants

HOTEL = "What is the hotel limit?"


def test_hits_streams_and_responses_are_recorded_under_their_ids(serve, url):
    server = serve(database_url=url)
    ids = [answer(server, HOTEL, "It is $180."), answer(server, HOTEL)]
    with server.stream(HOTEL) as stream:
        ids.append(json.loads(stream.read().split(b"\n")[0].removeprefix(b"data: "))["id"])
    ids.append(server.http.post("/v1/responses", json={"input": HOTEL}).json()["id"])
    for number, id in enumerate(ids):
        assert rate(server, id, "up", comment=f"No. {number}").json() == {"id": id, "rating": "up"}
    assert rate(server, ids[0], "down").status_code == 200
    seen = [(e["answer"], e["cache"], e["rating"], e["comment"]) for e in reversed(log(server))]
    assert seen == [
        ("It is $180.", "miss", "down", None),
        *(("It is $180.", "exact", "up", f"No. {number}") for number in (1, 2, 3)),
    ]


def test_a_record_holds_nothing_of_the_asker_or_the_conversation(serve, tmp_path):
    write_keys(tmp_path, entry("k", name="anns-laptop"))
    server = serve(cache_never=["salary"], cache_headers=["x-user"])
    chat = [
        {"role": "system", "content": "The user is Ann."},
        *user("I am Ann."),
        {"role": "assistant", "content": "Hello Ann."},
        {"role": "user", "name": "Ann", "content": HOTEL},
    ]
    answer(server, chat, key="k", user="ann@example.com", headers={"x-user": "ann"})
    never = [
        answer(server, "What is my salary?", key="k"),
        answer(server, "Am I fired?", key="k", headers={"Cache-Control": "no-store"}),
        answer(server, "### Task: a title <chat_history>I am Ann</chat_history>", key="k"),
    ]
    assert [rate(server, id, key="k").status_code for id in never] == [404] * 3
    assert [(e["question"], e["follow_up"]) for e in log(server)] == [(HOTEL, True)]
    assert "ann" not in everything(server).lower()


@pytest.mark.parametrize(
    ("settings", "days"),
    [
        ({}, 30),
        ({"cache_ttl": 0}, 0),
        ({"record_days": 0}, 0),
        ({"cache_ttl": 0, "record_days": 7}, 7),
    ],
)
def test_without_a_cache_only_record_days_records(serve, settings, days):
    server = serve(cache_never=["salary"], **settings)
    id = answer(server, HOTEL)
    answer(server, "What is my salary?")
    answer(server, "Am I fired?", headers={"Cache-Control": "no-store"})
    assert server.http.get("/v1/documents").json()["record_days"] == days
    assert rate(server, id, comment="My salary is low.").status_code == (200 if days else 404)
    stored = everything(server)
    assert (HOTEL in stored, "salary" in stored, "fired" in stored) == (days > 0, False, False)


def test_a_correction_that_the_settings_keep_out_names_the_fix(serve, tmp_path):
    write_keys(tmp_path, entry("k", role="editor"))
    body = {"question": "Dogs?", "answer": "Yes."}
    for more, status in [([], 422), (["answer-*.md"], 200)]:
        server = serve(include=["travel.md", *more])
        reply = server.http.post("/v1/corrections", json=body, headers=bearer("k"))
        assert (reply.status_code, "answer-*.md" in reply.text) == (status, not more)
        server.stop()


def test_each_role_and_tenant_reaches_only_its_own(serve, tmp_path):
    keys = {
        name: [entry(f"{name}-{role}", role=role) for role in ("public", "reader", "editor")]
        for name in "ab"
    }
    tables = [f"[tenants.{n}]\nkb = 'kb'\nkeys = [{', '.join(keys[n])}]" for n in keys]
    (tmp_path / "cag.toml").write_text("\n".join(tables))
    server = serve()
    id = answer(server, HOTEL, key="a-reader")
    refusals = [rate(server, each, key="b-editor") for each in (id, "chatcmpl-" + "f" * 32, "\0")]
    assert {(each.status_code, each.text) for each in refusals} == {(404, refusals[0].text)}
    assert rate(server, id, "sideways", key="a-reader").status_code == 400
    assert rate(server, id, key="a-reader", comment="x" * 2001).status_code == 400
    assert rate(server, id, key="a-public", comment="Too low\0").status_code == 200

    def ratings(key):
        response = server.http.get("/v1/feedback", headers=bearer(key))
        return [entry["comment"] for entry in response.json()["entries"]]

    assert (ratings("a-editor"), ratings("b-editor")) == (["Too low\ufffd"], [])
    for key in ("a-public", "a-reader"):
        for route in ("GET feedback", "GET gaps", "POST gaps/dismiss", "POST corrections"):
            method, path = route.split()
            assert (
                server.http.request(method, f"/v1/{path}", headers=bearer(key)).status_code == 403
            )
    for route in ("gaps", "log", "log.csv"):
        assert server.http.get(f"/admin/{route}", headers=bearer("a-editor")).status_code == 401


def test_the_log_finds_and_pages_as_a_plain_search_would(serve, tmp_path, url, monkeypatch):
    monkeypatch.setattr(reading, "_MOST_CANDIDATES", 8)  # so that some searches use the index
    monkeypatch.setattr(reading, "_WINDOW", 4)
    monkeypatch.setattr(feedback, "_FIRST_WINDOW", 2)
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server, rng = serve(database_url=url), random.Random(1)
    words = ["Über", "über", "uber", "100%", "1000", "a_b", "axb", "ДОМ", "дом", "C:\\x", "假"]
    for _ in range(30):
        question, says = (" ".join(rng.choices(words, k=2)) for _ in "qa")
        id = answer(server, question, says, key=(key := f"key-{rng.choice('ab')}"))
        if rng.random() < 0.6:
            rate(server, id, rng.choice(["up", "down"]), key, comment=rng.choice(words))
    whole = log(server)
    assert len(whole) == 30

    def pages(**query):
        found, headers = [], bearer(server.admin_key)
        while True:
            page = server.http.get(
                "/admin/log", params=query | {"limit": 7}, headers=headers
            ).json()
            found, query["before"] = found + page["entries"], page["next"]
            if not page["next"]:
                return found

    for search in ["", *words[1:], "über 1000", "nothing"]:
        texts = (f"{e['question']} {e['answer']} {e['comment'] or ''}".lower() for e in whole)
        wanted = [all(word in text for word in search.lower().split()) for text in texts]
        assert pages(search=search) == [e for e, is_in in zip(whole, wanted, strict=True) if is_in]
    down = [e for e in whole if (e["tenant"], e["rating"]) == ("b", "down")]
    assert down and pages(tenant="b", rating="down") == down
    assert (pages(verdict="unchecked"), pages(verdict="declined")) == (whole, [])
    monkeypatch.setattr(reading, "_MOST_CANDIDATES", 30)
    assert pages(verdict="unchecked") == whole


def test_a_text_has_the_bits_of_every_part_of_it_and_seldom_those_of_other_words():
    rng, letters = random.Random(0), "abcdefghijkßÜİς假期🙂 \n"

    def passes(text, search):
        pairs = zip(signatures.signature(text), signatures.signature(search), strict=True)
        return all(held & wanted == wanted for held, wanted in pairs)

    texts = ["".join(rng.choices(letters, k=rng.randrange(1, 200))) for _ in range(200)]
    for text in texts:
        start = rng.randrange(len(text))
        assert passes(text, text[start : start + rng.randrange(12)])
    assert sum(passes(text, "zeppelin") for text in texts) <= 2
    assert passes("HOTEL", "hotel")


def test_in_the_export_users_text_stays_text(serve):
    server = serve()
    assert len(server.admin("log.csv").text.splitlines()) == 1
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "＝1"]
    plain = ['Say "a", then\n- b; c - d', "Ünïcode 假"]
    for question in [*formulas, *plain, "a;=SUM(A1)\n=SUM(A2)"]:
        rate(server, answer(server, question, "=HYPERLINK(1)"), comment="-2+3")
    export = server.admin("log.csv").content
    rows = list(csv.DictReader(io.StringIO(export.decode("utf-8-sig"), newline="")))
    assert export.startswith(b"\xef\xbb\xbf")
    assert {row["question"] for row in rows} == {
        *(f"'{each}" for each in formulas),
        *plain,
        "a;'=SUM(A1)\n'=SUM(A2)",
    }
    assert {(row["answer"], row["comment"]) for row in rows} == {("'=HYPERLINK(1)", "'-2+3")}


def test_purges_and_removals_reach_the_records(serve, tmp_path, url, monkeypatch):
    monkeypatch.setattr(erasing, "AT_ONCE", 2)
    write_tenants(tmp_path, {"a": {}, "b": {}, "c": {}})
    server = serve(database_url=url)
    for name in "abc":
        for question in [f"Secret of {name}?"] * 5 + [f"Other of {name}?"]:
            id = answer(server, question, f"Said to {question}", key=f"key-{name}")
        rate(server, id, key=f"key-{name}", comment=f"Comment of {name}")
    server.admin("purge", {"tenant": "a", "question": "secret  of a?"})
    server.admin("purge", {"tenant": "b"})
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server.reload()
    server.admin("purge", {"question": "Secret of c?"})
    assert "Secret of c" not in everything(server) and "Other of c" in everything(server)
    server.admin("purge", {"tenant": "c"})
    assert asked(server) == ["Other of a?"]
    stored = everything(server).encode() + b"".join(server.stored().values())
    assert not [text for text in (b"ecret of", b" of b", b" of c") if text in stored]
    answer(server, "Secret of a?", key="key-a")
    assert asked(server) == ["Secret of a?", "Other of a?"]


def test_an_answer_under_way_outlives_neither_a_purge_nor_its_document(serve, kb):
    server, go_on = serve(), threading.Event()
    server.engine.script = lambda call: ["It is", go_on, " $180."]
    with server.stream("Purged?") as purged, server.stream(HOTEL) as outdated:
        server.admin("purge", {"question": "Purged?"})
        (kb / "travel.md").unlink()
        server.reload()
        go_on.set()
        assert all(b"[DONE]" in each.read() for each in (purged, outdated))
    assert [(e["question"], e["answer"]) for e in log(server)] == [(HOTEL, None)]


def test_an_unchecked_answer_lasts_until_any_words_leave_the_documents(serve, kb, url):
    server = serve(database_url=url)
    answer(server, HOTEL, "It is $180.")
    for name in ("pets.md", "cars.md"):
        write_files(kb, {name: f"No {name}."})
        server.reload()
        server.run(server.service.running().questions.outdated.erase("default"))
    assert log(server)[0]["answer"] == "It is $180."
    server.stop()
    (kb / "travel.md").unlink()
    server = serve(database_url=url)
    eventually(lambda: "$180" not in everything(server))
    assert [(e["question"], e["answer"], e["sources"]) for e in log(server)] == [(HOTEL, None, [])]


@pytest.mark.parametrize("how", ["gone", "empty", "empty at a start"])
def test_a_folder_that_is_away_costs_no_answer_and_holds_up_no_deletion(serve, tmp_path, kb, how):
    def answers():
        server.admin("reload", {})
        server.run(server.service.running().questions.outdated.erase("default"))
        return [entry["answer"] for entry in log(server)]

    write_keys(tmp_path, entry("k", role="editor"))
    server, upload = serve(), "/v1/documents/uploads/pets.md"
    answer(server, HOTEL, "It is $180.", key="k")
    server.http.put(upload, content="Dogs are welcome.", headers=bearer("k"))
    assert answers() == ["It is $180."]
    away = kb.rename(tmp_path / "away")
    if how != "gone":
        kb.mkdir()
    if how == "empty at a start":
        server.stop()
        server = serve()
    assert answers() == ["It is $180."]
    if how == "gone":
        server.http.delete(upload, headers=bearer("k"))
        assert [entry["answer"] for entry in log(server)] == [None]
    else:
        away.replace(kb)
        assert answers() == ["It is $180."]
        (kb / "travel.md").unlink()
        assert answers() == [None]


def test_record_days_that_were_cut_off_the_file_erase_nothing_for_a_week(
    serve, tmp_path, monkeypatch
):
    def sweep():
        server.reload()
        server.run(server.service.running().expiry.upkeep())

    (tmp_path / "cag.toml").write_text("record_days = 365")
    server, now = serve(), recorder.time.time_ns()
    with monkeypatch.context() as patch:
        patch.setattr("time.time_ns", lambda: now - 100 * 86_400 * 10**9)
        answer(server, "Old?")
    sweep()
    server.stop()
    (tmp_path / "cag.toml").write_text("")
    server = serve()
    sweep()
    assert asked(server) == [] and "Old?" in everything(server)
    assert "no longer has record_days = 365" in server.status()["warnings"][0]
    monkeypatch.setattr("time.time", lambda: now / 1e9 + 8 * 86_400)
    sweep()
    eventually(lambda: "Old?" not in everything(server))
    assert server.status()["warnings"] == []


def test_records_expire_and_a_shorter_time_applies_to_old_ones(serve, tmp_path, url, monkeypatch):
    server = serve(database_url=url)
    now = recorder.time.time_ns()
    with monkeypatch.context() as patch:
        patch.setattr("time.time_ns", lambda: now - 10 * 86_400 * 10**9)
        old = answer(server, "Old?")
        answer(server, HOTEL)
    answer(server, HOTEL)
    assert len(log(server)) == 3
    expiry = server.service.running().expiry
    for settings in ("", "record_days = 7", ""):  # as the watcher finds a file half saved
        (tmp_path / "cag.toml").write_text(settings)
        server.service.tenants.reconfigure(lambda tenant: ())
        server.run(expiry.upkeep())
    assert len(log(server)) == 3
    (tmp_path / "cag.toml").write_text("record_days = 7")
    server.reload()
    assert (asked(server), rate(server, old).status_code) == ([HOTEL], 404)
    eventually(lambda: "Old?" not in everything(server))
    assert asked(server) == [HOTEL]


def test_a_failing_database_costs_bounded_memory_and_no_answer(serve, monkeypatch):
    for name, value in {"_BATCH_REPLIES": 2, "_MOST_BATCHES": 3, "_RETRY_SECONDS": 0}.items():
        monkeypatch.setattr(recorder, name, value)
    server = serve()
    answer(server, HOTEL)
    assert len(log(server)) == 1

    def change(statement):
        with closing(sqlite3.connect(server.state / "records.sqlite")) as database:
            database.execute(statement)

    change("CREATE TRIGGER t BEFORE INSERT ON replies BEGIN SELECT RAISE(FAIL, 'disk full'); END")
    ids = [answer(server, HOTEL) for _ in range(20)]
    refusal = rate(server, ids[0])
    assert refusal.status_code == 503 and "sqlite" not in refusal.text
    failing, lost = server.status()["warnings"]
    assert "not being recorded" in failing and "disk full" in failing
    change("DROP TRIGGER t")
    assert rate(server, ids[0]).status_code == 200
    count = int(lost.split()[0])
    assert count >= 13 and len(log(server)) == 21 - count
    assert server.status()["warnings"] == [lost]


@pytest.mark.parametrize("fault", ["down", "full"])
def test_a_postgresql_that_fails_costs_no_answer_and_status_says_so(
    serve, postgres, monkeypatch, fault
):
    monkeypatch.setattr(recorder, "_RETRY_SECONDS", 0)
    server = serve(database_url=(url := postgres.new_database()))

    def set_read_only(value):
        """As hosted databases do once their disk is full."""
        name = url.rpartition("/")[2]
        with psycopg.connect(postgres.url("postgres"), autocommit=True) as other:
            other.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = {value}")
            ours = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
            other.execute(ours, [name])

    postgres.stop() if fault == "down" else set_read_only("on")
    try:
        assert [server.cache(HOTEL) for _ in range(2)] == ["miss", "exact"]
        eventually(lambda: "not being recorded" in " ".join(server.status()["warnings"]))
        assert server.cache("And meals?") == "miss" and server.status()["ready"]
    finally:
        postgres.start() if fault == "down" else set_read_only("off")
    eventually(lambda: not server.status()["warnings"])
    assert asked(server) == ["And meals?", HOTEL, HOTEL]


def test_two_servers_on_one_database_share_ratings_and_purges(serve, tmp_path, kb, postgres):
    url = postgres.new_database()
    one = serve(database_url=url)
    other = InProcess(write_files(tmp_path / "other", {"cag.toml": ""}), kb=kb, database_url=url)
    try:
        assert rate(other, answer(one, HOTEL), comment="Too low").status_code == 200
        assert log(one) == log(other) and log(one)[0]["comment"] == "Too low"
        answer(one, "Not yet written?")
        other.admin("purge", {})
        assert log(one) == []
    finally:
        other.stop()
