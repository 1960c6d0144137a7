"""Tool calls on both of OpenAI's routes, through its SDK, on a scripted engine."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from support.calling import ORDER, REFUND, TOOLS, calling_server, lookup, tagged
from support.scripted import pieces
from support.servers import eventually, user, write_files

FLAT_TOOLS = [{"type": "function", "strict": False, **each} for each in (ORDER, REFUND)]
TWO_CALLS = f"One moment.\n{tagged(id=17)}\n{tagged('refund', id=18)}"
CALLED = [("get_order", '{"id": 17}'), ("refund", '{"id": 18}')]
FORCED = json.dumps({"name": "refund", "arguments": {"id": 18}})
ASKED = user("Where is order 17?")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    write_files(folder / "kb", {"returns.md": "An order can be returned within 30 days."})
    server = calling_server(folder)
    yield server
    server.stop()


@pytest.fixture
def server(shared):
    shared.admin("purge", {})
    shared.engine.calls.clear()
    return shared


def says(server, text):
    server.engine.script = lambda call: pieces(text)


def calls_of(message):
    return [(each.function.name, each.function.arguments) for each in message.tool_calls]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_whole_loop_in_chat(server, streamed):
    chat = server.openai().chat.completions

    def ask(messages):
        if not streamed:
            reply = chat.create(model="m", messages=messages, tools=TOOLS)
            return ChatCompletion.model_validate(reply.to_dict())
        usage = {"include_usage": True}
        with chat.stream(model="m", messages=messages, tools=TOOLS, stream_options=usage) as stream:
            return stream.get_final_completion()

    says(server, TWO_CALLS)
    reply = ask(ASKED)
    message, (resident,) = reply.choices[0].message, server.engine.resident.values()
    assert (reply.choices[0].finish_reason, message.content) == ("tool_calls", "One moment.")
    assert calls_of(message) == CALLED and len({each.id for each in message.tool_calls}) == 2
    assert reply.usage.prompt_tokens_details.cached_tokens == len(resident.token_ids)

    says(server, "It has arrived.")
    results = [
        {"role": "tool", "tool_call_id": each.id, "content": f"Done: {each.function.name}"}
        for each in message.tool_calls
    ]
    (choice,) = ask([*ASKED, message.to_dict(), *results]).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "It has arrived.")
    prompt = server.engine.calls[-1].own_text
    assert "tool\nDone: refund" in prompt and "within 30 days" in prompt


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("preamble", ["", "One moment."])
def test_a_whole_loop_in_responses(server, streamed, preamble):
    responses = server.openai().responses

    def ask(items):
        if not streamed:
            reply = responses.create(model="m", input=items, tools=FLAT_TOOLS)
            return Response.model_validate(reply.to_dict())
        with responses.stream(model="m", input=items, tools=FLAT_TOOLS) as stream:
            events, final = list(stream), stream.get_final_response()
        done = [each for each in events if each.type == "response.output_item.done"]
        assert [(e.output_index, e.item.id) for e in done] == [
            (number, item.id) for number, item in enumerate(final.output)
        ]
        sent = [e.snapshot for e in events if e.type == "response.function_call_arguments.delta"]
        assert sent == [each.arguments for each in final.output if each.type == "function_call"]
        return final

    says(server, TWO_CALLS.replace("One moment.", preamble))
    reply = ask(ASKED)
    calls = reply.output[bool(preamble) :]
    assert (reply.status, reply.output_text) == ("completed", preamble)
    assert [(each.name, each.arguments) for each in calls] == CALLED
    assert [each.name for each in reply.tools] == ["get_order", "refund"]

    says(server, "It has arrived.")
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "R"} for c in calls]
    assert ask([*ASKED, *reply.output, *results]).output_text == "It has arrived."
    assert server.engine.calls[-1].own_text.count("tool\nR") == 2


def only(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}


@pytest.mark.parametrize(
    ("fields", "written", "names"),
    [
        ({"tool_choice": "required"}, f"[{FORCED}]", ["get_order", "refund"]),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            FORCED,
            ["get_order", "refund"],
        ),
        ({"tool_choice": {"type": "function", "function": {"name": "refund"}}}, FORCED, ["refund"]),
        ({"tool_choice": {"type": "function", "name": "refund"}, "stop": "id"}, FORCED, ["refund"]),
        ({"tool_choice": only("required")}, f"[{FORCED}]", ["refund"]),
    ],
)
def test_a_forced_call_is_held_to_the_schema(server, fields, written, names):
    says(server, written)
    chat = server.openai().chat.completions
    (choice,) = chat.create(model="m", messages=ASKED, tools=TOOLS, **fields).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert calls_of(choice.message) == CALLED[1:]
    sampling = server.engine.calls[-1].sampling
    schema = json.loads(sampling.json_schema)
    assert ("items" in schema, sampling.stop) == (written[0] == "[", ())
    choices = schema.get("items", schema)["anyOf"]
    assert [each["properties"]["name"]["const"] for each in choices] == names


def test_a_forced_call_that_breaks_off_is_not_passed_on(server):
    says(server, f"[{FORCED}]"[:-5])
    reply = server.ask(ASKED, tools=TOOLS, tool_choice="required")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools")
    (choice,) = server.ask(ASKED, tools=TOOLS, tool_choice="required", max_tokens=2).json()[
        "choices"
    ]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("length", "")


def test_tools_that_may_not_be_called_are_not_shown(server):
    says(server, tagged(id=17))
    for choice in ("none", only("auto")):
        assert server.text(ASKED, tools=TOOLS, tool_choice=choice) == tagged(id=17)
        assert "get_order" not in server.engine.calls[-1].own_text


def test_a_reply_in_json_may_still_call_first(server):
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    for free, reason, content in [
        (tagged(id=17), "tool_calls", None),
        ("Well, it is here.", "stop", '{"a": 1}'),
    ]:
        server.engine.script = lambda c, free=free: ['{"a": 1}' if c.sampling.json_schema else free]
        (choice,) = server.ask(ASKED, **fields).json()["choices"]
        assert (choice["finish_reason"], choice["message"]["content"]) == (reason, content)


def test_the_older_form_gets_its_own_reply(server):
    says(server, TWO_CALLS)
    chat, request = server.openai().chat.completions, {"model": "m", "messages": ASKED}
    (choice,) = chat.create(**request, functions=[ORDER, REFUND]).choices
    assert (choice.finish_reason, choice.message.function_call.name) == (
        "function_call",
        "get_order",
    )
    says(server, FORCED)
    chunks = chat.create(
        **request, functions=[REFUND], function_call={"name": "refund"}, stream=True
    )
    sent = [each.choices[0].delta.function_call for each in chunks]
    assert [(each.name, each.arguments) for each in sent if each] == CALLED[1:]


def test_what_is_not_acted_on_is_named(server):
    says(server, "Hello.")
    tools = [{"type": "web_search"}, FLAT_TOOLS[0] | {"strict": True}]
    reply = server.openai().responses.create(model="m", input="Hi", tools=tools)
    assert reply.cag["ignored"] == ["tools.web_search", "tools.strict"]
    assert server.ask("Hi", tools=TOOLS).json()["cag"]["ignored"] == []


def function(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f"} | fields}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": "f"}, "tools"),
        ({"tools": [7]}, "tools.0"),
        ({"tools": [{"type": "function"}]}, "cannot name a tool"),
        (function(name="a\nb"), "cannot name a tool"),
        (function(parameters="{}"), "tools.0.function.parameters"),
        (function(parameters={"type": "array"}), '"type": "object"'),
        (function(description="word " * 20_000), "messages and tools take"),
        ({"tools": [*TOOLS, {"name": "refund"}]}, "Two tools are named 'refund'"),
        ({"tools": [{"name": f"f{n}"} for n in range(513)]}, "at most 512"),
        ({"tool_choice": "required"}, "no function"),
        ({"tools": TOOLS, "tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "g"}}, "not among"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "web_search"),
        (
            function(parameters={"properties": {"a": {"enum": [*range(10_001)]}}})
            | {"tool_choice": "required"},
            "tools",
        ),
    ],
    ids=lambda given: str(given)[:60],
)
def test_malformed_tools_are_refused_by_name(server, fields, named):
    for route, asked in [("chat/completions", {"messages": ASKED}), ("responses", {"input": "a"})]:
        reply = server.http.post(f"/v1/{route}", json=asked | fields)
        assert reply.status_code == 400 and named in reply.json()["error"]["message"], reply.text
    assert not server.engine.calls


def test_a_model_without_a_known_format_is_named_when_it_must_call(serve):
    with pytest.raises(openai.BadRequestError, match="SmolLM2-135M-Instruct cannot call tools"):
        serve().openai().responses.create(
            model="m", input="Hi", tools=FLAT_TOOLS, tool_choice="required"
        )


def test_calls_and_answers_from_results_are_kept_nowhere(server):
    says(server, tagged(id=17, note="Zanzibar"))
    assert [server.cache("Zanzibar?", tools=TOOLS) for _ in range(2)] == ["miss"] * 2
    says(server, "It went to Zanzibar.")
    used = [*ASKED, *lookup("Zanzibar")]
    for messages in (used, [*used, {"role": "assistant", "content": "Gone."}, *user("Where to?")]):
        for fields in ({}, {"tools": TOOLS}):
            assert [server.cache(messages, **fields) for _ in range(2)] == ["bypass"] * 2

    says(server, "Within 30 days.")
    served = [server.cache("Returns?", tools=tools) for tools in (TOOLS, TOOLS, TOOLS[:1])]
    assert served == ["miss", "exact", "miss"]
    server.run(server.service.running().questions.recorder.flush())
    assert server.admin("top").json() == []
    stored = b"".join(server.stored().values())
    assert b"Within 30 days." in stored and b"Zanzibar" not in stored


def test_identical_requests_in_flight_each_get_their_own_call(server):
    go = threading.Event()
    server.engine.script = lambda call: [go, tagged(id=call.number)]
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(server.ask, ASKED, tools=TOOLS) for _ in range(2)]
        try:
            eventually(lambda: server.engine.running == 2)
        finally:
            go.set()
    calls = [each.result().json()["choices"][0]["message"]["tool_calls"][0] for each in replies]
    assert {each["function"]["arguments"] for each in calls} == {'{"id": 1}', '{"id": 2}'}
