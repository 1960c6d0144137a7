"""The keys, roles, limits, caches and records of the other routes hold at /mcp."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.agents import NEW, OLD, call, post, request
from support.keys import bearer, entry, write_keys
from support.questions import asked
from support.scripted import pieces
from support.servers import eventually

METADATA = "/.well-known/oauth-protected-resource"


def served(server, question, key="staff", headers=None):
    asking = {"name": "ask", "arguments": {"question": question}}
    return post(server, "tools/call", key, headers, **asking).headers["x-cag-cache"]


def test_chat_and_mcp_share_their_answers(server):
    first, second = "What may a hotel cost a night?", "What is the limit for a hotel?"
    assert [served(server, first), server.cache(first, key="staff")] == ["miss", "exact"]
    assert [server.cache(second, key="staff"), served(server, second)] == ["miss", "exact"]
    assert served(server, first, headers={"X-User": "ann"}) == "miss"
    assert served(server, first, headers={"Cache-Control": "no-store"}) == "bypass"
    assert served(server, first, "other") == "miss"


def test_a_key_opens_only_its_tenant(server):
    assert [d["path"] for d in call(server, "list_documents", "other")["documents"]] == ["pay.md"]
    assert call(server, "search", "other", query="hotel") == {"passages": []}
    assert "No loaded" in call(server, "read_document", "other", path="travel.md")
    assert (
        "error" in post(server, "resources/read", "other", uri="cag://documents/travel.md").json()
    )
    for key in (None, "wrong", server.admin_key):
        refusal = post(server, "tools/list", key)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (401, 401)
        assert refusal.headers["www-authenticate"] == "Bearer"
    assert server.http.get(METADATA).status_code == 404


def test_a_public_key_only_asks(server):
    assert [t["name"] for t in post(server, "tools/list", "site").json()["result"]["tools"]] == [
        "ask"
    ]
    assert (
        call(server, "ask", "site", question="What is the hotel limit?")["verdict"] == "supported"
    )
    assert "2,000 characters" in call(server, "ask", "site", question="Why? " * 500)
    server.engine.script = lambda call: pieces("The hotel limit is $999.")
    assert "999" not in call(server, "ask", "site", question="Is a hotel dear?")["answer"]
    others = {"search": {"query": "hotel"}, "list_documents": {}, "read_document": {"path": "x"}}
    for tool, arguments in others.items():
        assert "needs the reader role" in call(server, tool, "site", **arguments)
    assert post(server, "resources/list", "site").json()["result"]["resources"] == []
    reading = post(server, "resources/read", "site", uri="cag://documents/travel.md")
    assert reading.json()["error"]["code"] == 403
    assert (
        post(server, "tools/list", "site", {"Origin": "https://other.example"}).status_code == 403
    )


def test_one_rate_covers_every_route(server):
    assert served(server, "What is the hotel limit?", "slow")
    assert server.http.get("/v1/documents", headers=bearer("slow")).status_code == 200
    refusal = post(server, "tools/list", "slow")
    assert refusal.status_code == 429 and int(refusal.headers["retry-after"]) > 3000
    assert "2 requests an hour" in refusal.json()["error"]["message"]


def test_questions_are_recorded_and_failed_calls_are_counted(server):
    question = "Who is the president of Peru?"
    assert call(server, "ask", "staff", question=question)["verdict"] == "declined"
    eventually(lambda: question in asked(server))
    by_key = server.service.activity.by_key
    before = by_key["a", "staff", 404]
    call(server, "read_document", "staff", path="nothing.md")
    eventually(lambda: by_key["a", "staff", 404] == before + 1)


@pytest.mark.parametrize("version", [OLD, NEW])
def test_a_hang_up_stops_the_answer(server, version):
    server.engine.script = lambda call: ["The ", threading.Event()]
    asking = {"name": "ask", "arguments": {"question": "Is there an endless hotel?"}}
    message, headers = request("tools/call", asking, version)
    body, by_key = json.dumps(message), server.service.activity.by_key
    headers |= bearer("staff") | {"Accept": "*/*", "Host": "localhost", "Content-Length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    before = by_key["a", "staff", 499]
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"POST /mcp HTTP/1.1\r\n{head}\r\n{body}".encode())
        eventually(lambda: server.engine.running)
    eventually(lambda: not server.engine.running and by_key["a", "staff", 499] == before + 1)


def test_a_key_that_is_revoked_meanwhile_gets_no_answer(serve, tmp_path):
    write_keys(tmp_path, entry("old"), entry("new"))
    server, go_on = serve(), threading.Event()
    server.engine.script = lambda call: ["First", go_on, " last."]
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(call, server, "ask", "old", question="Which?")
        eventually(lambda: server.engine.running)
        write_keys(tmp_path, entry("new"))
        server.reload()
        go_on.set()
        assert "key is not valid" in asking.result()


def test_a_server_without_a_key_answers_only_this_machine(serve):
    server = serve()
    assert post(server, "tools/list", headers={"Origin": server.url}).status_code == 200
    strangers = {"Host": "evil.example", "Origin": "https://evil.example", "X-Forwarded-For": "::2"}
    for name, value in strangers.items():
        for version in (OLD, NEW):
            refusal = post(server, "tools/list", headers={name: value}, version=version)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, 403)
