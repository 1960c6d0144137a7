"""CUDA graphs, and their plain twin."""

import weakref
from collections.abc import Callable

import torch

Work = Callable[[], None]
Capture = Callable[[Work], Work]


def run_again(work: Work) -> Work:
    """The twin of a graph: it too sees nothing of a later step but the contents of its buffers."""
    return work


class CudaGraphs:
    """Captures work, which must give the same result when done twice, and returns its replay."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # Graphs share their working memory, but its pool ends with the last of them.
        sibling = next(iter(self._graphs), None)
        pool = None if sibling is None else sibling.pool()
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream):
            work()  # libraries set themselves up for each stream, which a capture does not allow
            self._stream.synchronize()
            # Other threads, such as the one that writes snapshots, may go on using the card.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return graph.replay
