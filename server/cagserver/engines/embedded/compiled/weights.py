"""A model's weights in the order in which the kernel reads them."""

from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cagserver.engines.embedded.compiled.sizes import ModelSizes
from cagserver.engines.embedded.kv import KvShape

T = TypeVar("T")


class CompiledWeights(NamedTuple, Generic[T]):
    """A linear layer is words, [layers, panels, 1 + depth, panel columns]. The 1 is its bias."""

    qkv: T
    output: T
    gate_up: T
    """Half of each panel is gates, and the other half what they let through."""
    down: T
    head: T
    norms: T
    """Float32 [2 * layers + 1, width], in the order of use."""
    head_norms: T
    """Float32 [layers, 2, head size], for queries and keys. Empty if the model has none."""


@dataclass(frozen=True)
class Linear:
    panels: int
    depth: int


def linears(sizes: ModelSizes) -> dict[str, Linear]:
    outputs_and_inputs = {
        "qkv": (sizes.qkv_width, sizes.width),
        "output": (sizes.width, sizes.query_heads * sizes.head_size),
        "gate_up": (2 * sizes.inner, sizes.width),
        "down": (sizes.width, sizes.inner),
        "head": (sizes.vocabulary, sizes.width),
    }
    return {
        name: Linear(sizes.padded(outputs) // sizes.panel, inputs // sizes.per_word)
        for name, (outputs, inputs) in outputs_and_inputs.items()
    }


def take_weights(model: Any, sizes: ModelSizes, shape: KvShape) -> CompiledWeights[Tensor]:
    """Takes the model apart as it goes, so that its layers are never all held twice."""
    words = replace(shape, dtype=torch.int32)
    packed = {
        name: words.zeros(
            1 if name == "head" else words.layers, linear.panels, 1 + linear.depth, sizes.panel
        )
        for name, linear in linears(sizes).items()
    }
    norms, head_norms = [], []
    for index in range(sizes.layers):
        layer = model.model.layers.pop(0)
        attention, mlp = layer.self_attn, layer.mlp
        qkv = map(_columns, (attention.q_proj, attention.k_proj, attention.v_proj))
        _fill(packed["qkv"][index], torch.cat(list(qkv)))
        _fill(packed["output"][index], _columns(attention.o_proj))
        halves = [_in_groups(_columns(half), sizes.lanes) for half in (mlp.gate_proj, mlp.up_proj)]
        _fill(packed["gate_up"][index], torch.stack(halves, 1).flatten(0, 2))
        _fill(packed["down"][index], _columns(mlp.down_proj))
        norms += [layer.input_layernorm.weight, layer.post_attention_layernorm.weight]
        if sizes.head_norms:
            head_norms += [attention.q_norm.weight, attention.k_norm.weight]
    _fill(packed["head"][0], _columns(model.lm_head))
    return CompiledWeights(
        **packed,
        norms=torch.stack([*norms, model.model.norm.weight]).float(),
        head_norms=torch.stack(head_norms).float() if head_norms else torch.empty(0),
    )


def head_rows(head: Tensor, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """The embeddings of a model that ties them to its head."""
    panel = head.shape[-1]
    return head[0, tokens // panel, 1:, tokens % panel].view(dtype)


def _columns(layer: nn.Linear) -> Tensor:
    """Words, [outputs, 1 + depth]."""
    bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.float()
    return torch.cat([bias[:, None].view(torch.int32), layer.weight.view(torch.int32)], 1)


def _in_groups(columns: Tensor, size: int) -> Tensor:
    if short := -len(columns) % size:
        columns = functional.pad(columns, (0, 0, 0, short))
    return columns.view(-1, size, columns.shape[1])


def _fill(panels: Tensor, columns: Tensor) -> None:
    panels.copy_(_in_groups(columns, panels.shape[-1]).mT)
