"""What `nvidia-smi` says about the card that vLLM will run on."""

import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

_NO_VALUE = ("[N/A]", "N/A", "[Not Supported]")


@dataclass(frozen=True)
class Card:
    total_bytes: int
    free_bytes: int
    name: str = ""
    driver_version: str = ""
    compute_capability: tuple[int, int] | None = None
    unified_memory: bool = False
    """It has no memory of its own, so the sizes are those of the machine's RAM."""


def first_card(environment: Mapping[str, str]) -> Card | None:
    """The first NVIDIA card that vLLM will see, if there is one."""
    fields = ["memory.total", "memory.free", "driver_version", "name"]
    # A driver that is too old to know `compute_cap` refuses the whole query.
    report = _query(["compute_cap", *fields], environment) or _query(fields, environment)
    if report is None:
        return None
    unified = report["memory.total"] in _NO_VALUE
    if unified:
        memory = psutil.virtual_memory()
        total, free = memory.total, memory.available
    elif report["memory.total"].isdecimal() and report["memory.free"].isdecimal():
        total, free = int(report["memory.total"]) * 2**20, int(report["memory.free"]) * 2**20
    else:
        return None
    found = re.fullmatch(r"(\d+)\.(\d+)", report.get("compute_cap", ""))
    capability = (int(found[1]), int(found[2])) if found else None
    return Card(total, free, report["name"], report["driver_version"], capability, unified)


def _query(fields: list[str], environment: Mapping[str, str]) -> dict[str, str] | None:
    """Only the last field may hold a comma."""
    index = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = [f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        line = subprocess.check_output(
            ["nvidia-smi", f"--id={index}", *query],
            env=environment,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=30,
        )
        values = [value.strip() for value in line.split(",", len(fields) - 1)]
        return dict(zip(fields, values, strict=True))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
