"""Which engine and model the settings and this machine come to."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from cagserver.engines.embedded.budget import main_memory_bytes
from cagserver.engines.vllm.card import Card, first_card
from cagserver.engines.vllm.launch import find_vllm, flag_value
from cagserver.errors import CagError
from cagserver.models import files
from cagserver.models.shape import ModelShape
from cagserver.prompt import ChatTemplate
from cagserver.settings import Settings

log = logging.getLogger(__name__)

_LARGE_MODEL = 10**9
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


@dataclass(frozen=True)
class Choice:
    """All that can be known without weights, which is all that `cag check` needs."""

    engine: Literal["embedded", "vllm"]
    card: Card | None
    model: str
    folder: Path
    shape: ModelShape
    template: ChatTemplate
    value_bytes: int = 2
    """Of the dtype that the engine will compute in."""
    main_memory_bytes: int = field(default_factory=main_memory_bytes)
    int8_weights: bool = False

    @property
    def card_bytes(self) -> int | None:
        return self.card.total_bytes if self.card else None

    @classmethod
    def make(cls, settings: Settings, card_bytes: int | None = None) -> Self:
        """`card_bytes` supposes an empty, recent card in place of this machine's."""
        if settings.vllm_url and settings.engine == "embedded":
            raise CagError("--vllm-url and --engine embedded contradict each other. Drop one.")
        is_supposed = card_bytes is not None
        card = Card(card_bytes, card_bytes) if card_bytes else None
        if card is None and settings.device != "cpu":
            card = first_card(os.environ)
        can_start_vllm = is_supposed or (card and (settings.vllm_command or find_vllm()))
        wants_vllm = settings.engine == "vllm" or (settings.engine == "auto" and can_start_vllm)
        engine: Literal["embedded", "vllm"] = (
            "vllm" if wants_vllm or settings.vllm_url else "embedded"
        )
        float32 = _computes_in_float32(engine, card, settings)
        memory = card.total_bytes if card else None
        name = settings.model or files.default_model(memory, engine, float32=float32)
        if files.is_test_size(name):
            log.info(
                "%s is a test-size model, and its answers are often wrong. For real use, "
                "run on a GPU or name a larger one with --model.",
                name,
            )
        folder = files.fetch(name, weights=False)
        shape = ModelShape.read(folder)
        if engine == "vllm":
            stated = flag_number(settings.vllm_args, "--max-model-len")
            shape = replace(shape, window=int(stated or shape.window * shape.rope_stretch))
        template = ChatTemplate.load(folder)
        choice = cls(engine, card, name, folder, shape, template, 4 if float32 else 2)
        return replace(choice, int8_weights=_rounds_weights(choice, settings))

    def require_servable(self) -> None:
        """Refuses what can be refused without the weights. vLLM judges for itself."""
        if self.engine == "embedded":
            from cagserver.engines.embedded.network.loading import read_config

            read_config(self.folder)


def flag_number(flags: Sequence[str], name: str) -> float:
    """A number as vLLM reads it, such as 32k or 8G. 0 for "auto", -1 and what vLLM will refuse."""
    found = re.fullmatch(r"(\d*\.?\d+)([kmgKMG]?)", flag_value(flags, name) or "")
    return float(found[1]) * _UNITS[found[2]] if found else 0


def _rounds_weights(choice: Choice, settings: Settings) -> bool:
    """A smaller model gains less by it, and its answers suffer more."""
    is_large = choice.shape.weights and choice.shape.weights.plain_values >= _LARGE_MODEL
    is_asked = settings.weight_dtype == "int8"
    if not is_asked and not (settings.weight_dtype == settings.dtype == "auto" and is_large):
        return False
    if choice.engine == "embedded" and not choice.card:
        from cagserver.engines.embedded.network.loading import takes_int8

        if takes_int8(choice.folder, settings.dtype, settings.device, if_faster=not is_asked):
            return True
    if is_asked:
        raise CagError(
            'weight_dtype = "int8" needs the embedded engine on an x86 processor under Linux, and '
            "a dense Llama, Mistral, Qwen or SmolLM model. Remove the setting, or serve a "
            "quantised checkpoint."
        )
    return False


def _computes_in_float32(engine: str, card: Card | None, settings: Settings) -> bool:
    if engine == "vllm":
        return (flag_value(settings.vllm_args, "--dtype") or settings.dtype) in ("float32", "float")
    if settings.dtype != "auto":
        return settings.dtype == "float32"
    if card:
        # Asking torch would start CUDA. Cards compute bfloat16 from Ampere on.
        return card.compute_capability is not None and card.compute_capability < (8, 0)
    import torch

    from cagserver.engines.embedded.network.loading import choose_dtype

    return choose_dtype("auto", torch.device("cpu")) == torch.float32
