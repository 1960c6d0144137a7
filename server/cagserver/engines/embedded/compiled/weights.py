"""A model's weights in the order in which the kernel reads them."""

from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cagserver.engines.embedded.compiled.sizes import ModelSizes
from cagserver.engines.embedded.kv import KvShape
from cagserver.kernels.cpu.int8 import pack_weights, unpack_weights

T = TypeVar("T")
_VALUES_AT_ONCE = 1 << 19
"""So many stay in the cache while they are packed."""


class CompiledWeights(NamedTuple, Generic[T]):
    """A linear layer is words, [layers, panels, 1 + words, panel columns]. The 1 is its bias."""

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
    rotates: T
    """Int64 [layers]: 1 or 0."""


@dataclass(frozen=True)
class Linear:
    panels: int
    inputs: int
    words: int
    """That one output's weights take."""


def linears(sizes: ModelSizes) -> dict[str, Linear]:
    model, blocks = sizes.model, sizes.blocks
    outputs_and_inputs = {
        "qkv": (model.qkv_width, model.width),
        "output": (model.width, model.attended_width),
        "gate_up": (2 * model.inner, model.width),
        "down": (model.width, model.inner),
        "head": (model.vocabulary, model.width),
    }
    return {
        name: Linear(
            sizes.padded(outputs) // sizes.panel,
            inputs,
            blocks.column_words(inputs) if blocks else inputs // sizes.per_word,
        )
        for name, (outputs, inputs) in outputs_and_inputs.items()
    }


def take_weights(model: Any, sizes: ModelSizes, shape: KvShape) -> CompiledWeights[Tensor]:
    """Takes the model apart as it goes, so that its layers are never all held twice."""
    words = replace(shape, dtype=torch.int32)
    packed = {
        name: words.zeros(
            1 if name == "head" else words.layers, linear.panels, 1 + linear.words, sizes.panel
        )
        for name, linear in linears(sizes).items()
    }
    norms, head_norms = [], []
    for index in range(shape.layers):
        layer = model.model.layers.pop(0)
        attention, mlp = layer.self_attn, layer.mlp
        qkv = map(_parts, (attention.q_proj, attention.k_proj, attention.v_proj))
        _fill(sizes, packed["qkv"][index], *map(torch.cat, zip(*qkv, strict=True)))
        _fill(sizes, packed["output"][index], *_parts(attention.o_proj))
        gate_up = zip(_parts(mlp.gate_proj), _parts(mlp.up_proj), strict=True)
        _fill(sizes, packed["gate_up"][index], *(_in_turn(pair, sizes.lanes) for pair in gate_up))
        _fill(sizes, packed["down"][index], *_parts(mlp.down_proj))
        norms += [layer.input_layernorm.weight, layer.post_attention_layernorm.weight]
        if sizes.model.head_norms:
            head_norms += [attention.q_norm.weight, attention.k_norm.weight]
    _fill(sizes, packed["head"][0], *_parts(model.lm_head))
    return CompiledWeights(
        **packed,
        norms=torch.stack([*norms, model.model.norm.weight]).float(),
        head_norms=torch.stack(head_norms).float() if head_norms else torch.empty(0),
        rotates=torch.tensor(sizes.model.rotates, dtype=torch.int64),
    )


def head_rows(sizes: ModelSizes, head: Tensor, tokens: Tensor) -> Tensor:
    """The embeddings of a model that ties them to its head."""
    packed, panels, columns = head[0, :, 1:], tokens // sizes.panel, tokens % sizes.panel
    if sizes.blocks:
        return unpack_weights(sizes.blocks, packed, panels, columns)
    return packed[panels, :, columns].view(sizes.dtype)


def _parts(layer: nn.Linear) -> tuple[Tensor, Tensor]:
    """Float32 biases [outputs, 1], and weights [outputs, inputs]."""
    bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.float()
    return bias[:, None], layer.weight


def _in_groups(rows: Tensor, size: int) -> Tensor:
    if short := -len(rows) % size:
        rows = functional.pad(rows, (0, 0, 0, short))
    return rows.view(-1, size, rows.shape[1])


def _in_turn(halves: tuple[Tensor, Tensor], size: int) -> Tensor:
    return torch.stack([_in_groups(half, size) for half in halves], 1).flatten(0, 2)


def _fill(sizes: ModelSizes, panels: Tensor, biases: Tensor, weights: Tensor) -> None:
    panels[:, :1] = _in_groups(biases, sizes.panel).view(torch.int32).mT
    count = max(1, _VALUES_AT_ONCE // (sizes.panel * weights.shape[1]))
    for some, rows in zip(panels.split(count), weights.split(count * sizes.panel), strict=True):
        columns = _in_groups(rows, sizes.panel)
        blocks = sizes.blocks
        some[:, 1:] = pack_weights(blocks, columns) if blocks else columns.view(torch.int32).mT
