"""Any transformers model, run as it is, with our attention registered in place of its own."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface

from cagserver.engines.embedded.kv import KvShape
from cagserver.engines.embedded.step import ForwardBatch
from cagserver.errors import CagError

_IMPLEMENTATION = "cagserver"
_PROBE_TOKENS = 16
_UNSUPPORTED_OPTIONS = {
    "softcap": "a soft cap on attention",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
}


def refuse(config: Any, feature: str) -> NoReturn:
    raise CagError(
        f"The embedded engine cannot serve this {config.model_type} model, which uses {feature}. "
        "Serve it with --engine vllm."
    )


def check_config(config: Any) -> None:
    """Refuse a model in which a token does not simply attend to the KV of all before it."""
    if config.is_encoder_decoder or config.get_text_config() is not config:
        refuse(config, "an encoder")
    kinds = set(getattr(config, "layer_types", None) or ())
    if other := kinds - {"full_attention", "sliding_attention", "attention"}:
        refuse(config, f"recurrent or other special layers ({', '.join(sorted(other))})")
    if not getattr(config, "max_position_embeddings", None):
        refuse(config, "recurrent layers or no stated context length")
    sliding = getattr(config, "sliding_window", None)
    slides = sliding and (not kinds or "sliding_attention" in kinds)
    if slides and sliding < config.max_position_embeddings:
        refuse(config, f"a sliding window of {sliding} tokens")
    if getattr(config, "attn_logit_softcapping", None):
        refuse(config, _UNSUPPORTED_OPTIONS["softcap"])
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (kind := parameters.get("rope_type")) in ("dynamic", "longrope"):
            refuse(config, f"position encodings that depend on the length ({kind} rope)")


class StockNetwork:
    capturable = False

    def __init__(self, model: Any) -> None:
        config = model.config
        if any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
            refuse(config, "recurrent layers")
        if not model._supports_attention_backend:
            refuse(config, "attention that cannot be replaced")
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        model.set_attn_implementation(_IMPLEMENTATION)
        self._model = model
        probe = _Probe()
        rows = torch.arange(_PROBE_TOKENS, device=model.device)
        tokens = rows * 7919 % config.vocab_size
        self.vocabulary = self(ForwardBatch(tokens, rows, rows[-1:], probe)).shape[1]
        if probe.layers != list(range(config.num_hidden_layers)) or len(probe.shapes) != 1:
            refuse(config, "layers of different kinds")
        heads, group, head_size = probe.shapes.pop()
        self.shape = KvShape(len(probe.layers), heads, group, head_size, model.dtype, model.device)

    def __call__(self, step: ForwardBatch) -> Tensor:
        logits: Tensor = self._model(
            input_ids=step.tokens[None],
            position_ids=step.positions[None],
            use_cache=False,
            logits_to_keep=step.wanted,
            cag_step=step,
        ).logits
        return logits[0]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[1, heads, rows, head_size] each -> [1, rows, heads, head_size]."""
    for option, feature in _UNSUPPORTED_OPTIONS.items():
        if options.get(option) is not None:
            refuse(module.config, feature)
    if key.shape != value.shape:
        refuse(module.config, "keys and values of different sizes")
    if attention_mask is not None or "cag_step" not in options:
        refuse(module.config, "attention that cannot be replaced")
    attention = options["cag_step"].attention
    attention.store(module.layer_idx, torch.cat([key[0], value[0]]).transpose(0, 1))
    queries = query[0].transpose(0, 1)
    out = attention.attend(module.layer_idx, queries, scaling or queries.shape[2] ** -0.5)
    return out.reshape(1, *queries.shape), None


class _Probe:
    """Stands in for attention, to learn what the model asks of it."""

    def __init__(self) -> None:
        self.layers: list[int] = []
        self.shapes: set[tuple[int, int, int]] = set()

    def store(self, layer: int, kv: Tensor) -> None:
        self.layers.append(layer)
        self._heads = kv.shape[1] // 2

    def attend(self, layer: int, queries: Tensor, scale: float, *, wanted: bool = False) -> Tensor:
        self.shapes.add((self._heads, queries.shape[1] // self._heads, queries.shape[2]))
        return queries.flatten(1)
