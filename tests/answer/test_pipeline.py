"""Caching as a client sees it, over HTTP, on both stores where the store matters."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import Redis as RedisClient

from cagserver.errors import Unavailable
from support.scripted import ScriptedEngine, pieces, quoting
from support.servers import eventually, user, write_files, write_tenants

QUESTION = "How many vacation days?"


@pytest.fixture(params=["sqlite", "redis"])
def store(request):
    return {"redis_url": request.getfixturevalue("redis").url} if request.param == "redis" else {}


def stored_bytes(server, store):
    """Everything that the server keeps, wherever it keeps it."""
    data = b"".join(server.stored().values())
    if store:
        with RedisClient.from_url(store["redis_url"]) as client:
            data += b"".join(filter(None, client.mget([b"-", *client.keys()])))
    return data


def test_a_repeated_question_costs_no_generation(serve, store):
    server = serve(**store)
    first, second = server.ask(QUESTION), server.ask("  how many  vacation days?", model="other")
    assert [r.headers["x-cag-cache"] for r in (first, second)] == ["miss", "exact"]
    assert ("age" in first.headers, second.headers["age"].isdigit()) == (False, True)
    assert len(server.engine.calls) == 1


def test_whatever_can_change_the_answer_is_in_the_key(serve):
    server = serve(cache_headers=["X-Role"])
    earlier = [*user("Leave?"), {"role": "assistant", "content": "25."}]
    variants = [
        {},
        {"stop": "x"},
        {"seed": 1},
        {"max_completion_tokens": 99},
        {"response_format": {"type": "json_object"}},
        {"temperature": 0.5},
        {"top_p": 0.5},
        {"presence_penalty": 1},
        {"frequency_penalty": 1},
        {"logit_bias": {"5": 1}},
        {"user": "ann"},
        {"user": "bob"},
        {"never_heard_of": 1},
        {"headers": {"X-Role": "manager"}},
        {"headers": {"X-Role": "intern"}},
        {"cag": {"mode": "retrieval"}},
        {"question": [{"role": "system", "content": "In French."}, *user(QUESTION)]},
        {"question": [*user(QUESTION), {"role": "system", "content": "In French."}]},
        {"question": [*earlier, *user(QUESTION)]},
        {"question": [*user("Pay?"), earlier[1], *user(QUESTION)]},
    ]
    for expected in ("miss", "exact"):
        served = [server.cache(**{"question": QUESTION} | variant) for variant in variants]
        assert served == [expected] * len(variants)
    assert server.cache(QUESTION, temperature=0, top_p=1, headers={"X-Other": "1"}) == "exact"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"cache_ttl": 999, "max_queue": 3}, "exact"),
        ({"instructions": "Be rude."}, "miss"),
        ({"mode": "retrieval"}, "miss"),
        ({"focus_tokens": 7}, "miss"),
        ({"fingerprint": "other weights"}, "miss"),
    ],
)
def test_a_restart_keeps_hits_unless_something_of_substance_changed(serve, change, expected):
    server = serve()
    server.cache(QUESTION)
    server.stop()
    assert serve(**change).cache(QUESTION) == expected


def test_status_names_a_client_that_stamps_the_time(serve):
    server = serve()
    for clock in ("9:59:01", "10:00:07"):
        assert not server.status()["warnings"]
        server.cache([{"role": "system", "content": f"It is {clock}."}, *user(QUESTION)])
    assert "stamps the time" in server.status()["warnings"][0]


def test_cache_control(serve, store):
    server = serve(**store)

    def served(directive):
        return server.cache(QUESTION, headers={"Cache-Control": directive})

    steps = ["no-store", "", "no-store", "No-Cache", "max-age=60", "private, max-age=0"]
    assert list(map(served, steps)) == ["bypass", "miss", "bypass", "miss", "exact", "miss"]
    assert server.text(QUESTION) == "This is answer number 5."
    counts = server.status()["tenants"][0]["counts"]
    assert (counts["forced_misses"], counts["stale_rejections"], counts["saved_tokens"]) == (
        1,
        1,
        10,
    )


def test_barred_questions_leave_no_trace(serve, store):
    server = serve(cache_allow=["(?i)^how"], cache_never=["salary"], semantic="shadow", **store)
    follow_up = [*user("My salary is zebra."), {"role": "assistant", "content": "Ok."}]
    for question in ("Why zebra?", "How high is zebra's salary?", [*follow_up, *user("How so?")]):
        assert server.cache(question) == "bypass"
    assert server.cache("How is zebra?", headers={"Cache-Control": "no-store"}) == "bypass"
    assert server.admin("top").json() == []
    assert b"zebra" not in stored_bytes(server, store)


def test_a_barred_phrase_is_barred_however_it_was_pasted(serve):
    server = serve(cache_never=["café bill"])
    for spelling in ("café\nbill", "café\u00a0bill", "cafe\u0301  bill"):
        assert server.cache(f"Who pays my {spelling}?") == "bypass"


def test_expiry_erases_the_question(serve, store):
    server = serve(cache_ttl=1.5, record_days=1.5 / 86_400, **store)
    server.cache("What is a zebra?")
    assert server.admin("top").json()[0]["question"] == "What is a zebra?"
    assert b"zebra" in stored_bytes(server, store)
    eventually(lambda: b"zebra" not in stored_bytes(server, store))
    assert server.admin("top").json() == []
    assert server.cache("What is a zebra?") == "miss"


def test_a_purge_erases_a_question_in_every_scope_of_one_tenant(serve, store, tmp_path):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server = serve(**store)
    asked = [
        ("key-a", "Zebra?", 1),
        ("key-a", "Zebra?", 2),
        ("key-a", "Yak?", 1),
        ("key-b", "Yak?", 1),
    ]
    for key, question, seed in asked:
        server.cache(question, key=key, seed=seed)
    assert server.admin("purge", {"tenant": "a", "question": " zebra?"}).json() == {"answers": 2}
    assert {each["question"] for each in server.admin("top").json()} == {"Yak?"}
    assert b"Zebra" not in stored_bytes(server, store)
    assert server.admin("purge", {"tenant": "a"}).json() == {"answers": 1}
    assert [server.cache("Yak?", key=key, seed=1) for key in ("key-a", "key-b")] == [
        "miss",
        "exact",
    ]


def test_an_answer_in_flight_during_a_purge_is_not_stored(serve, store):
    server, go_on = serve(**store), threading.Event()
    server.engine.script = lambda call: ["Half", go_on, " done."]
    with ThreadPoolExecutor() as pool:
        flying = pool.submit(server.text, QUESTION)
        eventually(lambda: server.engine.running)
        server.admin("purge", {})
        go_on.set()
        assert flying.result() == "Half done."
    assert server.admin("top").json() == []
    assert server.cache(QUESTION) == "miss"


def test_a_failure_is_never_stored(serve):
    server = serve()
    scripts = [
        [Unavailable("Down.")],
        ["Half", RuntimeError("secret")],
        [" "],
        ["!"] * 30,
        ["Fine."],
    ]
    server.engine.script = lambda call: scripts[call.number - 1]
    refused = server.ask(QUESTION, stream=True)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
    broken = server.ask(QUESTION, stream=True).text
    assert ('"error"' in broken, "[DONE]" in broken, "secret" in broken) == (True, False, False)
    assert [server.cache(QUESTION) for _ in range(4)] == ["miss", "miss", "miss", "exact"]
    assert server.text(QUESTION) == "Fine."


def test_full_mode_is_worth_another_try_while_the_corpus_is_warmed(serve, kb):
    server, full = serve(), {"cag": {"mode": "full"}}
    server.engine.may_warm.clear()
    (kb / "leave.md").write_text("Employees get 30 days.")
    with ThreadPoolExecutor() as pool:
        pool.submit(server.reload)
        try:
            eventually(lambda: server.ask(QUESTION, **full).status_code == 503)
        finally:
            server.engine.may_warm.set()
    assert server.ask(QUESTION, **full).status_code == 200


def test_a_looping_model_stops_at_the_default_limit(serve):
    server = serve(max_tokens=20)
    server.engine.script = lambda call: (f" {number}" for number in range(10**9))
    reply = server.ask(QUESTION).json()
    assert (reply["usage"]["completion_tokens"], server.cache(QUESTION)) == (20, "miss")


@pytest.mark.parametrize("fill_streamed", [False, True])
def test_a_hit_is_replayed_as_it_was_given(serve, fill_streamed):
    server = serve()
    server.engine.script = lambda call: ["<think>", "hm", "</think>", "\n\n25 days", " 🌴", "."]
    create = server.openai().chat.completions.create

    def answer(streamed):
        options = {"model": "m", "messages": user(QUESTION), "max_tokens": 5}
        if not streamed:
            reply = create(**options)
            message, reason = reply.choices[0].message, reply.choices[0].finish_reason
            return message.content, message.reasoning_content, reason, reply.usage, reply.cag
        *chunks, last, usage = create(
            **options, stream=True, stream_options={"include_usage": True}
        )
        deltas = [chunk.choices[0].delta for chunk in chunks]
        text = "".join(delta.content or "" for delta in deltas)
        reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
        return text, reasoning, last.choices[0].finish_reason, usage.usage, last.cag

    (*first, fresh), (*second, hit) = answer(fill_streamed), answer(not fill_streamed)
    assert first == second
    assert first[:3] == ["25 days 🌴", "hm", "length"]
    assert (hit, hit["sources"][0]["path"]) == (fresh | {"cache": "exact"}, "leave.md")
    assert server.ask(QUESTION, max_tokens=5, stream=True).text.endswith("data: [DONE]\n\n")


def test_a_follower_hears_the_first_word_and_outlives_the_leader(serve):
    server, go_on = serve(), threading.Event()
    server.engine.script = lambda call: ["One", " two", go_on, " three."]
    leading = server.stream(QUESTION)
    leading.__enter__()
    with server.stream(QUESTION) as follower:
        lines = follower.iter_lines()
        assert next(line for line in lines if "One" in line)
        leading.__exit__(None, None, None)
        eventually(lambda: server.service.activity.refusals)
        go_on.set()
        assert "three." in "".join(lines)
    assert (follower.headers["x-cag-cache"], len(server.engine.calls)) == ("coalesced", 1)
    assert server.cache(QUESTION) == "exact"


def test_no_reply_holds_anothers_word_though_a_third_hang_up(serve):
    server = serve()
    server.engine.delay = 0.01
    server.engine.script = lambda call: [
        f"{re.search(r'word[0-9]+', call.own_text)[0]} {number} " for number in range(15)
    ]

    def ask(number):
        with server.stream(f"Repeat word{number}") as reply:
            if number % 3 == 0:
                return None
            return set(re.findall(r"word\d+", reply.read().decode()))

    with ThreadPoolExecutor(24) as pool:
        heard = list(pool.map(ask, range(24)))
    assert heard == [{f"word{n}"} if n % 3 else None for n in range(24)]
    eventually(lambda: not server.engine.running)


def test_a_hot_entry_is_refreshed_before_it_expires(serve, store, monkeypatch):
    monkeypatch.setattr("cagserver.cache.policy._REFRESH_FROM", 0.0)
    monkeypatch.setattr("cagserver.answer.pipeline.random.random", lambda: 0.001)
    server = serve(cache_ttl=30, **store)
    server.cache(QUESTION)

    def is_renewed():
        reply = server.ask(QUESTION)
        assert reply.headers["x-cag-cache"] == "exact"
        return "number 1" not in reply.text

    eventually(is_renewed)


def test_popular_and_listed_questions_are_answered_again_after_a_reload(serve, store, kb, tmp_path):
    (tmp_path / "list.txt").write_text("Listed?\n")
    engine = ScriptedEngine()
    engine.script = quoting(r"\d+ days")
    server = serve(engine=engine, warm_top=5, warm_file=tmp_path / "list.txt", **store)
    eventually(lambda: len(engine.calls) == 1)
    for _ in range(3):
        server.cache(QUESTION, seed=4)
        server.cache("Private?", headers={"Cache-Control": "no-store"})
    (kb / "leave.md").write_text("Employees get 30 days.")
    before = server.status()["tenants"][0]["counts"]["generations"]
    server.reload()
    eventually(lambda: server.status()["tenants"][0]["counts"]["generations"] == before + 2)
    assert server.cache("Listed?") != "miss"
    assert (server.cache(QUESTION, seed=4), server.text(QUESTION, seed=4)) == ("exact", "30 days")
    assert sum("Private" in call.own_text for call in engine.calls) == 3


PARAPHRASES = ["How do I reset my password?", "Hi, how can I reset my password? Thanks"]


def test_semantic_hits_stay_in_their_scope_and_survive_a_restart(serve, store, tmp_path):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server = serve(semantic="on", **store)
    first, second = PARAPHRASES
    assert [server.cache(each, key="key-a") for each in PARAPHRASES] == ["miss", "semantic"]
    assert server.cache(second, key="key-b") == "miss"
    assert server.cache(second, key="key-a", user="bob") == "miss"
    assert server.cache("How do I reset a terminated admin's password?", key="key-a") == "miss"
    drafts = [f"I am {name}, draft my leave request" for name in ("Ann", "Bob")]
    assert [server.cache(draft, key="key-a") for draft in drafts] == ["miss", "miss"]
    server.stop()
    server = serve(semantic="on", **store)
    assert server.text(second, key="key-a") == "This is answer number 1."
    assert not server.engine.calls
    server.admin("purge", {"tenant": "a", "question": first})
    assert server.cache(second, key="key-a") == "miss"


def test_a_tenant_that_loses_its_documents_costs_no_other_its_semantic_hits(serve, tmp_path):
    write_files(tmp_path / "zoo", {"zoo.md": "The zebra ticket costs $99."})
    write_tenants(tmp_path, {"a": {"kb": "zoo"}, "b": {}})
    server, go_on = serve(semantic="on"), threading.Event()
    server.service.running().caches.semantic._thread.submit(go_on.wait, 60)
    assert server.cache("What does a zebra cost?", key="key-a") == "miss"
    (tmp_path / "zoo" / "zoo.md").unlink()
    server.admin("reload", {"tenant": "a"})
    assert server.ask("What does a zebra cost?", key="key-a").status_code == 503
    go_on.set()
    assert [server.cache(each, key="key-b") for each in PARAPHRASES] == ["miss", "semantic"]


def test_a_paraphrase_gets_an_answer_only_if_it_leads_to_that_answers_source(serve, kb):
    bearing, other = "Reset your password in the portal.", "Visitors park behind the canteen."
    write_files(kb, {"password.md": bearing, "parking.md": other})
    server = serve(semantic="on")
    for said, expected in ((bearing, "semantic"), (other, "miss")):
        server.admin("purge", {})
        server.engine.script = lambda call, said=said: pieces(said)
        assert server.ask(PARAPHRASES[0]).json()["cag"]["citations"][0]["quote"] == said
        assert server.cache(PARAPHRASES[1]) == expected


@pytest.mark.parametrize("purged", PARAPHRASES)
def test_the_shadow_serves_nothing_and_forgets_either_side(serve, purged):
    server = serve(semantic="shadow")
    server.engine.script = lambda call: pieces(f"Answer {call.number}.")
    assert [server.cache(each) for each in PARAPHRASES] == ["miss", "miss"]
    (hit,) = eventually(lambda: server.admin("shadow").json()[0]["latest"], 120)
    assert [hit["matched_question"], hit["question"]] == PARAPHRASES
    assert (hit["cached_answer"], hit["fresh_answer"]) == ("Answer 1.", "Answer 2.")
    server.admin("purge", {"question": purged})
    assert server.admin("shadow").json()[0]["would_be_hits"] == 0
    assert json.dumps(purged).encode() not in stored_bytes(server, {})


def test_purging_a_question_erases_the_answer_that_it_was_matched_to(serve, store):
    server = serve(semantic="on", **store)
    assert [server.cache(each) for each in PARAPHRASES] == ["miss", "semantic"]
    server.stop()
    server = serve(semantic="on", **store)
    server.admin("purge", {"question": PARAPHRASES[1]})
    assert server.cache(PARAPHRASES[1]) == "miss"


def test_a_follow_up_does_not_keep_a_purged_question(serve):
    server = serve()
    server.cache(
        [*user("My number is zebra."), {"role": "assistant", "content": "Ok."}, *user("So?")]
    )
    server.admin("top")
    assert b"zebra" not in stored_bytes(server, {})
