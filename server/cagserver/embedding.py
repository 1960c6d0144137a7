"""Sentence vectors, for retrieval and for the semantic cache."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from cagserver.errors import Unavailable

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

Vectors = npt.NDArray[np.float32]

_BATCH = 16
# oneDNN keeps a kernel for every shape it meets: hundreds of megabytes, unless lengths are few.
_LENGTH_STEP = 16


class Embedder:
    """A sentence-transformers model, loaded on first use. Safe to call from any thread."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        self.name = name
        self._device = device
        self._model: Any = None
        # Also held while tokenizing: a tokenizer keeps its truncation and padding as state.
        self._lock = threading.Lock()

    def encode(self, texts: Sequence[str]) -> Vectors:
        """One row of unit length for each text. What the model cannot hold is left unread."""
        with self._lock:
            model = self._loaded()
            if not texts:
                return np.zeros((0, model.get_embedding_dimension()), np.float32)
            step = math.gcd(_LENGTH_STEP, model.max_seq_length)
            rows = model.encode(
                list(texts),
                batch_size=_BATCH,
                convert_to_tensor=True,
                show_progress_bar=False,
                processing_kwargs={"text": {"pad_to_multiple_of": step}},
            )
        vectors: Vectors = rows.float().cpu().numpy()
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors

    def reads_whole(self, text: str) -> bool:
        """Whether the text fits the model's window, with no character unknown to it."""
        with self._lock:
            model = self._loaded()
            window = model.max_seq_length
            ids = model.tokenizer(text, truncation=True, max_length=window + 1)["input_ids"]
            return len(ids) <= window and model.tokenizer.unk_token_id not in ids

    def _loaded(self) -> Any:
        if self._model is None:
            self._model = _load(self.name, self._device)
        return self._model


def _load(name: str, device: str) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    try:
        try:
            model = SentenceTransformer(name, device=device, local_files_only=True)
        except (OSError, ValueError):
            model = SentenceTransformer(name, device=device)
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unavailable(
            f"Cannot load the embedder {name} on {device} ({cause}). "
            "Name a sentence-transformers model on the Hugging Face Hub, or a folder with one."
        ) from error
    if not isinstance(model.max_seq_length, int):
        raise Unavailable(
            f"The embedder {name} is not a transformer. Name one like {DEFAULT_EMBEDDER}."
        )
    # Cast after loading: to load in a dtype, transformers swaps torch's default for all threads.
    capabilities = torch.cpu.get_capabilities()
    if device == "cpu" and any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16")):
        model.to(torch.bfloat16)
    return model
