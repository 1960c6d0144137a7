"""The forward pass of Llama and its close relatives, in as few operations as it takes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cagserver.engines.embedded.kv import KvShape
from cagserver.engines.embedded.network.architecture import Architecture
from cagserver.engines.embedded.network.linear import PackedLinear
from cagserver.engines.embedded.step import ForwardBatch
from cagserver.kernels.rowwise import Norm, Rowwise


class FusedNetwork:
    """Takes the model apart as it goes, so that the weights are never held twice."""

    def __init__(self, model: Any, architecture: Architecture, shape: KvShape) -> None:
        self.shape, self.vocabulary = shape, architecture.vocabulary
        body = model.model
        self.capturable = not architecture.has_experts
        self._architecture = architecture
        # Copies let go of the mapped checkpoint, all of which would otherwise stay resident.
        body.embed_tokens.weight.data = body.embed_tokens.weight.data.clone()
        self._embeddings = body.embed_tokens.weight.data
        self._rotary = body.rotary_emb
        self._layers = [_Layer(body.layers.pop(0), architecture) for _ in range(shape.layers)]
        self._norms = [layer.input_norm for layer in self._layers]
        self._norms.append(Norm(body.norm.weight, architecture.epsilon))
        self._head = PackedLinear(model.lm_head)

    def __call__(self, step: ForwardBatch) -> Tensor:
        hidden = functional.embedding(step.tokens, self._embeddings)  # [rows, width]
        cos, sin = (part[0, :, None] for part in self._rotary(hidden, step.positions[None]))
        sin[..., : self.shape.head_size // 2].neg_()
        rotates, scale = self._architecture.rotates, self._architecture.scale
        angles = {True: (cos, sin)}
        if not all(rotates):
            angles[False] = torch.ones_like(cos), torch.zeros_like(sin)
        rowwise, normed = step.rowwise, self._norms[0](hidden)
        for index, layer in enumerate(self._layers):
            queries, kv = layer.project(rowwise, normed, *angles[rotates[index]])
            step.attention.store(index, kv)
            # Of the last layer, a row that needs no logits needs only its KV.
            narrow = index == len(self._layers) - 1 and len(step.wanted) < len(hidden)
            if narrow:
                if not len(step.wanted):
                    return hidden.new_empty(0, self.vocabulary)
                hidden, queries = hidden[step.wanted], queries[step.wanted]
            attended = step.attention.attend(index, queries, scale, wanted=narrow)
            normed = rowwise.add_and_norm(hidden, layer.output(attended), layer.mlp_norm)
            change = layer.feed_forward(rowwise, normed)
            normed = rowwise.add_and_norm(hidden, change, self._norms[index + 1])
        return self._head(normed)


class _Layer:
    def __init__(self, layer: Any, architecture: Architecture) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        epsilon = architecture.epsilon
        self.output = PackedLinear(attention.o_proj)
        self._query_heads = architecture.query_heads
        self._rotated_heads = self._query_heads + architecture.heads
        self._head_size = architecture.head_size
        self.input_norm = Norm(layer.input_layernorm.weight, epsilon)
        self._qkv = PackedLinear(attention.q_proj, attention.k_proj, attention.v_proj)
        self._epsilon = epsilon
        self._head_weights = None
        if architecture.head_norms:
            query = attention.q_norm.weight.expand(self._query_heads, -1)
            key = attention.k_norm.weight.expand(architecture.heads, -1)
            self._head_weights = torch.cat([query, key])
        self.mlp_norm = Norm(layer.post_attention_layernorm.weight, epsilon)
        self._experts = mlp if hasattr(mlp, "experts") else None
        if self._experts is None:
            self._gate_up = PackedLinear(mlp.gate_proj, mlp.up_proj)
            self._down = PackedLinear(mlp.down_proj)

    def project(
        self, rowwise: Rowwise, normed: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Queries and KV, each [rows, heads, head_size]."""
        qkv = self._qkv(normed).view(len(normed), -1, self._head_size)
        rowwise.rotate(qkv[:, : self._rotated_heads], cos, sin, self._head_weights, self._epsilon)
        return qkv[:, : self._query_heads], qkv[:, self._query_heads :]

    def feed_forward(self, rowwise: Rowwise, normed: Tensor) -> Tensor:
        if self._experts is not None:
            mixed: Tensor = self._experts(normed[None])[0]
            return mixed
        return self._down(rowwise.gate(self._gate_up(normed)))
