"""Logits to tokens.

A sample is the largest logit after adding Gumbel noise, and the noise depends only on the seed and
the place in the answer. So neither batch-mates nor drafts change it: a draft is accepted exactly
when it is the token that would have been sampled anyway.
"""

import hashlib
import secrets

import torch
from torch import Tensor

from cagserver.engines.embedded.grammar import Grammar
from cagserver.engines.protocol import Sampling

_COLDEST = 1e-5
_LIKELY_NUCLEUS = 512


class Sampler:
    def __init__(self, sampling: Sampling, grammar: Grammar | None = None) -> None:
        self.grammar = grammar
        self._sampling = sampling
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._penalises = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._random = sampling.temperature >= _COLDEST
        self.plain = not (self._random or self._penalises or sampling.logit_bias or grammar)
        """Whether the largest logit is the choice, as it is."""

    def adjust(self, logits: Tensor, answer: list[int]) -> None:
        """Change float32 `logits` so that the largest is the token to follow `answer`."""
        sampling = self._sampling
        if sampling.logit_bias:
            tokens, biases = zip(*sampling.logit_bias, strict=True)
            logits[list(tokens)] += logits.new_tensor(biases)
        if self._penalises and answer:
            seen, counts = torch.tensor(answer).unique(return_counts=True)
            penalties = counts.float() * sampling.frequency_penalty + sampling.presence_penalty
            logits[seen.to(logits.device)] -= penalties.to(logits.device)
        if self.grammar:
            self.grammar.restrict(logits)
        if self._random:
            logits /= sampling.temperature
            if sampling.top_p < 1:
                _keep_nucleus(logits, sampling.top_p)
            logits += self._noise(logits, len(answer))

    def _noise(self, like: Tensor, place: int) -> Tensor:
        digest = hashlib.blake2b(f"{self._seed} {place}".encode(), digest_size=7).digest()
        generator = torch.Generator(like.device).manual_seed(int.from_bytes(digest))
        uniform = torch.empty_like(like).uniform_(generator=generator)
        return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()


def best_tokens(logits: Tensor) -> list[int]:
    """Each row's largest logit, or -1 for a row whose numbers broke down."""
    if logits.device.type == "cpu":
        # numpy's search is vectorised, and torch's is not. Both rank NaN above all numbers.
        tokens = torch.from_numpy(logits.numpy().argmax(-1))
        values = logits.gather(1, tokens[:, None])[:, 0]
    else:
        values, tokens = logits.max(-1)
    return tokens.where(values.isfinite(), -1).tolist()


def _keep_nucleus(logits: Tensor, top_p: float) -> None:
    probabilities = logits.softmax(-1)
    # Sorting the whole vocabulary is slow and seldom needed.
    top, tokens = probabilities.topk(min(_LIKELY_NUCLEUS, len(logits)))
    if top.sum() < top_p:
        top, tokens = probabilities.sort(descending=True)
    outside = top.cumsum(0) - top >= top_p
    outside[0] = False
    kept = logits[tokens].masked_fill_(outside, -torch.inf)
    logits.fill_(-torch.inf)[tokens] = kept
