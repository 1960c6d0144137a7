"""Logits to tokens.

A sample is the largest logit after adding Gumbel noise, and the noise depends only on the seed and
the place in the answer. So neither batch-mates nor drafts change it: a draft is accepted exactly
when it is the token that would have been sampled anyway.
"""

import hashlib
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cagserver.engines.embedded.decoding.grammar import Grammar
from cagserver.engines.protocol import Sampling

_COLDEST = 1e-5
_LIKELY_NUCLEUS = 512
_ROWS_AT_ONCE = 64


class Sampler:
    def __init__(self, sampling: Sampling, grammar: Grammar | None = None) -> None:
        self.grammar = grammar
        self.sampling = sampling
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._penalises = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self.random = sampling.temperature >= _COLDEST
        self.plain = not (self.random or self._penalises or sampling.logit_bias or grammar)
        """Whether the largest logit is the choice, as it is."""

    def offsets(self, answer: list[int]) -> dict[int, float]:
        """What bias and penalties add to the logits that follow `answer`."""
        sampling = self.sampling
        offsets = dict(sampling.logit_bias)
        if self._penalises:
            for token, count in Counter(answer).items():
                penalty = count * sampling.frequency_penalty + sampling.presence_penalty
                offsets[token] = offsets.get(token, 0.0) - penalty
        return offsets

    def seed_at(self, place: int) -> int:
        digest = hashlib.blake2b(f"{self._seed} {place}".encode(), digest_size=7).digest()
        return int.from_bytes(digest)


class SampledRow(NamedTuple):
    row: int
    sampler: Sampler
    answer: list[int]
    """What the chosen token will follow."""
    drafts: Sequence[int] = ()
    """Its last tokens, which are not accepted yet."""


def adjust(logits: Tensor, choices: list[SampledRow]) -> None:
    """Change float32 `logits` so that each row's largest is its token, with no wait for a GPU."""
    offsets = {
        row * logits.shape[1] + token: offset
        for row, sampler, answer, _ in choices
        for token, offset in sampler.offsets(answer).items()
    }
    if offsets:
        places, amounts = _sent([*offsets], logits), _sent([*offsets.values()], logits)
        logits.view(-1).index_add_(0, places, amounts.float())
    for row, sampler, _, drafts in choices:
        if sampler.grammar:
            sampler.grammar.restrict(logits[row], drafts)
    random = [choice for choice in choices if choice.sampler.random]
    for first in range(0, len(random), _ROWS_AT_ONCE):
        _randomise(logits, random[first : first + _ROWS_AT_ONCE])


def best_tokens(logits: Tensor) -> list[int]:
    """Each row's largest logit, or -1 for a row whose numbers broke down."""
    if logits.device.type == "cpu":
        # numpy's search is vectorised, and torch's is not. Both rank NaN above all numbers.
        tokens = torch.from_numpy(logits.numpy().argmax(-1))
        values = logits.gather(1, tokens[:, None])[:, 0]
    else:
        values, tokens = logits.max(-1)
    return tokens.where(values.isfinite(), -1).tolist()


def _randomise(logits: Tensor, choices: list[SampledRow]) -> None:
    rows = _sent([choice.row for choice in choices], logits)
    settings = [choice.sampler.sampling for choice in choices]
    temperatures = _sent([sampling.temperature for sampling in settings], logits)
    scaled = logits.index_select(0, rows).div_(temperatures[:, None])
    if narrowed := [at for at, sampling in enumerate(settings) if sampling.top_p < 1]:
        some = _sent(narrowed, logits)
        top_p = _sent([settings[at].top_p for at in narrowed], logits)
        scaled.index_copy_(0, some, _nucleus(scaled.index_select(0, some), top_p[:, None]))
    uniform, generator = torch.empty_like(scaled), torch.Generator(logits.device)
    for noise, (_, sampler, answer, _) in zip(uniform, choices, strict=True):
        noise.uniform_(generator=generator.manual_seed(sampler.seed_at(len(answer))))
    logits.index_copy_(0, rows, scaled.sub_(uniform.clamp_(min=1e-20).log_().neg_().log_()))


def _nucleus(logits: Tensor, top_p: Tensor) -> Tensor:
    probabilities = logits.softmax(-1)
    top, tokens = _likeliest(probabilities, top_p)
    outside = top.cumsum(-1) - top >= top_p
    outside[:, 0].fill_(False)
    kept = logits.gather(1, tokens).masked_fill_(outside, -torch.inf)
    return logits.fill_(-torch.inf).scatter_(1, tokens, kept)


def _likeliest(probabilities: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    # A CPU sorts the whole vocabulary slowly and seldom needs to. A GPU would have to be asked.
    if probabilities.device.type == "cpu":
        top, tokens = probabilities.topk(min(_LIKELY_NUCLEUS, probabilities.shape[1]))
        if (top.sum(-1, keepdim=True) >= top_p).all():
            return top, tokens
    return probabilities.sort(descending=True)


def _sent(numbers: Sequence[float], beside: Tensor) -> Tensor:
    return torch.tensor(numbers).to(beside.device, non_blocking=True)
