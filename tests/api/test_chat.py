"""The protocol's corners, on a scripted engine."""

import json
import logging
import random
import socket
import threading

import openai
import pytest

from cagserver import logs
from cagserver.api import replies
from support.scripted import ScriptedEngine
from support.servers import eventually, user

TOOL = {"type": "function", "function": {"name": "lookup", "parameters": {}}}
CALL = {"id": "1", "type": "function", "function": {"name": "lookup", "arguments": "{}"}}
NULLS = ["stop", "seed", "n", "tools", "tool_choice", "stream", "temperature", "max_tokens", "user"]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize(
    "fields",
    [
        {
            "messages": [
                say("user", [{"type": "text", "text": "M1"}, {"type": "text", "text": "M2"}])
            ]
        },
        {"messages": [say("developer", "M1"), say("system", "M2"), say("user", "M3")]},
        {"messages": [say("user", "M1"), say("user", "M2"), say("system", "M3")]},
        {"messages": [say("assistant", "M1"), say("user", "M2", name="M3")]},
        {
            "messages": [
                say("user", "M1"),
                say("assistant", None, tool_calls=[CALL]),
                say("tool", "M2"),
            ]
        },
        {"messages": [say("system", "M1")]},
        dict.fromkeys([*NULLS, "response_format", "stream_options", "logit_bias", "logprobs"]),
        {"tools": [], "max_completion_tokens": 10**6, "top_p": 0, "stop": [""]},
        {"tools": [TOOL], "reasoning_effort": "high", "chat_template_kwargs": {"date_string": "x"}},
        {"tools": [TOOL], "tool_choice": "none", "n": 1, "logprobs": False},
    ],
)
def test_what_clients_send_reaches_the_model_after_the_warm_corpus(serve, fields):
    server = serve()
    body = {"messages": user("M1")} | fields
    reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    (call,), (resident,) = server.engine.calls, server.engine.resident.values()
    assert call.prefix.key == resident.key
    assert all(mark in call.own_text for mark in ("M1", "M2", "M3") if mark in json.dumps(body))


def test_fields_that_are_not_acted_on_are_named(serve):
    reply = serve().ask("Hi", tools=[TOOL], top_k=5, user="u", metadata={"a": "b"})
    assert reply.json()["cag"]["ignored"] == ["tools", "top_k"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "(n)"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": TOOL}, "tool_choice"),
        ({"logprobs": True}, "logprobs"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"messages": [say("user", [{"type": "image_url", "image_url": {}}])]}, "image_url"),
        ({"messages": []}, "messages"),
        ({"messages": [say("user", " ")]}, "no text"),
        ({"messages": [say("robot", "x")]}, "messages.0.role"),
        ({"messages": [say("user", 5)]}, "messages.0.content"),
        ({"messages": user("x") * 3000}, "2048"),
        ({"stop": ["x"] * 17}, "stop: List should have at most 16"),
        ({"stop": "x" * 1001}, "stop: String should have at most 1000"),
        ({"temperature": 9}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ],
)
def test_what_we_cannot_do_is_named(serve, fields, named):
    body = {"model": "m", "messages": user("Hi")} | fields
    with pytest.raises(openai.BadRequestError) as raised:
        serve().openai().chat.completions.create(**body)
    assert named in raised.value.body["message"]


def test_bad_bodies_and_routes_get_openais_error_shape(serve):
    server = serve(max_body_bytes=50_000)
    chat = "/v1/chat/completions"
    surrogate = rb'{"messages": [{"role": "user", "content": "\ud800"}]}'
    for path, body, status, named in [
        (chat, b'{"messages": [', 400, "JSON"),
        (chat, b"[]", 400, "object"),
        (chat, b"\xff\xfe", 400, "JSON"),
        (chat, b"", 400, "messages"),
        (chat, surrogate, 400, "JSON"),
        (chat, b'{"x":' + b"[" * 5000 + b"]" * 5000 + b"}", 400, "recursion"),
        (chat, b" " * 50_001, 413, "max_body_bytes"),
        (chat, iter([b" " * 30_000] * 2), 413, "max_body_bytes"),
        ("/v1/completions", b"{}", 404, "is_chat_model=True"),
        ("/v1/embeddings", b"{}", 404, "/v1/embeddings"),
        ("/v1/models", b"{}", 405, "/v1/models"),
    ]:
        reply = server.http.post(path, content=body)
        assert (reply.status_code, named in reply.json()["error"]["message"]) == (status, True)
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": "https://allowed.example"}, 200),
        ({"Host": "evil.example"}, 403),
        ({"Host": "localhost.evil.example"}, 403),
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
        ({"Forwarded": "for=192.0.2.1"}, 403),
    ],
)
def test_a_keyless_server_answers_only_local_callers(serve, headers, status):
    server = serve(cors_origins=["https://Allowed.example/"])
    reply = server.ask("Hi", headers=headers)
    allowed = "allowed" in headers.get("Origin", "")
    assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (status, allowed)


