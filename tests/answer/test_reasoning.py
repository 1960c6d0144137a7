import random
from itertools import pairwise

import pytest

from cagserver.answer.reasoning import ReasoningSplitter
from support.thinking import template_in_style

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"


def split(style, output, rng, prompt=""):
    cuts = [0, *sorted(rng.choices(range(len(output)), k=rng.randint(0, 30))), len(output)]
    splitter = ReasoningSplitter(template_in_style(style).output, prompt.__contains__)
    deltas = [d for a, b in pairwise(cuts) for d in splitter.feed(output[a:b])]
    deltas += splitter.flush()
    return "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)


@pytest.mark.parametrize(
    ("style", "output", "reasoning", "text"),
    [
        ("plain", "<think>a < b</think>\n\nSo a.", "a < b", "So a."),
        ("plain", " Use <think> tags.", "", " Use <think> tags."),
        ("plain", "[THINK] is Mistral's.", "", "[THINK] is Mistral's."),
        ("plain", "<thi", "", "<thi"),
        ("plain", "\n<think>cut short </", "cut short </", ""),
        ("opened", "hm </thin</think> Yes </think>", "hm </thin", "Yes </think>"),
        ("opened", "<think>hm</think>Yes", "hm", "Yes"),
        ("seed", "<seed:think>hm</seed:think>25 <seed:think>", "hm", "25 <seed:think>"),
        ("mistral", "[THINK]see [1][/THINK]25[TOOL_CALLS] days [T", "see [1]", "25 days [T"),
        ("mistral", "25[THINK]late[/THINK] days", "", "25 days"),
        ("gemma", "<|channel>thought\nhm<channel|>25", "hm", "25"),
        ("gemma", "<|channel>thought\n<channel|>25", "", "25"),
        ("gemma", "thought\n25<channel|>", "", "thought\n25"),
        ("cohere", "hm<|END_THINKING|><|START_RESPONSE|>25<|END_RESPONSE|>", "hm", "25"),
        ("channels", f"{ANALYSIS}final?{NEXT}{FINAL}25 <|im_start|>days", "final?", "25 days"),
        ("channels", "<|channel|>final <|constrain|>json<|message|>{}<|end|>", "", "{}"),
        ("channels", f" to=f<|channel|>commentary<|message|>{{}}{NEXT}{FINAL}25", "{}", "25"),
        ("channels", f"{ANALYSIS}hm{NEXT}<|channel|>fin", "hm", ""),
        ("channels", "to be sure, 25", "", "to be sure, 25"),
    ],
)
def test_any_way_of_cutting_the_stream_gives_the_same_parts(style, output, reasoning, text):
    rng = random.Random(0)
    for _ in range(100):
        assert split(style, output, rng) == (reasoning, text)


@pytest.mark.parametrize(
    ("style", "before", "text"),
    [
        ("instruct", "", "<think> and </think> enclose it."),
        ("instruct", "<think>\nhm</think>", "<think> opens it."),
        ("mistral", "[THINK]hm[/THINK]", "Write [THINK], then [/THINK]."),
        ("gemma", "", "<|im_start|> and <|channel> are tokens."),
        ("channels", f"{ANALYSIS}hm{NEXT}{FINAL}", "Turns close with <|end|>, always."),
    ],
)
def test_an_answer_may_quote_a_marker(style, before, text):
    rng = random.Random(0)
    for _ in range(100):
        assert split(style, before + text, rng, prompt=text)[1] == text


@pytest.mark.parametrize("style", ["plain", "opened", "mistral", "gemma", "cohere", "channels"])
def test_any_output_reads_the_same_however_it_is_cut_and_leaks_no_special_token(style):
    form, rng = template_in_style(style).output, random.Random(1)
    words = ["a", " ", "\n", "<", "<|", "[", "thought\n", "final", "analysis", "to="]
    markers = sorted(form.markers - template_in_style("plain").output.markers)
    markers = [m for m in markers if m not in form.special_tokens or rng.random() < 0.2]
    markers += [*form.reasoning_tags[:2], *([ANALYSIS, FINAL, NEXT] if form.channels else [])]
    for _ in range(500):
        output = "".join(rng.choice(rng.choice([words, markers])) for _ in range(12))
        prompt = rng.choice(["", output])
        first, second = (split(style, output, rng, prompt) for _ in range(2))
        assert first == second, output
        assert prompt or not any(token in "|".join(first) for token in form.special_tokens), output
