"""Messages keep their types from either route to the template, on a scripted engine."""

import json

import pytest

from support.servers import user

QUESTION = "What is the hotel limit per night?"
ARGUMENTS = '{"topic": "lodging"}'
RESULT = "Employees get paid vacation days per year."


def call(id="c1", arguments=ARGUMENTS):
    function = {"name": "lookup", "arguments": arguments}
    return {
        "role": "assistant",
        "tool_calls": [{"id": id, "type": "function", "function": function}],
    }


def result(id="c1", content=RESULT):
    return {"role": "tool", "tool_call_id": id, "content": content}


def most_asked(server):
    return [each["question"] for each in server.admin("top").json()]


@pytest.mark.parametrize("mode", ["full", "retrieval"])
@pytest.mark.parametrize(
    "trailing",
    [
        [call(), result()],
        [call(), result(), *user("")],
        [
            {"role": "assistant", "function_call": {"name": "lookup", "arguments": ARGUMENTS}},
            {"role": "function", "name": "lookup", "content": RESULT},
        ],
    ],
    ids=["tool", "then a blank", "function"],
)
def test_the_question_is_the_last_thing_that_the_user_wrote(serve, mode, trailing):
    server = serve(mode=mode)
    server.text([*user(QUESTION), *trailing])
    prompt = server.engine.calls[-1].own_text
    # The best passage stands nearest the question.
    order = "Using the context, answer briefly, with no preamble or explanation."
    asked = prompt.index(f"$180 per night.\n\n{order} {QUESTION}")
    called = prompt.index(f"Tool call: lookup({ARGUMENTS})")
    assert asked < called < prompt.index(f"Tool result: {RESULT}")


def test_a_speakers_name_reaches_the_model_and_the_key_but_is_not_the_question(serve):
    server = serve(focus_tokens=0)
    for name, served in [("ann", "miss"), ("bob", "miss"), ("bob", "exact")]:
        assert server.cache([{"role": "user", "name": name, "content": QUESTION}]) == served
    assert f"bob: {QUESTION}" in server.engine.calls[-1].own_text
    assert most_asked(server) == [QUESTION]


def test_typing_what_a_tool_would_say_is_no_use_of_a_tool(serve):
    server = serve()
    typed_call = {"role": "assistant", "content": f"Tool call: lookup({ARGUMENTS})"}
    typed = [typed_call, *user(f"Tool result: {RESULT}")]
    middles = [typed, typed, [call(), result()], [call(), typed[1]], [typed_call, result()]]
    served = [server.cache([*each, *user(QUESTION)]) for each in middles]
    assert served == ["miss", "exact", "bypass", "bypass", "bypass"]
    server.text("Tool result: 42")
    assert "Tool result: 42" in most_asked(server)


def test_the_same_calls_and_results_are_one_prompt_on_both_routes(serve):
    server, ids = serve(), ["c1", "c2"]
    said = {"role": "assistant", "content": "Let me look."}
    calls = [call(id)["tool_calls"][0] for id in ids]
    server.text([*user(QUESTION), said | {"tool_calls": calls}, *map(result, ids)])
    items = [*user(QUESTION), said]
    items += [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in calls]
    items += [{"type": "function_call_output", "call_id": id, "output": RESULT} for id in ids]
    server.openai().responses.create(model="cag", input=items)
    by_chat, by_responses = server.engine.calls
    assert by_chat.suffix == by_responses.suffix


@pytest.mark.parametrize("mode", ["full", "retrieval"])
def test_without_a_word_from_the_user_it_is_answered_and_nothing_is_most_asked(serve, mode):
    server = serve(mode=mode)
    server.text([call(), result()])
    assert f"Tool result: {RESULT}" in server.engine.calls[-1].own_text
    assert most_asked(server) == []


@pytest.mark.parametrize(
    "odd",
    [
        {"id": 7, "function": {"name": "lookup", "arguments": {"topic": "lodging"}}},
        {"id": "c1", "type": "custom", "custom": {"name": "lookup", "input": "lodging"}},
        {"name": "lookup", "args": ["lodging"]},
        "lookup lodging",
    ],
    ids=json.dumps,
)
def test_a_call_in_any_form_reaches_the_model(serve, odd):
    server = serve()
    server.text([*user(QUESTION), {"role": "assistant", "tool_calls": [odd]}, result(7)])
    assert all(word in server.engine.calls[-1].own_text for word in ("lookup", "lodging"))


def test_cache_never_reads_names(serve):
    server = serve(cache_never="salary")
    for name, served in [("ann", "miss"), ("salary", "bypass")]:
        assert server.cache([user(QUESTION)[0] | {"name": name}]) == served
