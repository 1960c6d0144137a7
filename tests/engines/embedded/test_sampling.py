import asyncio
from collections import Counter

import pytest
import torch

from cagserver.engines.embedded.decoding.sampling import SampledRow, Sampler, adjust, best_tokens
from cagserver.engines.protocol import Prefix, Sampling
from engines.embedded.toy_models import Steps, ask, plain_logits, random_tokens

NONE = Prefix("a")


def draw(logits, answer=(), **options):
    logits = logits.clone()[None]
    adjust(logits, [SampledRow(0, Sampler(Sampling(1, **options)), list(answer))])
    return best_tokens(logits)[0]


def assert_distributed(counts, probabilities):
    total = sum(counts.values())
    assert set(counts) <= set(probabilities)
    for outcome, p in probabilities.items():
        assert abs(counts[outcome] - total * p) <= 4 * (total * p * (1 - p)) ** 0.5 + 1


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [5, 3, 1.5, 0.5]),
        ({"temperature": 0.5}, [25, 9, 2.25, 0.25]),
        ({"temperature": 1, "top_p": 0.7}, [5, 3]),
        ({"temperature": 1, "top_p": 0}, [1]),
    ],
)
def test_samples_follow_the_distribution(options, weights):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    counts = Counter(draw(logits, seed=seed, **options) for seed in range(2000))
    assert_distributed(counts, {n: weight / sum(weights) for n, weight in enumerate(weights)})


def test_a_wide_nucleus_is_not_cut_short():
    logits = -torch.arange(4000) / 1e6
    drawn = [draw(logits, seed=seed, temperature=1, top_p=0.5) for seed in range(100)]
    assert 1800 < max(drawn) <= 2000


def test_penalties_and_bias():
    logits = torch.tensor([3.0, 2.0, 0.5])
    assert draw(logits, [0, 0], presence_penalty=0.9) == 0
    assert draw(logits, [0, 0], frequency_penalty=0.9) == 1
    assert draw(logits, [0, 1], presence_penalty=2, frequency_penalty=1) == 2
    assert draw(logits, logit_bias=((2, 3.0),)) == 2


async def test_a_seed_gives_one_answer_whatever_the_batch_mates(start):
    engine = start()
    options = {"max_tokens": 30, "temperature": 1.5, "top_p": 0.9}
    alone = await ask(engine, NONE, [1, 2], seed=7, **options)
    together = await asyncio.gather(
        *(ask(engine, NONE, [1, 2], seed=seed, **options) for seed in (None, -7, 7, 1 << 70, None))
    )
    assert [answer.tokens == alone.tokens for answer in together] == [0, 0, 1, 0, 0]
    assert together[0].tokens != together[4].tokens


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.5, "seed": 1}, {"frequency_penalty": 0.05}]
)
async def test_drafts_save_steps_and_change_nothing(start, options):
    bias = tuple((token, 20.0) for token in range(3))
    prefix = Prefix("a", tuple(token % 3 for token in random_tokens(200, 0)))
    answers, counts = [], []
    for drafts in (False, True):
        engine = start(drafts=drafts)
        await engine.warm(prefix)
        steps = Steps(engine)
        answers.append(await ask(engine, prefix, [1], 120, logit_bias=bias, **options))
        counts.append(len(steps.spans))
    assert answers[0] == answers[1]
    assert counts[1] < 0.85 * counts[0]


async def test_sampling_with_drafts_keeps_the_models_distribution(start, model):
    engine = start()
    steps = Steps(engine)
    prompt, bias = [0, 1, 1, 0, 0, 1, 0, 1, 1, 1, 0, 0, 0, 1], ((0, 200.0), (1, 200.0))
    expected = {(): 1.0}
    for _ in range(3):
        expected = {
            (*path, token): p * float(q)
            for path, p in expected.items()
            for token, q in enumerate(
                (plain_logits(model, [*prompt, *path])[-1, :2] / 3).softmax(0)
            )
        }
    counts = Counter()
    for seed in range(0, 600, 2):
        pair = (
            ask(engine, NONE, prompt, 3, temperature=3, seed=seed + n, logit_bias=bias)
            for n in range(2)
        )
        counts.update(tuple(answer.tokens) for answer in await asyncio.gather(*pair))
    assert sum(span.wanted > 1 for spans in steps.spans for span in spans) > 300
    assert_distributed(counts, expected)
