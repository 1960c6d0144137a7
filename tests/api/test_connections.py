"""What a client can hold without asking anything, tried on raw sockets."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import pytest

from cagserver.api.http import connections
from support.servers import eventually, user, write_tenants

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"


def chat(headers=b"", **fields):
    body = json.dumps({"messages": user("Hi")} | fields).encode()
    return HEAD + headers + b"Content-Length: %d\r\n\r\n" % len(body) + body


@pytest.fixture
def connect():
    with contextlib.ExitStack() as sockets:

        def open_one(server, data=b""):
            client = sockets.enter_context(socket.create_connection(("127.0.0.1", server.port), 10))
            with contextlib.suppress(ConnectionError):
                client.sendall(data)
            return client

        yield open_one


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.3)
    monkeypatch.setattr(connections, "TRANSFER_SECONDS", 0.3)


def reply_on(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, json.load(response)


def rest_of(client):
    """All that comes until the server closes the connection."""
    pieces = []
    with contextlib.suppress(ConnectionResetError):
        while piece := client.recv(1 << 16):
            pieces.append(piece)
    return b"".join(pieces)


@pytest.mark.parametrize("sent", [b"PO", HEAD, chat()[:-3]])
def test_a_request_that_never_arrives_is_refused(serve, connect, impatient, sent):
    server = serve()
    client = connect(server, sent)
    status, body = reply_on(client)
    assert (status, "did not arrive" in body["error"]["message"]) == (408, True)
    assert rest_of(client) == b""
    eventually(lambda: not server.service.activity.in_progress["default"])


def test_a_trickle_buys_no_time_even_after_a_refusal(serve, connect, impatient):
    client = connect(serve(api_key="key"), HEAD + b"Content-Length: 99999\r\n\r\n")
    assert reply_on(client)[0] == 401
    with pytest.raises(ConnectionError):
        eventually(lambda: not client.send(b" "))


def test_silence_is_cut_off_but_a_slow_answer_is_not(serve, connect, impatient):
    server, go_on = serve(), threading.Event()
    server.engine.script = lambda call: [go_on, "Late."]
    asking = connect(server, chat())
    eventually(lambda: server.engine.running)
    assert rest_of(connect(server)) == b""
    go_on.set()
    assert reply_on(asking)[0] == 200
    assert rest_of(asking) == b""


def test_a_client_that_stops_reading_loses_its_place(serve, connect, impatient):
    server = serve()
    server.engine.script = lambda call: [*["x" * 100_000] * 200, threading.Event()]
    connect(server, chat(stream=True))
    eventually(lambda: server.service.activity.refusals["default", 499])
    eventually(lambda: not server.engine.running)


def test_idle_connections_give_way_oldest_first_and_busy_ones_never(serve, connect):
    server, go_on = serve(max_connections=2), threading.Event()
    server.engine.script = lambda call: [go_on, "Late."]
    asking = connect(server, chat())
    eventually(lambda: server.engine.running)
    idle = [connect(server) for _ in range(10)]
    assert [rest_of(each) for each in idle[:7]] == [b""] * 7
    idle[-1].sendall(HEALTH)
    go_on.set()
    assert (reply_on(idle[-1])[0], reply_on(asking)[0]) == (200, 200)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (chat(b"Cookie: %s\r\n" % (b"a" * 60_000), user="u" * 200_000), 200),
        (chat(b"Cookie: %s\r\n" % (b"a" * 70_000)), 431),
        (HEAD + b"Cookie: " + b"a" * 70_000, 431),
        (b"GET /" + b"a" * 70_000, 431),
        (HEAD + b"a: b\r\n" * 300, 431),
        (b"\x16\x03\x01\x02\x00", 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
    ],
    ids=["fits", "whole", "unfinished", "url", "many", "tls", "connect"],
)
def test_a_head_is_limited(serve, connect, sent, status):
    got, body = reply_on(connect(serve(), sent))
    assert (got, "error" in body) == (status, status != 200)


def test_a_few_requests_may_be_pipelined(serve, connect):
    server, last = serve(), chat(b"Connection: close\r\n")
    assert rest_of(connect(server, HEALTH * 5 + last)).count(b"200 OK") == 6
    assert rest_of(connect(server, HEALTH * 500 + last)).count(b"200 OK") < 100


def test_an_offer_of_http2_is_declined_and_the_body_kept(serve, connect):
    request = chat(b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: A\r\n")
    client = connect(serve())
    for cut in (len(request), request.index(b"{"), 20):
        client.sendall(request[:cut])
        client.sendall(request[cut:])
        assert reply_on(client)[1]["choices"][0]["message"]["content"] == "This is answer number 1."


def test_a_tenants_large_bodies_are_limited_in_all(serve, tmp_path):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server, go_on = serve(max_body_bytes=20_000), threading.Event()
    server.engine.script = lambda call: [go_on, "Late."] if "Slow" in call.own_text else ["Now."]
    large, held = {"user": "u" * 19_900}, server.service.activity.body_bytes
    with ThreadPoolExecutor(32) as pool:
        for _ in range(32):
            pool.submit(server.text, "Slow", key="key-a", **large)
        eventually(lambda: held["a"] > 32 * 19_900)
        tries = [("key-a", large), ("key-a", {}), ("key-b", large)]
        statuses = [server.ask("Quick", key=key, **more).status_code for key, more in tries]
        go_on.set()
    assert statuses == [429, 200, 200]
    eventually(lambda: not held["a"])
