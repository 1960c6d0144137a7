"""The sets of kernels that a step can run on."""

import logging
from dataclasses import dataclass, field
from functools import partial

from cagserver.engines.embedded.kv import KvShape
from cagserver.errors import first_line
from cagserver.kernels import plain
from cagserver.kernels.gpu.graphs import Capture, CudaGraphs
from cagserver.kernels.gpu.tiles import Gpu
from cagserver.kernels.plan import Attend
from cagserver.kernels.rowwise import Rowwise

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernels:
    name: str
    attend: Attend
    rowwise: Rowwise = field(default_factory=Rowwise)
    capture: Capture | None = None


PLAIN = Kernels("plain twins", plain.attend)


def triton_kernels(gpu: Gpu, capture: Capture | None) -> Kernels:
    from cagserver.kernels.gpu import attention, rowwise

    return Kernels(
        "Triton kernels in graphs" if capture else "Triton kernels",
        partial(attention.attend, gpu),
        Rowwise(rowwise.add_and_norm, rowwise.rotate, rowwise.gate),
        capture,
    )


def kernels_for(shape: KvShape) -> list[Kernels]:
    """The fastest first. Each device's compiler is imported only where it is used."""
    reason: str | None = f"there are none for {shape.device.type}"
    if shape.device.type == "cpu":
        from cagserver.kernels.cpu.attention import CpuAttention, why_not

        if not (reason := why_not(shape.dtype, shape.head_size)):
            return [Kernels("the CPU's kernels", CpuAttention())]
    elif shape.device.type == "cuda":
        try:
            from cagserver.kernels.gpu import attention
        except ImportError as error:
            reason = first_line(error)
        else:
            gpu = Gpu.of(shape.device)
            if not (reason := attention.why_not(gpu, shape.dtype, shape.head_size)):
                return [triton_kernels(gpu, CudaGraphs(shape.device)), triton_kernels(gpu, None)]
    _log.warning("Attention runs without our kernels, so steps are slower: %s.", reason)
    return []
