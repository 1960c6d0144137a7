"""The sets of kernels that the fast path can run on."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from cagserver.errors import first_line
from cagserver.kernels.gpu import library
from cagserver.kernels.gpu.library import CudaGraphs, Work
from cagserver.kernels.parts import (
    Merge,
    Own,
    Shared,
    Store,
    plain_merge,
    plain_own,
    plain_shared,
    plain_store,
)
from cagserver.kernels.rowwise import Rowwise

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernels:
    name: str
    shared: Shared
    own: Own
    merge: Merge = plain_merge
    store: Store = plain_store
    rowwise: Rowwise = field(default_factory=Rowwise)
    capture: Callable[[Work], Work] | None = None


def run_again(work: Work) -> Work:
    """The twin of a graph: it too sees nothing of a later step but the contents of its buffers."""
    return work


def plain_kernels() -> Kernels:
    """The fast path's every turn on any device, slowly."""
    return Kernels("plain twins", plain_shared, plain_own, capture=run_again)


def triton_kernels(processors: int, capture: Callable[[Work], Work] | None) -> Kernels:
    from cagserver.kernels.gpu import attention, rowwise

    return Kernels(
        "Triton kernels in graphs",
        partial(attention.shared, processors=processors),
        partial(attention.own, processors=processors),
        attention.merge,
        attention.store,
        Rowwise(rowwise.add_and_norm, rowwise.rotate, rowwise.gate),
        capture,
    )


def cuda_kernels(device: torch.device) -> list[Kernels]:
    """The fastest first."""
    card, graphs = torch.cuda.get_device_properties(device), CudaGraphs(device)
    flash = Kernels("flash attention", library.shared, library.own)
    without_triton = [replace(flash, name="flash attention in graphs", capture=graphs), flash]
    try:
        triton = triton_kernels(card.multi_processor_count, graphs)
    except ImportError as error:
        _log.warning("Not using Triton kernels, so steps are slower: %s", first_line(error))
        return without_triton
    mixed = replace(triton, name="Triton and flash attention in graphs", shared=flash.shared)
    # The tiles for the prefix are sized for the shared memory and copy engine of these cards.
    return [*([triton] if card.major in (9, 10) else []), mixed, *without_triton]
