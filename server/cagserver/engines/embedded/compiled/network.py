"""Llama and its close relatives on the compiled kernel: from spans to its tables, and to logits."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cagserver.engines.embedded.attention.layout import Layout
from cagserver.engines.embedded.attention.segments import SegmentAttention
from cagserver.engines.embedded.compiled.forward import Attending, Buffers, compile_forward
from cagserver.engines.embedded.compiled.sizes import ModelSizes
from cagserver.engines.embedded.compiled.weights import head_rows, take_weights
from cagserver.engines.embedded.kv import KvShape, SlotPool, round_up
from cagserver.engines.embedded.network.architecture import Architecture
from cagserver.engines.embedded.step import Span
from cagserver.kernels.cpu.passes import PassTables, address
from cagserver.kernels.cpu.processor import Processor


def kernel_sizes(
    architecture: Architecture, dtype: torch.dtype, *, int8: bool = False
) -> ModelSizes | None:
    """None if the kernel does not suit the model or this processor."""
    processor = Processor.for_dtype(dtype)
    # torch's products on AMX multiply bfloat16 several times as fast as vector instructions do.
    if not processor or (processor.has_amx and dtype == torch.bfloat16 and not int8):
        return None
    return ModelSizes.of(architecture, dtype, processor, int8=int8)


class CompiledNetwork:
    def __init__(self, model: Any, sizes: ModelSizes) -> None:
        body, self._sizes = model.model, sizes
        self.shape = shape = KvShape(
            sizes.model.layers, sizes.heads, sizes.group, sizes.head_size, sizes.dtype, model.device
        )
        self.vocabulary = sizes.model.vocabulary
        self._kernel = compile_forward(self._sizes)
        self._rotary = body.rotary_emb
        tied = body.embed_tokens.weight is model.lm_head.weight
        # A copy lets go of the mapped checkpoint, all of which would otherwise stay resident.
        self._embeddings = None if tied else body.embed_tokens.weight.data.clone()
        self._weights = take_weights(model, self._sizes, shape)
        self._workspace = torch.empty(0, dtype=torch.uint8)

    def run(self, pool: SlotPool, spans: Sequence[Span]) -> Tensor:
        """Store every row's KV, and return float32 logits: [wanted rows, vocabulary]."""
        sizes, threads = self._sizes, torch.get_num_threads()
        plan = Layout(spans)
        rows, wanted = plan.rows, array("q", plan.wanted)
        slots = array("q", [layer.data_ptr() for layer in pool.layers])
        tables = [_tables(plan, pool, slots, threads)] * 2
        if len(wanted) < rows:
            tables[1] = _tables(Layout(spans, only_wanted=True), pool, slots, threads)
        hidden = torch.zeros(rows, sizes.padded(sizes.model.width))
        hidden[:, : sizes.model.width] = self._embed(torch.tensor(plan.tokens))
        angles = self._rotary(hidden, torch.tensor([plan.positions]))
        cos, sin = (part.contiguous() for part in angles)
        logits = torch.empty(len(wanted), sizes.padded(self.vocabulary))
        taken = array("q", [0] * sizes.model.layers)

        argument = array("q", [weight.data_ptr() for weight in self._weights])
        argument.extend(
            Buffers(
                hidden=hidden.data_ptr(),
                cos=cos.data_ptr(),
                sin=sin.data_ptr(),
                wanted=address(wanted),
                tasks_taken=address(taken),
                logits=logits.data_ptr(),
                **self._working_memory(rows, max(each.parts for each in tables)),
            )
        )
        for each in tables:
            argument.extend(Attending(each.rows, address(each.numbers), each.count))
        self._kernel(address(argument), threads)
        return logits[:, : self.vocabulary].contiguous()

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._embeddings is None:
            return head_rows(self._sizes, self._weights.head, tokens)
        return functional.embedding(tokens, self._embeddings)

    def _working_memory(self, rows: int, parts: int) -> dict[str, int]:
        """Addresses in memory that is kept, as new pages would cost each step a fault apiece."""
        sizes, stored = self._sizes, self.shape.dtype.itemsize
        needs = {
            "normed": rows * sizes.pitch * stored,
            "inner": rows * sizes.pitch * stored,
            "quantised": rows * sizes.quantised_pitch * 4,
            "qkv": rows * sizes.padded(sizes.model.qkv_width) * 4,
            "queries": rows * sizes.model.attended_width * stored,
            "parts": parts * sizes.query_heads * sizes.part_width * 4,
        }
        *starts, end = accumulate((round_up(size, 64) for size in needs.values()), initial=0)
        if end > len(self._workspace):
            self._workspace = torch.empty(end, dtype=torch.uint8)
        first = self._workspace.data_ptr()
        return {name: first + start for name, start in zip(needs, starts, strict=True)}


def _tables(layout: Layout, pool: SlotPool, slots: "array[int]", threads: int) -> PassTables:
    """`slots` has the address of each of the pool's layers."""
    tables, numbers = PassTables(threads), layout.numbers()
    for attention in SegmentAttention.each(pool, layout.segments, layout.blocks, numbers):
        columns = slots
        if (block := attention.block) is not None:
            first, pitch = block.data_ptr(), block.stride(0) * block.itemsize
            columns = array("q", range(first, first + len(slots) * pitch, pitch))
        own, shared = attention.passes(0)
        layers = [columns if attention.segment.extends_block else slots, columns]
        tables.add([own, shared] if shared else [own], layers)
    return tables
