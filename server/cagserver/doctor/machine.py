"""Checks of the machine: the driver, the card, main memory and /dev/shm."""

import os
import shutil
import subprocess
from collections.abc import Mapping

import psutil

from cagserver.app.choice import Choice, flag_number
from cagserver.doctor.report import Finding
from cagserver.engines.vllm.card import Card
from cagserver.engines.vllm.staging import SHARED_MEMORY
from cagserver.errors import first_line
from cagserver.models.files import GIB
from cagserver.settings import Settings

_OLDEST_DRIVER = 580
"""The first for CUDA 13, with which vLLM is built."""
_DESKTOP_SHARE = 0.25
"""Whatever holds more of a card than this is taken for a server."""
_PROCESS_BYTES = {"embedded": GIB, "vllm": 3 * GIB}
"""The least that the processes need, beside weights and KV."""
_LEAST_SHARED_BYTES = GIB


def check_machine(choice: Choice, settings: Settings) -> list[Finding]:
    # In a container, the first figure is the host's.
    available = min(psutil.virtual_memory().available, choice.main_memory_bytes)
    memory = check_memory(choice, settings, available)
    if settings.vllm_url:
        return [Finding("skip", "card", "The attached vLLM has its own."), memory]
    if choice.card:
        card = check_card(choice.card, _stated_share(choice, settings))
        findings = [check_driver(choice, settings, os.environ), card]
    else:
        findings = [_without_a_card(settings)]
    findings.append(memory)
    if choice.engine == "vllm":
        free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
        findings.append(check_shared_memory(free, has_card=choice.card is not None))
    return findings


def check_driver(choice: Choice, settings: Settings, environment: Mapping[str, str]) -> Finding:
    version = choice.card.driver_version if choice.card else ""
    major = version.partition(".")[0]
    is_old = major.isdecimal() and int(major) < _OLDEST_DRIVER
    if not is_old or environment.get("VLLM_ENABLE_CUDA_COMPATIBILITY") == "1":
        return Finding("ok", "driver", f"NVIDIA {version}")
    # Another vLLM, or torch, may be built for an older CUDA.
    is_fatal = choice.engine == "vllm" and not settings.vllm_command
    return Finding(
        "FAIL" if is_fatal else "warn",
        "driver",
        f"NVIDIA {version} cannot run CUDA 13. Update it to {_OLDEST_DRIVER} or later, "
        "or see Drivers in docs/deployment.md.",
    )


def check_card(card: Card, stated_share: float | None) -> Finding:
    capability = ".".join(map(str, card.compute_capability or ("unknown",)))
    seen = (
        f"{card.name}, compute capability {capability}, {_gib(card.free_bytes)} free of "
        f"{_gib(card.total_bytes)}{' of unified memory' if card.unified_memory else ''}"
    )
    # With a stated share, the card is meant to be shared, and a second server takes no more.
    needed = stated_share or 1 - _DESKTOP_SHARE
    if card.free_bytes >= needed * card.total_bytes:
        return Finding("ok", "card", seen)
    return Finding(
        "FAIL",
        "card",
        f"{seen}. The card is taken, perhaps by a running `cag serve`. Stop what `nvidia-smi` "
        "lists, or set vllm_memory_share to a share that is free.",
    )


def check_memory(choice: Choice, settings: Settings, available: int) -> Finding:
    """A server that overran memory could get a running one killed."""
    needed = _PROCESS_BYTES["embedded" if settings.vllm_url else choice.engine]
    if choice.card is None and not settings.vllm_url and choice.shape.weights:
        needed += choice.shape.weights.size(choice.value_bytes) + (settings.kv_bytes or 0)
    seen = f"{_gib(available)} free of {_gib(choice.main_memory_bytes)}"
    if available >= needed:
        return Finding("ok", "memory", seen)
    return Finding(
        "FAIL",
        "memory",
        f"{seen}, and a server needs at least {_gib(needed)}. Stop other programs, such as a "
        "running `cag serve`, or choose a smaller --model.",
    )


def check_shared_memory(free: int, *, has_card: bool) -> Finding:
    if free >= _LEAST_SHARED_BYTES:
        return Finding("ok", "/dev/shm", f"{_gib(free)} free")
    return Finding(
        "FAIL" if has_card else "warn",
        "/dev/shm",
        f"{free >> 20} MiB free is too little for vLLM. In Docker pass --shm-size 16g; "
        "elsewhere run `mount -o remount,size=16G /dev/shm`.",
    )


def _stated_share(choice: Choice, settings: Settings) -> float | None:
    by_flag = flag_number(settings.vllm_args, "--gpu-memory-utilization")
    return (by_flag or settings.vllm_memory_share) if choice.engine == "vllm" else None


def _without_a_card(settings: Settings) -> Finding:
    if settings.device == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Finding("skip", "card", "The settings or CUDA_VISIBLE_DEVICES ask for the CPU.")
    if not shutil.which("nvidia-smi"):
        return Finding(
            "skip",
            "card",
            "There is no nvidia-smi, so the CPU is used. If there is an NVIDIA card, install its "
            "driver; in Docker, pass --gpus all.",
        )
    try:
        run = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30)
        said = (run.stdout + run.stderr).strip().partition("\n")[0].partition(" (UUID")[0]
    except (OSError, subprocess.SubprocessError) as error:
        said = first_line(error)
    return Finding(
        "FAIL",
        "driver",
        "nvidia-smi reports no usable card. Reboot after a driver update, check "
        f'CUDA_VISIBLE_DEVICES, or set device = "cpu". It said: {said}',
    )


def _gib(count: int) -> str:
    return f"{count / GIB:.1f} GiB"
