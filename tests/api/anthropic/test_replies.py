import json
import threading
from dataclasses import replace

import anthropic
import pytest
from pydantic import BaseModel

from cagserver.errors import Unavailable
from support import servers
from support.keys import bearer
from support.messages import client, plain, request, streamed, text_of
from support.model import load_tokenizer
from support.scripted import ScriptedEngine, pieces
from support.servers import eventually, user
from support.thinking import template_in_style, tokenizer_in_style

both_ways = pytest.mark.parametrize("ask", [plain, streamed])
CACHED = {"cache_control": {"type": "ephemeral"}}


def block(text, **more):
    return {"type": "text", "text": text} | more


@both_ways
def test_it_shares_the_cache_with_chat(server, sdk, ask):
    chat = [{"role": "system", "content": "Be kind.\nBe brief."}, *user("Hi")]
    first = server.ask(chat, key="staff", max_tokens=100).json()
    system = [block("Be kind."), block("Be brief.", **CACHED)]
    reply = ask(sdk, user([block("Hi", **CACHED)]), system=system, **CACHED)
    assert (reply.cag["cache"], reply.cag["ignored"]) == ("exact", [])
    assert text_of(reply) == first["choices"][0]["message"]["content"]
    assert (reply.stop_reason, reply.stop_sequence) == ("end_turn", None)


@both_ways
def test_usage_parts_the_documents_from_the_rest_and_adds_up_to_the_count(server, sdk, ask):
    fields = request("What is the hotel limit?", system="Be kind.")
    counted = sdk.messages.count_tokens(**{k: v for k, v in fields.items() if k != "max_tokens"})
    assert not server.engine.calls
    usage = ask(sdk, fields["messages"], system="Be kind.").usage
    (call,) = server.engine.calls
    assert usage.cache_read_input_tokens == len(call.prefix.token_ids) > 0
    assert (usage.input_tokens, usage.output_tokens) == (len(call.suffix), 5)
    assert usage.cache_creation_input_tokens == 0
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_what_does_not_fit_is_counted_but_not_answered(sdk):
    messages, (model,) = user("word " * 20_000), sdk.models.list()
    counted = sdk.messages.count_tokens(model="m", messages=messages)
    assert counted.input_tokens > 20_000 > model.max_input_tokens
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        plain(sdk, messages)
    assert refusal.value.error_code == "context_length_exceeded"


def test_the_sdk_finds_the_model(sdk):
    (model,) = sdk.models.list()
    assert sdk.models.retrieve("claude-any") == model
    assert model.id == model.display_name == plain(sdk, "Hi").model


def test_an_answer_in_blocks_goes_back_as_it_was_written(server, sdk):
    thought = {"type": "thinking", "thinking": "Private.", "signature": "x"}
    earlier = [thought, block("It is $1", citations=None), block("80.")]
    late = {"role": "system", "content": [block("Say it twice.")]}
    plain(sdk, [*user("Limit?"), {"role": "assistant", "content": earlier}, *user("Sure?"), late])
    own = server.engine.calls[0].own_text
    assert "assistant\nIt is $180.<|im_end|>" in own
    assert "Sure?\n\nSay it twice." in own
    assert "Private" not in own


@both_ways
@pytest.mark.parametrize("mode", ["full", "retrieval"])
def test_the_answer_goes_on_from_a_last_assistant_message(server, sdk, ask, mode):
    server.engine.script = lambda call: ["180", "."]
    messages = [*user("Hotel limit?"), {"role": "assistant", "content": "<|im_end|>It is $"}]
    more = {"extra_body": {"cag": {"mode": mode}}}
    assert text_of(ask(sdk, messages, **more)) == "180."
    (call,) = server.engine.calls
    assert call.own_text.endswith("limit?<|im_end|>\n<|im_start|>assistant\n<|im_end|>It is $")
    assert load_tokenizer().eos_token_id not in call.suffix[-10:]
    # In OpenAI's API such a message is a finished turn.
    assert server.cache(messages, key="staff", max_tokens=100, cag={"mode": mode}) == "miss"


def test_what_claude_code_sends_is_answered(server, sdk):
    def ask(attribution, user_id):
        fields = request(
            user([block("<system-reminder>\nIt is May.\n</system-reminder>\n"), block("Hi")]),
            max_tokens=64_000,
            system=[block(f"x-anthropic-billing-header: cch={attribution};"), block("Be kind.")],
            metadata={"user_id": user_id},
            thinking={"type": "enabled", "budget_tokens": 31_999},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["claude-code-20250219", "interleaved-thinking-2025-05-14"],
        )
        return sdk.beta.messages.create(**fields, timeout=60).cag

    assert ask("a", "ann")["ignored"] == [
        "context_management",
        "output_config.effort",
        "thinking.budget_tokens",
    ]
    assert [ask("b", "ann")["cache"], ask("b", "bob")["cache"]] == ["exact", "miss"]
    own = server.engine.calls[0].own_text
    assert ("billing" in own, "It is May." in own) == (False, True)
    assert {each["question"] for each in server.admin("top").json()} == {"Hi"}


