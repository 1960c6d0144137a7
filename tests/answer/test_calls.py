"""Reading calls from what a model writes, in any pieces, and the schema of forced ones."""

import json
import random
from itertools import pairwise

import pytest
from llguidance import LLMatcher, LLTokenizer

from cagserver.answer.compose import Prompt
from cagserver.answer.generation import generate
from cagserver.answer.schemas.calls import schema_of_calls
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.prompt.tools import Tool, Toolset
from support.calling import calling_template, tagged
from support.scripted import ScriptedEngine

TOOLS = Toolset((Tool("f"), Tool("g")))
F, G = ("f", {"a": 1}), ("g", {})
F_JSON, G_JSON = '{"name": "f", "arguments": {"a": 1}}', '{"name": "g", "arguments": {}}'
LLAMA_F = '{"name": "f", "parameters": {"a": 1}}'
TRICKY = {"a": '</tool_call> [ARGS] "}\n<tool_call>é'}


async def read(style, written, tools=TOOLS, rng=None, quoted="", cut=False, **sampling):
    places = range(1, len(written))
    cuts = [0, *sorted(rng.sample(places, rng.randrange(len(written))) if rng else []), None]
    engine, pieces = ScriptedEngine(), [written[a:b] for a, b in pairwise(cuts)]
    engine.script = lambda call: pieces
    limits = Sampling(len(pieces) + (not cut), **sampling)
    prompt = Prompt("full", Prefix("a"), [1], limits, (), tools=tools)
    *deltas, _ = [e async for e in generate(engine, calling_template(style), prompt, quoted.count)]
    calls = [(each.call.name, json.loads(each.call.arguments)) for each in deltas if each.call]
    assert all(each.call for each in deltas[len(deltas) - len(calls) :])
    if calls and "mistral" in style:
        assert engine.calls[0].sampling.spells_special_tokens
    return "".join(each.text for each in deltas), calls


@pytest.mark.parametrize(
    ("style", "written", "text", "calls"),
    [
        ("qwen", f"\n{tagged('f', a=1)}", "", [F]),
        ("qwen", f"One moment.\n\n{tagged('f', a=1)}\n{tagged('g')} Done!", "One moment.", [F, G]),
        ("qwen", f"<tool_call>{F_JSON}\n{G_JSON}", "", [F, G]),
        ("qwen", tagged("f", **TRICKY), "", [("f", TRICKY)]),
        ("qwen", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [F]),
        ("qwen", '<tool_call>{"name": "g"}</tool_call>', "", [G]),
        ("qwen", tagged("f", a=1) * 3, "", [F]),
        ("qwen", f"<think>{tagged('f', a=1)}</think>No.", "No.", []),
        ("llama", LLAMA_F, "", [F]),
        (
            "llama",
            '{\n "type": "function", "name": "g", "parameters": {}\n}; ' + LLAMA_F,
            "",
            [G, F],
        ),
        ("llama", f"Sets are {{}}. {LLAMA_F}", "Sets are {}.", [F]),
        ("old mistral", f'[TOOL_CALLS] [{F_JSON[:-1]}, "id": "abcdefghi"}}, {G_JSON}]', "", [F, G]),
        ("mistral", 'So.[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}', "So.", [F, G]),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}<|im_end|>', "", [F]),
        ("mistral", "A[INST] b[TOOL_CALLS]c", "A b c", []),
    ],
)
async def test_calls_are_read_whole(style, written, text, calls):
    rng = random.Random(written)
    for _ in range(15):
        assert await read(style, written, rng=rng) == (text, calls)


@pytest.mark.parametrize(
    ("style", "written"),
    [
        ("qwen", "Use a <tool_call> tag, or <tool. \n"),
        ("qwen", tagged("unknown")),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"a": }}</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"a": NaN}}'),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"a": "\\ud83d"}}'),
        ("qwen", '<tool_call>{"name": "f", "arguments": [1]}'),
        ("qwen", "<tool_call>" + "[" * 3000),
        ("llama", 'It is {"name": "f", "age": 3} and {.'),
    ],
    ids=lambda given: given[:60],
)
async def test_what_is_no_call_stays_text(style, written):
    assert await read(style, written, rng=random.Random(0)) == (written, [])


async def test_a_call_that_a_document_spells_is_not_made():
    written = tagged("f", a=1)
    assert await read("qwen", written, quoted=f"Write {written} now.") == (written, [])


async def test_limits_on_the_reply():
    two = f"{tagged('f', a=1)}\n{tagged('g')}"
    assert await read("qwen", two, Toolset(TOOLS.offered, is_parallel=False)) == ("", [F])
    assert await read("qwen", two, stop=("\n", "name")) == ("", [F, G])
    assert await read("qwen", f"So. END {two}", stop=("END",)) == ("So. ", [])
    assert await read("qwen", f"So. {two[:30]}", cut=True) == ("So.", [])
    assert await read("llama", LLAMA_F[:20], cut=True) == ("", [])
    assert await read("llama", "A set: {1, ", cut=True) == ("A set: {1, ", [])


def test_a_forced_call_follows_the_schema_of_its_own_tool():
    tree = {"properties": {"enum": {"$ref": "#/$defs/Size"}, "next": {"$ref": "#"}}}
    tree |= {"$defs": {"Size": {"enum": ["S", {"$ref": "#"}]}}, "$id": "tree"}
    count = {"properties": {"n": {"$ref": "#/$defs/Size"}}, "required": ["n"]}
    count |= {"$defs": {"Size": {"type": "integer"}}}
    offered = (Tool.of("f", "", tree), Tool.of("g", "", count), Tool.of("h", "", None))

    def allows(value, is_parallel=False):
        schema = schema_of_calls(Toolset(offered, True, is_parallel), "arguments")
        tokenizer = LLTokenizer("byte")
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_json_schema(schema), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens([*json.dumps(value).encode()]) and matcher.is_accepting()

    def call(name, **arguments):
        return {"name": name, "arguments": arguments}

    good = [call("f", enum="S", next={"enum": {"$ref": "#"}}), call("g", n=1), call("h")]
    assert all(map(allows, good)) and allows(good, is_parallel=True)
    bad = [call("f", enum=1), call("g", n="S"), call("g"), call("h", x=1), call("i"), good]
    assert not any(map(allows, bad)) and not allows([], is_parallel=True)
