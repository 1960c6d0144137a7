"""Output that follows a JSON Schema."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from cagserver.errors import BadRequest

# Unbounded whitespace lets a weak model spend its whole answer on it.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """One answer's progress through its schema."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._check()

    def restrict(self, logits: Tensor) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        logits.masked_fill_(
            torch.from_numpy(allowed == 0).to(logits.device, non_blocking=True), -torch.inf
        )

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = max(vocabulary, tokenizer.get_vocab_size())
        self._end_tokens = sorted(end_tokens)

    def compile(self, schema: str) -> Grammar:
        from llguidance import LLMatcher

        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_STYLE)
        except ValueError as error:
            raise _unusable(str(error)) from error
        return Grammar(LLMatcher(self._tokens, grammar, log_level=0))

    @cached_property
    def _tokens(self) -> Any:
        from llguidance import LLTokenizer

        described = self._tokenizer.to_str()
        return LLTokenizer(described, n_vocab=self._vocabulary, eos_token=self._end_tokens)


def _unusable(cause: str) -> BadRequest:
    line = cause.strip().partition("\n")[0][:200]
    message = f"The JSON Schema cannot be followed: {line}. Correct or simplify it."
    return BadRequest(message, param="response_format")