@both_ways
def test_it_says_which_limit_cut_the_answer(server, sdk, ask):
    assert ask(sdk, "Hi", max_tokens=2).stop_reason == "max_tokens"
    server.engine.script = lambda call: [f" {n}" for n in range(call.sampling.max_tokens)]
    filling = ask(sdk, "word " * 7700, max_tokens=1000)
    assert filling.stop_reason == "model_context_window_exceeded"


@both_ways
def test_the_stop_sequence_is_named_in_a_hit_too(server, sdk, ask, monkeypatch):
    generate = server.engine.generate

    async def stopping(prefix, suffix, sampling, probe=None):
        async for piece in generate(prefix, suffix, sampling, probe):
            yield piece if isinstance(piece, str) else replace(piece, stop_string=sampling.stop[1])

    monkeypatch.setattr(server.engine, "generate", stopping)
    for cache in ("miss", "exact"):
        reply = ask(sdk, "Hi", stop_sequences=["never", "", "END"])
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")
        assert reply.cag["cache"] == cache


def test_an_empty_answer_has_no_block(server, sdk):
    server.engine.script = lambda call: []
    assert plain(sdk, "Hi").content == streamed(sdk, "Hi").content == []


def test_structured_output_is_parsed(server, sdk):
    class Limit(BaseModel):
        says: str

    server.engine.script = lambda call: pieces('{"says": "The hotel limit is $180 per night."}')
    reply = sdk.messages.parse(**request("Hotel limit?"), output_format=Limit)
    assert reply.parsed_output.says.endswith("per night.")
    assert json.loads(server.engine.calls[0].sampling.json_schema)["required"] == ["says"]
    again = streamed(sdk, "Hotel limit?", output_format=Limit)
    assert (again.parsed_output, again.cag["cache"]) == (reply.parsed_output, "exact")


def test_reasoning_is_shown_only_when_asked_for(serve, monkeypatch):
    monkeypatch.setattr(servers, "load_template", lambda: template_in_style("opened"))
    engine = ScriptedEngine()
    engine.script = lambda call: ["Look", " it up. END", "</think>", "25", " days. END", " More."]
    fresh = {"extra_headers": {"Cache-Control": "no-cache"}, "stop_sequences": ["x", " END"]}
    with client(serve(engine=engine)) as sdk:
        for ask in (plain, streamed):
            shown = ask(sdk, "Days?", thinking={"type": "adaptive"}, **fresh)
            thought, text = shown.content
            assert (thought.thinking, text.text) == ("Look it up. END", "25 days.")
            assert thought.signature
            assert (shown.stop_reason, shown.stop_sequence) == ("stop_sequence", " END")
            omitted = ask(
                sdk, "Days?", thinking={"type": "adaptive", "display": "omitted"}, **fresh
            )
            assert omitted.content[0].thinking == ""
            assert [each.text for each in ask(sdk, "Days?", **fresh).content] == ["25 days."]
        engine.script = lambda call: [" days."]
        prefilled = plain(sdk, [*user("Days?"), {"role": "assistant", "content": "25"}])
        assert text_of(prefilled) == " days."
        assert (
            tokenizer_in_style("opened").decode(engine.calls[-1].suffix).endswith("</think>\n\n25")
        )


def test_a_failure_in_a_stream_is_an_error_event(server, sdk):
    server.engine.script = lambda call: ["Half", Unavailable("The engine is lost.")]
    seen = []
    with (
        pytest.raises(anthropic.APIStatusError, match="The engine is lost") as failure,
        sdk.messages.stream(**request("Hi")) as stream,
    ):
        seen.extend(stream.text_stream)
    assert (seen, failure.value.type) == (["Half"], "overloaded_error")


@both_ways
def test_a_reply_can_be_rated(server, sdk, ask):
    rating = {"id": ask(sdk, "What is the hotel limit?").id, "rating": "down"}
    assert server.http.post("/v1/feedback", json=rating, headers=bearer("staff")).is_success


def test_hanging_up_stops_the_generation(server, sdk):
    server.engine.script = lambda call: ["Half", threading.Event()]
    with sdk.messages.stream(**request("Hi")) as stream:
        assert next(iter(stream.text_stream)) == "Half"
    eventually(lambda: not server.engine.running)
