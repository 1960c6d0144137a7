"""From spans to logits: by a whole network, or layer by layer on kernels, in graphs if they can."""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cagserver.engines.embedded.attention.kernels import Kernels
from cagserver.engines.embedded.attention.layout import Layout, Segment
from cagserver.engines.embedded.attention.segments import SegmentAttention, SegmentedAttention
from cagserver.engines.embedded.kv import SlotPool
from cagserver.engines.embedded.step import ForwardBatch, Network, Span, WholeNetwork
from cagserver.errors import first_line
from cagserver.kernels.gpu.graphs import Work

Runner = Callable[[Sequence[Span]], Tensor]

_GRAPH_ROWS = 512
"""Beyond this, launching kernels takes less time than running them."""
_GRAPH_KEYS = 1 << 18
_MOST_GRAPHS = 128
SIGHTINGS = 2
"""A capture costs several steps, so it waits until the same sizes have come up this often."""
_log = logging.getLogger(__name__)


def new_runner(network: Network | WholeNetwork, pool: SlotPool, kernels: Kernels) -> Runner:
    if isinstance(network, WholeNetwork):
        return partial(network.run, pool)
    return KernelRunner(network, pool, kernels)


@dataclass
class _Graph:
    memory: list[weakref.ref[Tensor]]
    """The KV whose addresses it holds. It keeps none of it alive."""
    numbers: Tensor
    sightings: int = 0
    replay: Work | None = None


class KernelRunner:
    def __init__(self, network: Network, pool: SlotPool, kernels: Kernels) -> None:
        self.replays = 0
        self.capture = kernels.capture if network.capturable else None
        self._network, self._pool, self._kernels = network, pool, kernels
        self._device = network.shape.device
        self._graphs: dict[object, _Graph] = {}
        rows = _GRAPH_ROWS if self.capture else 0
        self._every_row = torch.arange(rows, device=self._device)
        self._logits = self._every_row.new_empty(
            rows, network.vocabulary, dtype=network.shape.dtype
        )

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        if self.capture and all(span.slots is not None for span in spans):
            layout = Layout(spans, self._pool.spare_slot)
            keys = sum(segment.keys for segment in layout.segments)
            if layout.rows <= _GRAPH_ROWS and keys <= _GRAPH_KEYS:
                try:
                    return self._run_padded(layout)
                except torch.OutOfMemoryError:
                    self._graphs.clear()
                except RuntimeError as error:
                    _log.warning("Steps run without graphs from now on: %s", first_line(error))
                    self.capture = None
                    self._graphs.clear()
        layout = Layout(spans)
        numbers = layout.numbers().to(self._device)
        wanted = numbers[len(numbers) - len(layout.wanted) :]
        return self._forward(layout.segments, layout.blocks, numbers, wanted)

    def _run_padded(self, layout: Layout) -> Tensor:
        numbers = layout.numbers()
        fixed = len(numbers) - len(layout.wanted)
        graph = self._graph_for(layout, fixed + layout.rows)
        graph.numbers[: len(numbers)].copy_(numbers)
        graph.sightings += 1
        if self.capture and not graph.replay and graph.sightings >= SIGHTINGS:
            graph.replay = self.capture(self._work(layout, graph.numbers))
        if graph.replay:
            self.replays += 1
            graph.replay()
        else:
            self._work(layout, graph.numbers)()
        return self._logits.index_select(0, graph.numbers[fixed : len(numbers)])

    def _graph_for(self, layout: Layout, numbers: int) -> _Graph:
        memory = [self._pool.layers[0], *(block for block in layout.blocks if block is not None)]
        key = *layout.segments, *map(id, layout.blocks), self._pool.spare_slot
        graph = self._graphs.pop(key, None)
        # A tensor's id may be that of one which has gone.
        if not graph or any(a() is not b for a, b in zip(graph.memory, memory, strict=True)):
            graph = _Graph(list(map(weakref.ref, memory)), self._every_row.new_empty(numbers))
        self._graphs[key] = graph  # the least recently used is first
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return graph

    def _work(self, layout: Layout, numbers: Tensor) -> Work:
        segments, rows = layout.segments, layout.rows
        blocks = [None if block is None else weakref.ref(block) for block in layout.blocks]

        def work() -> None:
            alive = [block() if block else None for block in blocks]
            self._logits[:rows] = self._forward(segments, alive, numbers, self._every_row[:rows])

        return work

    def _forward(
        self, segments: list[Segment], blocks: list[Tensor | None], numbers: Tensor, wanted: Tensor
    ) -> Tensor:
        rows = sum(segment.rows for segment in segments)
        tokens, positions = numbers[:rows], numbers[rows : 2 * rows]
        attentions = SegmentAttention.each(self._pool, segments, blocks, numbers)
        attention = SegmentedAttention(self._kernels.attend, attentions, wanted)
        return self._network(
            ForwardBatch(tokens, positions, wanted, attention, self._kernels.rowwise)
        )
