"""What is malformed gets JSON-RPC's own error."""

import json
import logging
import random

import pytest

from support.agents import NEW, OLD, post, request
from support.keys import bearer

ODD = [None, True, -1, 1.5, 10**40, float("nan"), "", " ", "\0", "\ud800", "é/%", [], [[]], {}]
REQUESTS = [
    (
        "initialize",
        {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}},
    ),
    ("notifications/cancelled", {"requestId": 1}),
    ("tools/list", {"cursor": ""}),
    ("tools/call", {"name": "ask", "arguments": {"question": "Hotel?", "quotes": True}}),
    ("tools/call", {"name": "search", "arguments": {"query": "a", "path": "*", "max_tokens": 9}}),
    ("tools/call", {"name": "list_documents", "arguments": {"path": "*", "cursor": ""}}),
    ("tools/call", {"name": "read_document", "arguments": {"path": "travel.md", "start": 1}}),
    ("resources/list", {"cursor": ""}),
    ("resources/read", {"uri": "cag://documents/travel.md"}),
]


def send(server, body, version, **headers):
    headers = request("ping", {}, version)[1] | bearer("staff") | headers
    return server.http.post("/mcp", content=body, headers=headers)


@pytest.mark.parametrize("version", [OLD, NEW])
def test_malformed_messages(server, version):
    codes = {b"": -32700, b"{": -32700, b"\xff": -32700, b"[" * 9000: -32700}
    codes |= {b"[]": -32600, b"7": -32600, b'{"jsonrpc": "2.0", "id": [], "method": "a"}': -32600}
    for body, code in codes.items():
        reply = send(server, body, version)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, code), body[:20]
    for code, method, params in [
        (-32601, "nothing/here", {}),
        (-32601, "prompts/list", {}),
        (-32602, "tools/call", {"name": "ask", "arguments": "text"}),
        (-32602, "resources/list", {"cursor": "7"}),
        (-32602, "resources/read", {"uri": "file:///travel.md"}),
    ]:
        reply = post(server, method, "staff", version=version, **params).json()
        assert (reply["id"], reply["error"]["code"]) == (1, code)


def test_refusals_of_the_transport(server):
    for method in ("GET", "DELETE", "PUT"):
        reply = server.http.request(method, "/mcp", headers=bearer("staff"))
        assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
        assert reply.json()["jsonrpc"] == "2.0"
    assert 405 not in [each["status"] for each in server.status()["refusals"]]
    for status, reply in [
        (415, send(server, b"{}", NEW, **{"Content-Type": "text/plain"})),
        (413, send(server, b" " * (5 << 20), NEW)),
        (413, send(server, b"[" + b"[]," * 60_000, OLD)),
        (400, post(server, "tools/list", "staff", {"Mcp-Method": "tools/call"})),
        (400, post(server, "tools/list", "staff", version="1999-01-01")),
    ]:
        assert (reply.status_code, type(reply.json()["error"]["code"])) == (status, int)


def test_a_call_needs_no_handshake_session_or_version(server):
    message = {"jsonrpc": "2.0", "id": "a", "method": "tools/list"}
    reply = server.http.post("/mcp/", json=message, headers=bearer("staff"))
    assert len(reply.json()["result"]["tools"]) == 4
    assert "mcp-session-id" not in reply.headers and reply.headers["cache-control"] == "no-store"


def test_no_client_may_keep_a_document_or_share_it(server):
    result = post(server, "resources/read", "staff", uri="cag://documents/travel.md").json()[
        "result"
    ]
    assert (result["ttlMs"], result["cacheScope"]) == (0, "private")


def spoilt(rng, value):
    """With one part, at any depth, replaced or left out."""
    if not isinstance(value, dict) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    name = rng.choice([*value, *[n for n in ("params", "arguments") if n in value] * 4])
    rest = {other: value[other] for other in value if other != name}
    return rest if rng.random() < 0.15 else rest | {name: spoilt(rng, value[name])}


@pytest.mark.parametrize("version", [OLD, NEW])
def test_no_spoilt_request_is_a_failure_of_the_server(server, version, caplog):
    rng = random.Random(version)
    for _ in range(200):
        message, headers = request(*rng.choice(REQUESTS), version)
        body = json.dumps(spoilt(rng, message))
        reply = send(server, body, version, **headers)
        assert reply.status_code in (200, 202, 400, 404), body
        assert reply.status_code == 202 or reply.json().get("error", {}).get("code") != -32603, body
    assert not [each.getMessage() for each in caplog.records if each.levelno >= logging.ERROR]
