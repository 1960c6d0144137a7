import copy
import json
import random
import socket

import anthropic
import pytest
from anthropic.types import ErrorResponse

from cagserver.errors import Unavailable
from support.keys import bearer
from support.messages import client, plain, request, streamed
from support.servers import user

KEY = {"x-api-key": "staff"}
ROUTES = ("/v1/messages", "/v1/messages/count_tokens")
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "2"}]}
TOOL = {"name": "f", "input_schema": {"type": "object"}}
BEGUN = {"role": "assistant", "content": "Yes, it is"}
JSON = {"format": {"type": "json_schema", "schema": {}}}


def refusal(response):
    body = response.json()
    assert body["type"] == "error"
    assert response.headers["request-id"] == response.headers["x-request-id"]
    return response.status_code, body["error"]["type"], body["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEY, 200),
        (bearer("staff"), 200),
        (bearer("staff") | {"x-api-key": "sk-ant-for-another"}, 200),
        (KEY | {"Authorization": "Basic cHJveHk6MQ=="}, 200),
        (KEY | bearer("wrong"), 401),
        ({"x-api-key": "wrong"}, 401),
        ({"x-api-key": ""}, 401),
        ({}, 401),
    ],
)
def test_a_key_comes_in_either_header(server, headers, status):
    for route in ROUTES:
        response = server.http.post(route, json=request("Hi"), headers=headers)
        assert response.status_code == status
        assert status == 200 or refusal(response)[1] == "authentication_error"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": user([])}, "no text"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages.0.role"),
        ({"messages": user([{"type": "text"}])}, "messages.0.content.0.text: Field required"),
        ({"messages": user([IMAGE])}, "'image' is not supported"),
        ({"messages": user([RESULT | {"content": [IMAGE]}])}, "'image' is not supported"),
        ({"messages": user([{"type": "document", "source": {}}])}, "'document' is not supported"),
        ({"messages": user([USE])}, "role assistant"),
        ({"messages": [{"role": "assistant", "content": [RESULT]}]}, "role user"),
        ({"messages": [BEGUN]}, "no question"),
        ({"messages": [*user("Hi"), BEGUN | {"content": [USE]}]}, "tool_result"),
        ({"messages": [*user("Hi"), BEGUN], "output_config": JSON}, "last message"),
        ({"tools": [TOOL], "tool_choice": {"type": "any"}}, "cannot call tools"),
        ({"system": [IMAGE]}, "'image' is not supported"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_2025"),
        ({"tools": [{"name": "f", "parameters": {}}]}, "input_schema"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "'g'"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tool_choice": "auto"}, "tool_choice"),
        ({"mcp_servers": [{"type": "url", "name": "a"}]}, "mcp_servers"),
        ({"stop_sequences": ["a"] * 17}, "stop_sequences"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
    ],
)
def test_a_bad_request_is_refused_by_name(shared, fields, named):
    response = shared.http.post(ROUTES[0], json=request("Hi") | fields, headers=KEY)
    status, kind, message = refusal(response)
    assert (status, kind) == (400, "invalid_request_error")
    assert named in message
    ErrorResponse.model_validate(response.json())


def test_every_other_refusal_has_the_same_shape(server):
    post = server.http.post
    assert refusal(post(ROUTES[0], content=b"{", headers=KEY))[:2] == (400, "invalid_request_error")
    large = post(ROUTES[1], json=request("a" * 200_000), headers=KEY)
    assert refusal(large)[:2] == (413, "request_too_large")
    assert refusal(server.http.get(ROUTES[0], headers=KEY))[0] == 405
    assert refusal(post("/v1/messages/batches", headers=KEY))[:2] == (404, "not_found_error")
    assert "type" not in post("/v1/chat/completions").json()


def test_a_refusal_of_the_headers_has_it_too(server):
    head = b"POST /v1/messages HTTP/1.1\r\nanthropic-version: 2023-06-01\r\n" + b"a: b\r\n" * 300
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head + b"\r\n")
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 431")
    assert b'{"type":"error"' in reply


def test_the_sdk_raises_its_own_errors(server, sdk):
    with client(server, "wrong") as wrong, pytest.raises(anthropic.AuthenticationError) as unknown:
        wrong.models.list()
    assert unknown.value.body["type"] == "error"
    assert unknown.value.request_id

    with client(server, "slow") as slow, pytest.raises(anthropic.RateLimitError) as limited:
        server.cache("Hi", key="slow")
        plain(slow, "Hi")
    assert limited.value.type == "rate_limit_error"
    assert int(limited.value.response.headers["retry-after"]) > 0

    server.engine.script = lambda call: [Unavailable("The engine is down.")]
    with pytest.raises(anthropic.ServiceUnavailableError) as down:
        streamed(sdk, "Anyone there?")
    assert down.value.type == "overloaded_error"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"system": "Say yes."}, "Instructions"),
        ({"tools": [TOOL]}, "tools"),
        ({"max_tokens": 5000}, "max_tokens"),
        ({"temperature": 1}, "temperature"),
        ({"stop_sequences": ["not"]}, "stop_sequences"),
        ({"output_config": JSON}, "output_config.format"),
        ({"messages": [*user("Is it free?"), BEGUN]}, "ends with the user's"),
        ({"cag": {"mode": "retrieval"}}, "mode"),
    ],
)
def test_a_public_key_chooses_no_more_than_in_chat(shared, fields, named):
    response = shared.http.post(ROUTES[0], json=request("Hi") | fields, headers=bearer("site"))
    status, kind, message = refusal(response)
    assert (status, kind) == (403, "permission_error") and named in message


def test_a_public_key_is_refused_in_the_words_of_responses_too(shared):
    body = {"input": "Hi", "max_output_tokens": 5000}
    error = shared.http.post("/v1/responses", json=body, headers=bearer("site")).json()["error"]
    assert error["param"] == "max_output_tokens" and error["param"] in error["message"]


def test_a_mangled_request_is_never_the_servers_failure(server):
    history = [*user("Hi"), {"role": "assistant", "content": [USE]}, *user([RESULT])]
    whole = request(
        history,
        system=[{"type": "text", "text": "Be kind."}],
        tools=[TOOL],
        tool_choice={"type": "none", "name": "f"},
        thinking={"type": "enabled", "budget_tokens": 1024},
        metadata={"user_id": "ann"},
        stop_sequences=["END"],
    )
    odd = [
        None,
        "",
        " ",
        "\ud83d",
        -1,
        1e99,
        True,
        [],
        {},
        [[]],
        [None],
        {"type": []},
        [USE],
        "text",
    ]
    chance, statuses = random.Random(0), set()
    for _ in range(200):
        body = holder = copy.deepcopy(whole)
        while True:
            place = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[place], dict | list) or chance.random() < 0.2:
                break
            holder = holder[place]
        holder[place] = chance.choice(odd)
        response = server.http.post(chance.choice(ROUTES), content=json.dumps(body), headers=KEY)
        statuses.add(response.status_code if response.is_success else refusal(response)[0])
    assert statuses == {200, 400}
