"""How much memory the KV cache takes by default, and how much of it prefixes may fill."""

import os
from pathlib import Path

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_LEAST_BYTES = 512 << 20
_GPU_WORKSPACE_BYTES = 2 << 30
_LIVE_TOKENS = 4096
_INT8_BYTES = 33 / 32
"""For a weight, with its share of a scale."""


def kv_budget_bytes(
    device: str, weight_bytes: int, *, memory_bytes: int, int8_values: int | None = None
) -> int:
    """The default KV budget, when weights of this size have yet to be loaded.

    `int8_values` is their number, if they will be rounded to 8 bits.
    `memory_bytes` is what is free on a GPU, or all of main memory.
    """
    if device.startswith("cuda"):
        return max(0, int(0.9 * memory_bytes) - weight_bytes - _GPU_WORKSPACE_BYTES)
    # Main memory is shared with everything else, so the budget follows the model's size.
    held = int(int8_values * _INT8_BYTES) if int8_values else weight_bytes
    return max(0, min(max(_LEAST_BYTES, 3 * weight_bytes // 2), (memory_bytes - held) // 2))


def prefix_room(capacity: int) -> int:
    """The tokens that all prefixes together may take. The rest is kept for live requests."""
    return capacity - min(_LIVE_TOKENS, capacity // 4)


def main_memory_bytes() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(installed, int(limit)) if limit.isdigit() else installed
