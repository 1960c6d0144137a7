"""The command line and the environment that `vllm serve` gets."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cagserver.errors import CagError

GIB = 2**30
_LARGEST_SHARE = 0.9
_OWN_KV_STORE = ("--kv-transfer-config", "--kv-offloading", "--prefix-caching-hash-algo")
_SEVERAL_MACHINES = (
    *("--nnodes", "-n", "--data-parallel-address", "-dpa"),
    *("--data-parallel-backend", "-dpb", "--distributed-executor-backend"),
)


@dataclass(frozen=True)
class VllmOptions:
    command: str | None = None
    """The `vllm` executable. By default, the one beside our interpreter or on PATH."""
    dtype: str = "auto"
    memory_share: float | None = None
    """The share of each card to use. By default 0.9, or less if less is free."""
    kv_bytes: int | None = None
    """KV memory per card, in place of all that the share leaves."""
    drafts: bool = False
    max_queue: int = 256
    extra_args: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    offload_folder: Path | None = None
    """Where the KV of resident prefixes is kept across restarts. Needs a GPU."""
    offload_bytes: int = 64 * GIB
    start_seconds: float = 1800
    probe_seconds: float = 10
    """How long a resident prefix may go without its warmth being measured."""

    @property
    def wants_offload(self) -> bool:
        """Not beside the operator's own KV store, nor onto disks that we cannot clean."""
        asked = self.offload_folder is not None and self.offload_bytes > 0
        return asked and not self.passes(_OWN_KV_STORE + _SEVERAL_MACHINES)

    def passes(self, flags: tuple[str, ...]) -> bool:
        return any(arg.replace("_", "-").startswith(flags) for arg in self.extra_args)


@dataclass(frozen=True)
class Card:
    total_bytes: int
    free_bytes: int


def find_vllm() -> str | None:
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


def executable(options: VllmOptions) -> str:
    found = shutil.which(options.command) if options.command else find_vllm()
    if found is None:
        raise CagError(
            f"There is no {options.command or 'vllm'} command. Install vLLM with "
            "`pip install '.[gpu]'`, attach to one with --vllm-url, or use --engine embedded."
        )
    return found


def first_card(environment: Mapping[str, str]) -> Card | None:
    """The first NVIDIA card that vLLM will see, if there is one."""
    index = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["--query-gpu=memory.total,memory.free", "--format=csv,noheader,nounits"]
    try:
        report = subprocess.check_output(
            ["nvidia-smi", f"--id={index}", *query],
            env=environment,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=30,
        )
        total, free = (int(mebibytes) * 2**20 for mebibytes in report.split(","))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
    return Card(total, free)


def arguments(
    model_folder: Path, socket: Path, options: VllmOptions, card: Card | None
) -> list[str]:
    """The last of a repeated flag wins, so extra arguments override all but what we rely on."""
    tunable = {
        # The longest sequence that this card holds, whatever today's corpus is.
        "--max-model-len": "-1",
        "--dtype": options.dtype,
        # A model's own defaults may cap answers or penalise the words of the corpus.
        "--generation-config": "vllm",
        "--gpu-memory-utilization": options.memory_share or (card and _free_share(card)),
        "--kv-cache-memory-bytes": options.kv_bytes,
        # Buffers and CUDA graphs for a wide batch come out of a small card's KV memory.
        "--max-num-seqs": 64 if card and card.total_bytes < 40 * GIB else None,
        # Not "suffix", which would draft from other tenants' answers.
        "--speculative-config": options.drafts
        and json.dumps({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 3}),
    }
    return [
        *("serve", str(model_folder)),
        *(part for flag, value in tunable.items() if value for part in (flag, str(value))),
        *(["--language-model-only"] if _reads_images(model_folder) else []),
        "--disable-uvicorn-access-log",
        *options.extra_args,
        # vLLM's API key leaves routes open that generate text, so it gets no port.
        *("--uds", str(socket), "--enable-prefix-caching", "--enable-prompt-tokens-details"),
    ]


def environment(options: VllmOptions) -> dict[str, str]:
    one_machine = not options.passes(_SEVERAL_MACHINES)
    merged = {
        **({"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"} if one_machine else {}),
        **os.environ,
        **options.environment,
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONUNBUFFERED": "1",
    }
    # vLLM runs tools, such as ninja, that are installed beside it.
    merged["PATH"] = f"{Path(executable(options)).parent}{os.pathsep}{merged.get('PATH', '')}"
    # It needs none of our secrets, and the hash seed would rename its offloaded blocks.
    withheld = ("CAG_", "VLLM_API_KEY", "PYTHONHASHSEED")
    return {name: value for name, value in merged.items() if not name.startswith(withheld)}


def _free_share(card: Card) -> float:
    """A desktop or another program may hold part of the card, and CUDA itself needs some."""
    free = (card.free_bytes - GIB) / card.total_bytes
    return max(0.05, min(_LARGEST_SHARE, int(free * 100) / 100))


def _reads_images(model_folder: Path) -> bool:
    config = model_folder / "config.json"
    return config.is_file() and "vision_config" in json.loads(config.read_bytes())
