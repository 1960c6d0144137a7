"""Tools on every real engine: the tiny model's weights, with a template that has tools."""

import json

import pytest

from cagserver.answer.compose import Prompt
from cagserver.answer.generation import generate
from cagserver.answer.schemas.calls import schema_of_calls
from cagserver.documents.corpus import Document
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.prompt import ChatTemplate, Message, system_text
from cagserver.prompt.tools import Tool, Toolset
from support.calling import ORDER, STYLES, tokenizer_with

pytestmark = pytest.mark.asyncio(loop_scope="session")

BLOCK = 128
"""vLLM reuses KV in whole blocks of up to this many tokens."""
SIZED = {
    "properties": {"size": {"$ref": "#/$defs/Size"}},
    "required": ["size"],
    "$defs": {"Size": {"enum": ["S", "M"]}},
}
OFFERED = (Tool.of(**ORDER), Tool.of("pick", "Pick a size.", SIZED))


@pytest.fixture(scope="module")
def template():
    return ChatTemplate(tokenizer_with(STYLES["qwen"][2]))


async def test_the_corpus_stays_warm_and_a_forced_call_is_valid(any_engine, template):
    rooms = " ".join(f"Room {number} has a table." for number in range(30))
    prefix = Prefix("tools", template.prefix(system_text("Be brief.", [Document("a.md", rooms)])))
    count = len(prefix.token_ids)
    least = count if any_engine.name == "embedded" else count // BLOCK * BLOCK

    async def calls(tools, max_tokens):
        suffix = template.suffix([Message("user", "Look up order 17.")], tools=tools)
        schema = schema_of_calls(tools, "arguments") if tools.is_forced else None
        sampling = Sampling(max_tokens, json_schema=schema)
        prompt = Prompt("full", prefix, suffix, sampling, (), tools=tools)
        *deltas, finish = [each async for each in generate(any_engine, template, prompt, bool)]
        assert finish.cached_tokens >= least > 0
        return [(each.call.name, json.loads(each.call.arguments)) for each in deltas if each.call]

    await any_engine.warm(prefix)
    try:
        assert await calls(Toolset(OFFERED), 1) == []
        [(name, arguments)] = await calls(Toolset.of(OFFERED, named="pick"), 60)
        assert name == "pick" and arguments in ({"size": "S"}, {"size": "M"})
        (name, arguments), *_ = await calls(Toolset(OFFERED, is_forced=True), 60)
        assert [*arguments] == {"get_order": ["id"], "pick": ["size"]}[name]
    finally:
        any_engine.release(prefix)


async def test_leaving_room_for_tools_costs_other_requests_no_prefill(embedded_engine, template):
    """The prefix ends before the system turn does, and the engine keeps the rest of that turn."""
    prefix = Prefix("seam", template.prefix(system_text("Be brief.", [])))
    await embedded_engine.warm(prefix)
    try:
        for question in ("Where is it?", "How long is it?"):
            suffix = template.suffix([Message("user", question)])
            *_, finish = [e async for e in embedded_engine.generate(prefix, suffix, Sampling(1))]
    finally:
        embedded_engine.release(prefix)
    prefilled = suffix[finish.cached_tokens - len(prefix.token_ids) :]
    assert template.decode(suffix).startswith(">user\nHow")
    assert template.decode(prefilled).startswith("user\nHow")