@pytest.mark.parametrize("capacity", [100_000, 2600])
def test_every_length_is_answered_within_the_window_or_refused(serve, kb, capacity):
    (kb / "more.md").write_text("Some rule about parking.\n\n" * 100)
    server = serve(engine=ScriptedEngine(2048, capacity))
    model = server.http.get("/v1/models").json()["data"][0]
    rng, outcomes = random.Random(0), []
    for words in sorted([model["max_model_len"] - 20, *rng.sample(range(1, 2200), 40)]):
        reply = server.ask("vacation" + " days" * words, max_tokens=rng.choice([None, 5, 9999]))
        outcomes.append(reply.headers.get("x-cag-mode") or reply.json()["error"]["code"])
        if words <= model["max_model_len"] - 20:
            call = server.engine.calls[-1]
            assert call.own_text.count(" days") >= words
            assert "25 days" in call.prompt
            assert (
                0 < call.sampling.max_tokens <= 2048 - len(call.prefix.token_ids) - len(call.suffix)
            )
    assert list(dict.fromkeys(outcomes)) == ["full", "retrieval", "context_length_exceeded"]


def test_focus_repeats_the_best_passage_before_the_question(serve):
    server = serve(focus_tokens=40)
    server.ask("What is the hotel limit?")
    server.ask("What is the hotel limit?", cag={"focus_tokens": 0})
    focused, bare = (call.own_text for call in server.engine.calls)
    assert (focused.index("$180") < focused.index("What is"), "$180" in bare) == (True, False)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work_and_stores_nothing(serve, stream):
    server = serve()
    server.engine.script = lambda call: ["a", "b", "c", threading.Event()]
    body = json.dumps({"messages": user("Hi"), "stream": stream})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: server.engine.running)
    eventually(lambda: not server.engine.running)
    server.engine.script = lambda call: ["Whole."]
    assert server.text("Hi") == "Whole."


def test_a_silent_stream_is_kept_alive(serve, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.05)
    server, go_on = serve(), threading.Event()
    server.engine.script = lambda call: [go_on, "Late."]
    with server.stream("Hi") as reply:
        lines = reply.iter_lines()
        assert next(line for line in lines if line.startswith(":")) == ": keep-alive"
        go_on.set()
        assert "Late." in "".join(lines)


def test_a_cold_engine_is_reported_and_still_answers(serve):
    engine = ScriptedEngine()
    engine.cold_reason = "It reports no cached tokens."
    server = serve(engine=engine)
    server.mend()
    assert server.http.get("/readyz").status_code == 503
    assert "no cached tokens" in server.status()["warnings"][0]
    assert (server.cache("Hi"), len(engine.warmed)) == ("miss", 1)


def test_one_log_line_a_request_and_no_text_of_the_clients(serve, capsys, monkeypatch):
    server = serve(api_key="key-secret", log_format="json")
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure("json")
    reply = server.ask("My secret?", key="key-secret", headers={"X-Request-Id": "abc-1"})
    server.http.get("/secret%0Aforged", headers={"X-Request-Id": "a secret"})
    server.stop()
    logged = capsys.readouterr().err
    lines = [json.loads(line) for line in logged.splitlines() if '"request"' in line]
    first, second = sorted(lines, key=lambda line: line["status"])
    assert (first["id"], first["cache"], second["status"]) == ("abc-1", "miss", 401)
    assert reply.headers["x-request-id"] == "abc-1"
    assert "secret" not in logged and "answer number" not in logged


def test_a_huge_request_is_refused_before_it_is_worked_through(serve, monkeypatch):
    server = serve()
    monkeypatch.setattr("cagserver.prompt.ChatTemplate.suffix", None)
    assert server.ask("word " * 800_000).json()["error"]["code"] == "context_length_exceeded"
    assert server.ask("Hi", modalities=[1] * 10**6).status_code == 413


def test_an_answer_that_outlasts_the_shutdown_gets_a_clear_error(serve):
    server = serve(shutdown_seconds=0.1)
    server.engine.script = lambda call: ["Half", threading.Event()]
    with server.stream("Hi") as reply:
        server._server.should_exit = True
        assert "cut short" in reply.read().decode()
