import asyncio
import json
import threading

import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer

from cagserver.engines.embedded.decoding.grammar import GrammarCompiler
from engines.conversations import until
from support.model import tiny_folder

END = 2


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(tiny_folder() / "tokenizer.json"))


@pytest.fixture(scope="module")
def write(tokenizer):
    """The tokens of a model that chooses at random."""
    compiler = GrammarCompiler(tokenizer, 0, [END])

    async def write(schema, seed=0, most=100):
        grammar, tokens = await compiler.compile("a", json.dumps(schema)), []
        generator = torch.Generator().manual_seed(seed)
        while len(tokens) < most:
            logits = torch.rand(tokenizer.get_vocab_size(), generator=generator)
            grammar.restrict(logits)
            if (token := int(logits.argmax())) == END:
                break
            grammar.advance(token)
            tokens.append(token)
        return tokens

    return write


async def test_fixed_text_takes_no_more_tokens_than_the_tokenizer_gives_it(write, tokenizer):
    value = {"shipping_address_line": "international waters", "country": "Österreich 日本"}
    text = json.dumps(value, ensure_ascii=False)
    for seed in range(5):
        tokens = await write({"const": value}, seed)
        assert tokenizer.decode(tokens) == text
        assert len(tokens) <= len(tokenizer.encode(text).ids)


@pytest.mark.parametrize("values", [["international", "interzq", "inter"], [1, 12, 123]], ids=str)
async def test_a_choice_within_a_token_stays_open(write, tokenizer, values):
    written = [await write({"enum": values}, seed) for seed in range(100)]
    assert {json.loads(tokenizer.decode(tokens)) for tokens in written} == set(values)


async def test_endless_fixed_text_is_worked_out_a_token_at_a_time(write, tokenizer):
    schema = {"type": "array", "items": {"pattern": "^a{1000000}$", "type": "string"}}
    tokens = await write(schema | {"minItems": 1_000_000}, most=10)
    assert tokenizer.decode(tokens).startswith('["aaaaaaaaaa')


@pytest.mark.parametrize("seed", range(5))
async def test_drafts_are_masked_as_if_accepted_and_leave_no_trace(write, tokenizer, seed):
    fields = {"name": {"type": "string", "maxLength": 30}, "kind": {"enum": ["internal", 12]}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    schema["additionalProperties"] = False
    tokens, compiler = await write(schema, seed), GrammarCompiler(tokenizer, 0, [END])
    ahead, plain = [await compiler.compile("a", json.dumps(schema)) for _ in range(2)]
    assert ahead.allowed_start([*tokens, END]) == ahead.allowed_start([*tokens, *tokens]) == tokens
    for count, token in enumerate([*tokens, END]):
        drafted, accepted = torch.zeros(2, tokenizer.get_vocab_size())
        ahead.restrict(drafted, tokens[:count])
        plain.restrict(accepted)
        assert drafted.equal(accepted)
        plain.advance(token)
    assert ahead.allowed_start(tokens) == tokens


async def test_each_owners_schemas_are_compiled_apart(tokenizer, monkeypatch):
    compiler, done, compiled = GrammarCompiler(tokenizer, 0, [END]), threading.Event(), []
    slow_schema, translate = '{"const": "slow"}', LLMatcher.grammar_from_json_schema

    def slowly(schema, **options):
        compiled.append(schema)
        if schema == slow_schema:
            done.wait()
        return translate(schema, **options)

    monkeypatch.setattr(LLMatcher, "grammar_from_json_schema", slowly)
    try:
        slow = [asyncio.create_task(compiler.compile("a", slow_schema)) for _ in range(64)]
        await until(lambda: compiled)
        await asyncio.wait_for(compiler.compile("b", "{}"), 20)
        for task in slow:
            task.cancel()
        await asyncio.gather(*slow, return_exceptions=True)
    finally:
        done.set()
    await compiler.compile("a", "{}")
    assert compiled.count(slow_schema) == 1
