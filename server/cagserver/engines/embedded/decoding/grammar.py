"""Output that follows a JSON Schema."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from tokenizers import Tokenizer
from torch import Tensor

from cagserver.errors import BadRequest, first_line

Mask = npt.NDArray[np.uint8]
"""A bit for each token."""

# Unbounded whitespace lets a weak model spend its whole answer on it.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance would work out fixed text to its end within one step, however long it is, and tokenize
# it with control tokens: a constant "<|im_end|>" would end the answer. `Grammar` does that instead.
_GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json '
_FEW_TOKENS = 64


class Grammar:
    """One answer's progress through its schema."""

    def __init__(self, matcher: Any, tokenizer: Any) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._check()

    def allowed_start(self, drafts: list[int]) -> list[int]:
        """As many as the schema allows, short of one that ends the answer."""
        going_on = list(takewhile(lambda token: token not in self._tokenizer.eos_tokens, drafts))
        return going_on[: self._matcher.validate_tokens(going_on)]

    def restrict(self, logits: Tensor, drafts: Sequence[int] = ()) -> None:
        """For the token that would follow these drafts."""
        for token in drafts:
            self.advance(token)
        bits = self._mask()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        short = self._needlessly_short(self._spellings(bits))
        self._roll_back(len(drafts))
        allowed[[token for token in short if token < len(logits)]] = 0
        logits.masked_fill_(
            torch.from_numpy(allowed == 0).to(logits.device, non_blocking=True), -torch.inf
        )

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _needlessly_short(self, choices: dict[int, bytes]) -> list[int]:
        """Where the schema fixes the text, a model would often spell it out in small pieces."""
        fixed = self._fixed_text(choices)
        longest = max((len(text) for text in choices.values() if fixed.startswith(text)), default=0)
        return [token for token, text in choices.items() if len(text) < longest]

    def _fixed_text(self, choices: dict[int, bytes]) -> bytes:
        """The bytes that must come next, as far as the longest of `choices` reaches."""
        fixed, reach = b"", max(map(len, choices.values()), default=0)
        while len(fixed) < reach and len({text[:1] for text in choices.values()}) == 1:
            byte = min(choices, key=lambda token: len(choices[token]))
            if len(choices[byte]) != 1:
                break
            fixed += choices[byte]
            self.advance(byte)
            choices = self._spellings(self._mask())
        self._roll_back(len(fixed))
        return fixed

    def _roll_back(self, tokens: int) -> None:
        if tokens:
            self._matcher.rollback(tokens)
            self._check()

    def _spellings(self, bits: Mask) -> dict[int, bytes]:
        """Those of the allowed tokens, or none if they are too many for the text to be fixed."""
        if np.count_nonzero(bits) > _FEW_TOKENS:
            return {}
        groups = np.flatnonzero(bits)
        rows, places = np.nonzero(np.unpackbits(bits[groups, None], axis=1, bitorder="little"))
        tokens = (8 * groups[rows] + places).tolist()
        return {token: self._tokenizer.decode_bytes([token]) for token in tokens}

    def _mask(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check()
        return bits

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
        return Grammar(LLMatcher(self._tokens, grammar, log_level=0), self._tokens)

    @cached_property
    def _tokens(self) -> Any:
        from llguidance import LLTokenizer

        described = self._tokenizer.to_str()
        return LLTokenizer(described, n_vocab=self._vocabulary, eos_token=self._end_tokens)


def _unusable(cause: str) -> BadRequest:
    line = re.sub(r"^at \d+\(\d+\): (failed to \w+ JSON schema: )?", "", first_line(cause))
    message = f"The JSON Schema cannot be followed: {line}. Correct or simplify it."
    return BadRequest(message, param="response_format")
