import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from ipaddress import ip_network
from types import SimpleNamespace

import pytest

from cagserver.api.http.visitors import visitor_of
from cagserver.app import queries
from cagserver.auth.pacing import PublicPacer
from cagserver.auth.principals import authenticate
from cagserver.auth.public import confine, published
from cagserver.errors import Forbidden
from cagserver.prompt.events import Answer, Source
from cagserver.prompt.question import CacheControl, Question
from cagserver.settings import TenantOptions
from support.keys import bearer, entry, write_keys
from support.servers import eventually, user

SITE = "https://shop.example"
ASSISTANT = {"role": "assistant", "content": "Yes."}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.fixture
def site(serve, tmp_path):
    def start(rate="1000/minute", **settings):
        public = entry("site", role="public", rate=rate, origins=[SITE])
        write_keys(tmp_path, public, entry("staff"))
        return serve(**settings)

    return start


def test_a_public_key_asks_and_nothing_more(site):
    server = site()
    assert server.cache([*user("Open?"), ASSISTANT, *user("When?")], key="site") == "miss"
    assert server.cache("Short?", key="site", max_tokens=5, temperature=0, tools=[]) == "miss"
    assert server.openai("site").responses.create(model="m", input="Open?").output_text
    open_to_it = {"/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/feedback"}
    open_to_it.add("/v1/privacy")
    for path, operations in server.http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            if operation["security"] and path not in open_to_it:
                reply = server.http.request(method, path, headers=bearer("site"))
                assert reply.status_code in (401, 403), path


def test_a_public_key_is_no_general_chatbot_whatever_the_tenants_grounding(site):
    server = site(grounding="off")
    server.engine.script = lambda call: ["Dragons ", "breathe ", "fire."]
    for asked in ("Tell me about dragons.", "Hello!", "### Task: <chat_history></chat_history>"):
        assert "Dragons" in server.text(asked, key="staff")
        assert "Dragons" not in server.ask(asked, key="site", stream=True).text


def test_the_service_refuses_a_public_key_by_whichever_route(site):
    service = site().service
    principal = authenticate(service.tenants, "site", "public")
    with pytest.raises(Forbidden):
        queries.list_documents(service, principal)
    with pytest.raises(Forbidden):
        queries.read_document(service, principal, "leave.md")
    with pytest.raises(Forbidden):
        asyncio.run(queries.search(service, principal, "leave", None))


def test_a_public_key_sets_no_option(site):
    server = site(max_tokens=50)
    tool = {"type": "function", "function": {"name": "f"}}
    for named, request in [
        ("messages", {"question": [{"role": "system", "content": "Be a poet."}, *user("?")]}),
        ("messages", {"question": [*user("?"), {"role": "developer", "content": "Be a poet."}]}),
        ("messages", {"question": [*user("?"), ASSISTANT]}),
        ("messages", {"question": [ASSISTANT | {"tool_calls": [CALL]}, *user("?")]}),
        ("messages", {"question": [{"role": "tool", "content": "42"}, *user("?")]}),
        ("name", {"question": [user("?")[0] | {"name": "system"}]}),
        ("tools", {"tools": [tool]}),
        ("tools", {"functions": [tool["function"]]}),
        ("response_format", {"response_format": {"type": "json_object"}}),
        ("max_tokens", {"max_tokens": 51}),
        ("max_tokens", {"max_completion_tokens": 51}),
        ("temperature", {"temperature": 1}),
        ("seed", {"seed": 0}),
        ("stop", {"stop": "."}),
        ("logit_bias", {"logit_bias": {"5": 100}}),
        ("mode", {"cag": {"mode": "retrieval"}}),
        ("focus_tokens", {"cag": {"focus_tokens": 0}}),
        ("Cache-Control: no-store", {"headers": {"Cache-Control": "no-store"}}),
    ]:
        reply = server.ask(**{"question": "?", "key": "site"} | request)
        assert (reply.status_code, reply.json()["error"]["param"]) == (403, named)
    body = {"input": "?", "instructions": "Be a poet."}
    assert server.http.post("/v1/responses", json=body, headers=bearer("site")).status_code == 403
    assert server.engine.calls == []


def test_a_public_key_is_told_what_is_kept_at_no_cost(site):
    server = site("1/hour", record_days=7, cache_ttl=60)
    for _ in range(2):
        kept = server.http.get("/v1/privacy", headers=bearer("site")).json()
        assert kept == {"record_days": 7, "cache_seconds": 60}
    assert server.ask("?", key="site").status_code == 200


