"""Output that follows a JSON Schema."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from cagserver.errors import BadRequest, first_line

# Unbounded whitespace lets a weak model spend its whole answer on it.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Otherwise fixed text is worked out to its end within a step, however long, and then tokenized
# with its control tokens: a constant "<|im_end|>" would end the answer.
_GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json '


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
        self._threads: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "cag-grammar")
        )

    async def compile(self, owner: str, schema: str) -> Grammar:
        """A compilation cannot be stopped, so each owner's take turns on a thread of their own."""
        return await asyncio.wrap_future(self._threads[owner].submit(self._compile, schema))

    def _compile(self, schema: str) -> Grammar:
        from llguidance import LLMatcher

        try:
            styled = LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_STYLE)
        except ValueError as error:
            raise _unusable(str(error)) from error
        grammar = _GRAMMAR + json.dumps(json.loads(styled)["grammars"][0]["json_schema"])
        return Grammar(LLMatcher(self._tokens, grammar, log_level=0))

    @cached_property
    def _tokens(self) -> Any:
        from llguidance import LLTokenizer

        described = self._tokenizer.to_str()
        return LLTokenizer(described, n_vocab=self._vocabulary, eos_token=self._end_tokens)


def _unusable(cause: str) -> BadRequest:
    line = re.sub(r"^at \d+\(\d+\): (failed to \w+ JSON schema: )?", "", first_line(cause))
    message = f"The JSON Schema cannot be followed: {line}. Correct or simplify it."
    return BadRequest(message, param="response_format")
