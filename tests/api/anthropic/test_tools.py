import json

import pytest
from anthropic import beta_tool

from support.calling import ORDER, calling_server, tagged
from support.messages import plain, request, streamed, text_of
from support.scripted import pieces
from support.servers import user, write_files

both_ways = pytest.mark.parametrize("ask", [plain, streamed])
ASKED = user("Where is order 17?")
TOOLS = [
    {"name": name, "input_schema": ORDER["parameters"], "cache_control": {"type": "ephemeral"}}
    for name in ("get_order", "refund")
]
TWO_CALLS = f"One moment.\n{tagged(id=17)}\n{tagged('refund', id=18)}"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    write_files(folder / "kb", {"returns.md": "An order can be returned within 30 days."})
    server = calling_server(folder)
    yield server
    server.stop()


def says(server, text):
    server.engine.script = lambda call: pieces(text)


def calls_of(message):
    return [(each.name, each.input) for each in message.content if each.type == "tool_use"]


@both_ways
def test_a_whole_loop_leaves_the_documents_cached(server, sdk, ask):
    says(server, TWO_CALLS)
    reply, (resident,) = ask(sdk, ASKED, tools=TOOLS), server.engine.resident.values()
    assert (reply.stop_reason, reply.content[0].text) == ("tool_use", "One moment.")
    assert calls_of(reply) == [("get_order", {"id": 17}), ("refund", {"id": 18})]
    assert (reply.usage.cache_read_input_tokens, reply.cag["ignored"]) == (
        len(resident.token_ids),
        [],
    )
    counted = sdk.messages.count_tokens(model="m", messages=ASKED, tools=TOOLS)
    assert counted.input_tokens == len(resident.token_ids) + reply.usage.input_tokens

    says(server, "It has arrived.")
    found, failed = ({"type": "tool_result", "tool_use_id": each.id} for each in reply.content[1:])
    found["content"] = [{"type": "text", "text": "Delivered."}]
    failed |= {"content": "Too late.", "is_error": True}
    final = ask(sdk, [*ASKED, reply.to_param(), *user([found, failed])], tools=TOOLS)
    assert (text_of(final), final.stop_reason) == ("It has arrived.", "end_turn")
    assert final.cag["cache"] == "bypass"
    own = server.engine.calls[-1].own_text
    assert all(part in own for part in ('{"id": 18}', "tool\nDelivered.", "tool\nError: Too late."))


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner(server, sdk, stream):
    @beta_tool
    def get_order(id: int) -> str:
        """Look up an order."""
        return f"Order {id} is in Oslo."

    server.engine.script = lambda call: pieces(
        "It is in Oslo." if "Order 17 is in Oslo." in call.own_text else tagged(id=17)
    )
    runner = sdk.beta.messages.tool_runner(**request(ASKED, tools=[get_order], stream=stream))
    assert text_of(runner.until_done()) == "It is in Oslo."
    assert "Look up an order." in server.engine.calls[0].own_text


@both_ways
@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "refund"}])
def test_a_forced_call_is_bound_to_its_schema(server, sdk, ask, choice):
    says(server, json.dumps({"name": "refund", "arguments": {"id": 18}}))
    reply = ask(sdk, ASKED, tools=TOOLS, tool_choice=choice)
    assert (len(reply.content), calls_of(reply)) == (1, [("refund", {"id": 18})])
    schema = server.engine.calls[0].sampling.json_schema
    assert ("refund" in schema, "get_order" in schema) == (True, choice["type"] == "any")


def test_a_free_call_is_not_held_to_its_schema_and_the_reply_says_so(server, sdk):
    says(server, tagged(id=17))
    assert plain(sdk, ASKED, tools=[TOOLS[0] | {"strict": True}]).cag["ignored"] == ["tools.strict"]


def test_calls_can_be_limited_to_one_or_none(server, sdk):
    says(server, TWO_CALLS)
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(calls_of(plain(sdk, ASKED, tools=TOOLS, tool_choice=one))) == 1
    assert not calls_of(plain(sdk, ASKED, tools=TOOLS, tool_choice={"type": "none"}))
    assert "get_order" not in server.engine.calls[-1].own_text


@both_ways
def test_a_call_that_is_cut_short_is_not_made(server, sdk, ask):
    says(server, tagged(id=17))
    reply = ask(sdk, ASKED, tools=TOOLS, max_tokens=3)
    assert (reply.content, reply.stop_reason) == ([], "max_tokens")