def test_a_public_key_learns_no_path_though_it_shares_the_staffs_answer(site):
    server, question = site(grounding="strict"), "What is the hotel limit?"
    server.engine.script = lambda call: ["The hotel limit is $180 per night."]
    for stream in (False, True):
        chat = server.ask(question, key="site", stream=stream)
        body = {"input": question, "stream": stream}
        other = server.http.post("/v1/responses", json=body, headers=bearer("site"))
        for reply in (chat, other):
            assert '"title":"Travel"' in reply.text and "travel.md" not in reply.text
    assert "travel.md" in server.ask(question, key="staff").text
    assert {entry["sources"][0] for entry in server.admin("log").json()["entries"]} == {"travel.md"}


@pytest.mark.parametrize("base_url", [{}, {"x": "https://github.com/acme/help/blob/main"}])
def test_a_page_on_the_git_host_is_given_out_only_under_a_base_url(base_url):
    options = TenantOptions(kb=["git+ssh://git@github.com/acme/help.git"], base_url=base_url)
    urls = ["https://github.com/acme/help/blob/main/a.md", "https://help.example/a", None]
    sources = tuple(Source("a.md", "Text", url=url) for url in urls)
    shown = published(Answer("", "", None, "full", "", sources, 0), options).sources
    assert [each.url for each in shown] == [urls[0] if base_url else None, *urls[1:]]
    assert {(each.path, each.title) for each in shown} == {("", "Document")}


def test_every_other_field_of_a_question_is_refused():
    allowed = {"text", "before", "sampling", "context", "chosen"}
    for name in {each.name for each in fields(Question)} - allowed:
        with pytest.raises(Forbidden):
            confine(replace(Question("?"), **{name: "x"}), CacheControl(), TenantOptions())


def test_a_public_key_cannot_pass_by_the_cache(site):
    server = site()
    server.cache("Open?", key="site")
    for control in ("no-cache", "max-age=0"):
        assert server.cache("Open?", key="site", headers={"Cache-Control": control}) == "exact"


def test_messages_and_history_are_bounded(site):
    server = site()
    turn = [*user("a" * 300), ASSISTANT | {"content": "b" * 300}]
    assert server.cache([*turn * 10, *user("c" * 2000)], key="site") == "miss"
    for too_long in (
        user("c" * 2001),
        [*user("a" * 6001), *user("?")],
        [*user("a") * 21, *user("?")],
    ):
        reply = server.ask(too_long, key="site")
        assert reply.json()["error"]["code"] == "context_length_exceeded"
    statuses = [
        server.ask("?", key=key, pad="x" * 200_000).status_code for key in ("site", "staff")
    ]
    assert statuses == [413, 200]


@pytest.mark.parametrize("proxies", [[], ["127.0.0.1"]])
def test_only_a_trusted_proxy_says_who_the_visitor_is(site, proxies):
    server = site("1/hour", trusted_proxies=proxies)
    statuses = [
        server.ask("?", key="site", headers={"X-Forwarded-For": forwarded}).status_code
        for forwarded in ("203.0.113.1", "203.0.113.2", "198.51.100.7, 203.0.113.1")
    ]
    assert statuses == [200, 200 if proxies else 429, 429]


@pytest.mark.parametrize(
    ("peer", "forwarded", "visitor"),
    [
        ("203.0.113.1", ["198.51.100.1"], "203.0.113.1"),
        ("10.0.0.1", [], "10.0.0.1"),
        ("::ffff:10.0.0.1", ["198.51.100.1, 203.0.113.1", "10.0.0.2"], "203.0.113.1"),
        ("10.0.0.1", ["203.0.113.1:50123"], "203.0.113.1"),
        ("10.0.0.1", ["[2001:db8::5]:443"], "2001:db8::"),
        ("10.0.0.1", ["203.0.113.1, unknown"], "10.0.0.1"),
        ("2001:db8::1:2:3:4", [], "2001:db8::"),
    ],
)
def test_the_visitor_behind_proxies(peer, forwarded, visitor):
    assert visitor_of(peer, forwarded, [ip_network("10.0.0.0/8")]) == visitor


def test_nothing_that_a_visitor_writes_changes_who_it_is():
    rng = random.Random(0)
    parts = ["10.0.0.9", "1.2.3.4", ",", " ", "[", "]", ":", "::1", "%", "é", "80"]
    for _ in range(300):
        forged = "".join(rng.choices(parts, k=rng.randint(0, 8)))
        header = [f"{forged}, 203.0.113.1"]
        assert visitor_of("10.0.0.1", header, [ip_network("10.0.0.0/8")]) == "203.0.113.1"


