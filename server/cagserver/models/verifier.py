"""A natural language inference model, which reads two texts side by side."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cagserver.errors import Unavailable
from cagserver.models.embedding import LENGTH_STEP, Vectors, in_fastest_dtype, load_pretrained

DEFAULT_VERIFIER = "cross-encoder/nli-deberta-v3-xsmall"

# Vocabularies run from common to rare. Past this point they hold misspellings and foreign words.
_COMMON_TOKENS = 64_000

_LONGEST_PAIR = 512
_LABELS = ("entailment", "contradiction")


class Verifier:
    """Loaded on first use. Safe to call from any thread."""

    def __init__(self, name: str = DEFAULT_VERIFIER) -> None:
        self.name = name
        # A tokenizer keeps its truncation and padding as state.
        self._lock = threading.Lock()

    def knows(self, word: str) -> bool:
        """Whether the word is one token, and a common one."""
        return self._rank(word) < _COMMON_TOKENS

    def rarity(self, word: str) -> float:
        """From 0 for "the" to 1 for a word outside the vocabulary."""
        return min(math.log1p(self._rank(word.lower()) / 100) / 7, 1.0)

    def is_name(self, word: str) -> bool:
        """Whether the word is far more common with a capital, however it was typed here."""
        return 3 * self._rank(word.capitalize()) < self._rank(word.lower())

    def infer(self, pairs: Sequence[tuple[str, str]]) -> Vectors:
        """Log odds: a row for each premise and hypothesis, of entailment and contradiction.

        A hypothesis that is too long to be read to its end gets neither.
        """
        import torch

        with self._lock, torch.inference_mode():
            inputs = self._tokenizer(
                list(pairs),
                padding=True,
                pad_to_multiple_of=LENGTH_STEP,
                truncation=True,
                max_length=_LONGEST_PAIR,
                return_tensors="pt",
            )
            whole = self._tokenizer([second for _, second in pairs], add_special_tokens=False)
            is_cut = [
                inputs.sequence_ids(row).count(1) < len(ids)
                for row, ids in enumerate(whole["input_ids"])
            ]
            tokens = self._token_vectors(inputs.pop("input_ids")).to(self._model.dtype)
            chances = self._model(inputs_embeds=tokens, **inputs).logits.double().softmax(-1)
        columns = [self._columns[label] for label in _LABELS]
        odds: Vectors = chances[:, columns].logit().numpy().astype(np.float32)
        odds[is_cut] = -np.inf
        return odds

    def _rank(self, word: str) -> float:
        with self._lock:
            ids = self._tokenizer(f" {word}", add_special_tokens=False)["input_ids"]
        return float(ids[0]) if len(ids) == 1 else math.inf

    @cached_property
    def _columns(self) -> dict[str, int]:
        columns = {label.lower(): column for column, label in self._model.config.id2label.items()}
        if not columns.keys() >= set(_LABELS):
            raise Unavailable(
                f"The verifier {self.name} does not label entailment and contradiction. "
                f"Name a natural language inference model, such as {DEFAULT_VERIFIER}."
            )
        return columns

    @cached_property
    def _tokenizer(self) -> Any:
        """As its file has it. `AutoTokenizer` would build it again, in twice the time."""
        from transformers import PreTrainedTokenizerFast

        return load_pretrained(PreTrainedTokenizerFast.from_pretrained, self.name, "verifier")

    @cached_property
    def _token_vectors(self) -> Any:
        """Two thirds of the weights. Left uncast, only the rows in use are read from the file.

        They are loaded apart, or their mapping would keep the other weights in memory twice.
        """
        return self._load().get_input_embeddings()

    @cached_property
    def _model(self) -> Any:
        model = self._load()
        model.set_input_embeddings(None)
        return in_fastest_dtype(model)

    def _load(self) -> Any:
        from transformers import AutoModelForSequenceClassification as Classifier

        return load_pretrained(Classifier.from_pretrained, self.name, "verifier")
