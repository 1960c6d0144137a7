"""Models that think, through the server."""

import json
import random

import pytest

from support import servers
from support.scripted import ScriptedEngine
from support.thinking import template_in_style, tokenizer_in_style

QUESTION = "How many vacation days?"
OUTPUTS = {
    "opened": "Look.\nIt up.</think>\n\n{}",
    "seed": "<seed:think>Look.\nIt up.</seed:think>{}",
    "mistral": "[THINK]Look.\nIt up.[/THINK]{}",
    "gemma": "<|channel>thought\nLook.\nIt up.<channel|>{}",
    "channels": "<|channel|>analysis<|message|>Look.\nIt up.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>{}",
}


@pytest.fixture
def serve_style(serve, monkeypatch):
    def start(style, output, **settings):
        tokenizer = tokenizer_in_style(style)

        def script(call):
            skip = not call.sampling.spells_special_tokens
            return [
                tokenizer.decode([t], skip_special_tokens=skip) for t in tokenizer.encode(output)
            ]

        monkeypatch.setattr(servers, "load_template", lambda: template_in_style(style))
        engine = ScriptedEngine()
        engine.script = script
        return serve(engine=engine, **settings)

    return start


@pytest.mark.parametrize("style", OUTPUTS)
def test_reasoning_is_kept_apart_in_the_answer_and_in_the_cache(serve_style, style):
    server = serve_style(style, OUTPUTS[style].format("25 days."))
    for cache in ("miss", "exact"):
        reply = server.ask(QUESTION).json()
        message = reply["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Look.\nIt up.", "25 days.")
        assert reply["cag"]["cache"] == cache


def test_a_special_token_stays_only_where_the_documents_spell_it(serve_style, kb):
    (kb / "tokens.md").write_text("A call begins with [TOOL_CALLS].")
    server = serve_style("mistral", "Write [TOOL_CALLS]<|im_start|>.")
    assert server.text(QUESTION) == "Write [TOOL_CALLS]."


@pytest.mark.parametrize("style", ["opened", "channels"])
def test_stop_strings_act_on_the_answer_alone(serve_style, style):
    answer, rng = "25 days <a>.\nThat is final.", random.Random(0)
    server = serve_style(style, OUTPUTS[style].format(answer))
    cuts = [answer[at : at + rng.randint(1, 6)] for at in rng.choices(range(len(answer)), k=15)]
    for stop in ["\n", "<", "final", "Look", ". Never", *cuts]:
        choice = server.ask(QUESTION, stop=stop).json()["choices"][0]
        assert choice["message"]["content"] == answer.partition(stop)[0]
        assert choice["message"]["reasoning_content"] == "Look.\nIt up."
        assert choice["finish_reason"] == "stop"
        assert server.engine.calls[-1].sampling.stop == ()

    usage, call = server.ask(QUESTION, stop=" days").json()["usage"], server.engine.calls[-1]
    written = tokenizer_in_style(style).encode(OUTPUTS[style].format("25 days"))
    assert usage["completion_tokens"] == len(written)
    assert usage["prompt_tokens"] == len(call.prefix.token_ids) + len(call.suffix)
    assert server.engine.running == 0


@pytest.mark.parametrize("mode", ["full", "retrieval"])
@pytest.mark.parametrize(
    ("style", "ending"),
    [
        ("instruct", "assistant\n"),
        ("hybrid", "assistant\n<think>\n\n</think>\n\n"),
        ("opened", "assistant\n<think>\n\n</think>\n\n"),
        ("seed", "assistant\n<seed:think></seed:think>"),
        ("channels", "<|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_json_is_the_answer_and_follows_the_reasoning_in_the_prompt(
    serve_style, style, ending, mode
):
    server = serve_style(style, '{"tag": "</think>"}', mode=mode)
    text = server.text(QUESTION, response_format={"type": "json_object"})
    assert json.loads(text) == {"tag": "</think>"}
    call, ids = server.engine.calls[0], tokenizer_in_style(style).encode(ending)
    assert (call.suffix[-len(ids) :], call.sampling.temperature) == (ids, 0)


@pytest.mark.parametrize(
    ("styles", "default"),
    [
        (["opened", "seed", "mistral", "cohere", "channels"], True),
        (["plain", "instruct", "hybrid", "gemma"], False),
    ],
)
def test_which_models_count_as_thinking(styles, default):
    assert [style for style in styles if template_in_style(style).output.thinks != default] == []


def test_a_model_that_thinks_is_sampled_unless_the_client_says_otherwise(serve_style):
    server = serve_style("opened", "hm</think>25")
    asked = [{}, {"temperature": 0}, {"top_p": 1}, {"temperature": 0.2}]
    assert [server.cache(QUESTION, **fields) for fields in asked] == ["miss"] * 4
    used = [(call.sampling.temperature, call.sampling.top_p) for call in server.engine.calls]
    assert used == [(0.6, 0.95), (0, 1), (0.6, 1), (0.2, 1)]
    assert server.cache(QUESTION, temperature=0.6, top_p=0.95) == "exact"
    reply = server.openai().responses.create(model="m", input=QUESTION)
    assert (reply.temperature, reply.top_p, reply.cag["cache"]) == (0.6, 0.95, "exact")


def test_a_model_that_skips_thinking_stays_greedy(serve_style):
    server = serve_style("hybrid", "25")
    assert [server.cache(QUESTION), server.cache(QUESTION, temperature=0)] == ["miss", "exact"]
    assert server.engine.calls[0].sampling.temperature == 0