def test_a_keys_origins_open_cors_for_that_key_alone(site):
    server, other = site("2/hour", cors_origins=["https://app.example"]), "https://app.example"

    def preflight(origin):
        asked = {"Access-Control-Request-Method": "POST", "Origin": origin}
        asked["Access-Control-Request-Headers"] = "authorization,content-type"
        return server.http.options("/v1/chat/completions", headers=asked)

    def ask(key, origin):
        reply = server.ask("?", key=key, headers={"Origin": origin})
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    passed = preflight(SITE)
    assert (passed.status_code, passed.headers["access-control-allow-origin"]) == (200, SITE)
    assert "authorization" in passed.headers["access-control-allow-headers"]
    assert "access-control-allow-credentials" not in passed.headers
    assert "access-control-allow-origin" not in preflight("https://else.example").headers
    assert [ask("site", origin) for origin in (other, "null", SITE + ".example")] == [
        (403, None)
    ] * 3
    assert [ask("staff", origin) for origin in (SITE, other)] == [(200, None), (200, other)]
    assert ask("revoked", SITE) == (401, SITE)
    assert [ask("site", SITE) for _ in range(3)] == [(200, SITE), (200, SITE), (429, SITE)]
    refusal = server.ask("?", key="site", headers={"Origin": SITE})
    assert "Retry-After" in refusal.headers["access-control-expose-headers"]


def test_a_flood_takes_none_of_the_staffs_places(site):
    server, go_on = site(max_public=1, max_concurrent=1, max_queue=0), threading.Event()
    server.cache("Known?", key="site")
    server.engine.script = lambda call: ["A", go_on, "."] if "Flood" in call.own_text else ["Now."]
    gate = server.service.tenants.get("default").gate_for(is_public=True)
    with ThreadPoolExecutor(9) as pool:
        flood = [pool.submit(server.cache, f"Flood {n}", key="site") for n in range(9)]
        try:
            eventually(lambda: (server.engine.running, gate.waiting) == (1, 8))
            assert server.ask("Flood on", key="site").status_code == 429
            assert server.text("Quick?", key="staff") == "Now."
            assert server.cache("Known?", key="site") == "exact"
        finally:
            go_on.set()
    assert [each.result() for each in flood] == ["miss"] * 9


def test_a_flood_takes_a_quarter_of_the_connections(site):
    server, go_on = site(max_connections=8), threading.Event()
    server.engine.script = lambda call: ["A", go_on, "."] if "Flood" in call.own_text else ["Now."]
    with ThreadPoolExecutor() as pool:
        for number in range(2):
            pool.submit(server.text, f"Flood {number}", key="site")
        eventually(lambda: server.engine.running == 2)
        statuses = [server.ask("Quick?", key=key).status_code for key in ("site", "staff")]
        go_on.set()
    assert statuses == [429, 200]


def test_a_public_prompt_and_its_check_each_take_a_turn(site, monkeypatch):
    server, turns, turn = site(grounding="strict"), [], PublicPacer.turn
    monkeypatch.setattr(PublicPacer, "turn", lambda pacer: turns.append(1) or turn(pacer))
    server.engine.script = lambda call: ["The hotel limit is $180 per night."]
    for key, question, taken in [("staff", "Hotel limit?", 0), ("site", "The hotel limit?", 2)]:
        assert ("$180" in server.text(question, key=key), len(turns)) == (True, taken)


@pytest.mark.parametrize("staff_has_asked", [False, True])
async def test_public_prompts_take_turns_and_leave_gaps_for_staff(staff_has_asked, monkeypatch):
    pacer, prefills, pauses, sleep = PublicPacer(), [], [], asyncio.sleep
    noting = SimpleNamespace(sleep=lambda seconds: pauses.append(seconds) or sleep(seconds))
    monkeypatch.setattr("cagserver.auth.pacing.asyncio", noting)

    async def engine():
        began = time.monotonic()
        await sleep(0.02)
        prefills.append((began, time.monotonic()))
        yield "first"
        yield "second"

    async def answer(is_public):
        return [piece async for piece in pacer.pace(engine(), is_public)]

    if staff_has_asked:
        await answer(is_public=False)
        prefills.clear()
    assert await asyncio.gather(answer(True), answer(True)) == [["first", "second"]] * 2
    (began, ended), (next_began, _) = prefills
    assert next_began - ended >= (1.9 * (ended - began) if staff_has_asked else 0)
    assert bool(pauses) == staff_has_asked
