"""A cross-encoder, which reads a question and a passage together to judge whether it answers."""

import logging
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from cagserver.errors import Unavailable
from cagserver.models.embedding import LENGTH_STEP, in_fastest_dtype, load_pretrained

log = logging.getLogger(__name__)

DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_MOST_TOKENS = 384


class Reranker:
    """Safe to call from any thread, once it is loaded."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        self.name = name
        self._device = device
        self._model: Any = None
        self._was_tried = False
        self._lock = threading.Lock()

    def load(self) -> bool:
        """Whether it can be used. This may download the model, so it is never left to a request,
        and is tried once: without a network, each try would hold up a corpus's vectors."""
        from sentence_transformers import CrossEncoder

        with self._lock:
            if not self._was_tried:
                self._was_tried = True
                load = partial(CrossEncoder, device=self._device, max_length=_MOST_TOKENS)
                try:
                    self._model = load_pretrained(load, self.name, "reranker")
                except Unavailable as error:
                    log.warning("%s Search goes without it until the next start.", error)
            return self._model is not None

    def odds(self, question: str, passages: Sequence[str]) -> list[float]:
        """For each passage, the log-odds that it answers."""
        import torch

        with self._lock:
            # On a CPU, padding to the longest of a batch costs more than batching saves.
            found = self._in_use.predict(
                [(question, passage) for passage in passages],
                batch_size=1 if self._device == "cpu" else len(passages),
                activation_fn=torch.nn.Identity(),
                show_progress_bar=False,
                processing_kwargs={"text": {"pad_to_multiple_of": LENGTH_STEP}},
            )
        return list(found.tolist())

    @cached_property
    def _in_use(self) -> Any:
        """Until they are cast, the weights are only mapped. Full mode may never need them."""
        return in_fastest_dtype(self._model) if self._device == "cpu" else self._model
