"""The command line and the environment that `vllm serve` gets."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from cagserver.engines.vllm.card import Card
from cagserver.errors import CagError
from cagserver.settings import AttentionChoice, inherited_environment

GIB = 2**30
MOST_STOP_STRINGS = 16
"""As many as our API accepts. Left to itself, vLLM accepts four."""
USUAL_BATCH = 256
"""The requests that vLLM runs at once on a card, or more on some, unless it is told otherwise."""
_LARGEST_SHARE = 0.9
_LARGEST_UNIFIED_SHARE = 0.7
"""The system, this server and vLLM's own processes live in the same memory."""
_LONG_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
}
_OWN_KV_STORE = ("--kv-transfer-config", "--kv-offloading", "--prefix-caching-hash-algo")
_STORES_PROMPT_ENDS = ("--prefix-match-unit",)
"""With it, vLLM offloads a prompt's end even past `max_offload_tokens`, or fails an assertion."""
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
    attention: AttentionChoice = "auto"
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
        return asked and not self.passes(_OWN_KV_STORE + _SEVERAL_MACHINES + _STORES_PROMPT_ENDS)

    @property
    def ranks(self) -> int:
        return _flag_count(self.extra_args, "--data-parallel-size") or 1

    def passes(self, flags: tuple[str, ...]) -> bool:
        return any(arg.replace("_", "-").startswith(flags) for arg in self.extra_args)


def flag_value(arguments: Sequence[str], flag: str) -> str | None:
    """The value that vLLM takes for a flag, which is its last. A flag given without one has "".

    One spelling of the name finds the others. A `--config` file is not read.
    """
    value = None
    for index, argument in enumerate(arguments):
        name, equals, attached = argument.partition("=")
        if _long_name(name) == _long_name(flag):
            following = arguments[index + 1] if index + 1 < len(arguments) else ""
            is_flag = re.match(r"-[-a-zA-Z]", following)  # which a negative number is not
            value = attached if equals or is_flag else following
    return value


def batch_size(arguments: Sequence[str]) -> int:
    return _flag_count(arguments, "--max-num-seqs") or USUAL_BATCH


def _flag_count(arguments: Sequence[str], flag: str) -> int:
    """0 for a value that is no number, which is left for vLLM to refuse."""
    value = flag_value(arguments, flag) or ""
    return int(value) if value.isdecimal() else 0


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
        "--gpu-memory-utilization": options.memory_share or (card and free_share(card)),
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
        # Unless this is set, a stop kills the engine at once, amid its writes to the disk.
        "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "5",
        **inherited_environment(),
        **options.environment,
        "VLLM_MAX_STOP_STRINGS": str(MOST_STOP_STRINGS),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONUNBUFFERED": "1",
    }
    # vLLM runs tools, such as ninja, that are installed beside it.
    merged["PATH"] = f"{Path(executable(options)).parent}{os.pathsep}{merged.get('PATH', '')}"
    # It listens on a private socket, and the hash seed would rename its offloaded blocks.
    return {k: v for k, v in merged.items() if k not in ("VLLM_API_KEY", "PYTHONHASHSEED")}


def spare_memory(options: VllmOptions, card: Card) -> int:
    """The RAM that will be free once vLLM has taken its share of the card."""
    if not card.unified_memory:
        return int(psutil.virtual_memory().available)
    share = options.memory_share or free_share(card)
    return max(card.free_bytes - int(share * card.total_bytes), 0)


def _long_name(flag: str) -> str:
    """In a dotted flag, what follows the first dot is a JSON key and keeps its underscores."""
    name, dot, key = flag.partition(".")
    return _LONG_NAMES.get(name, name.replace("_", "-")) + dot + key


def free_share(card: Card) -> float:
    """A desktop or another program may hold part of the card, and CUDA itself needs some."""
    free = (card.free_bytes - GIB) / card.total_bytes
    largest = _LARGEST_UNIFIED_SHARE if card.unified_memory else _LARGEST_SHARE
    return max(0.05, min(largest, int(free * 100) / 100))


def _reads_images(model_folder: Path) -> bool:
    config = model_folder / "config.json"
    return config.is_file() and "vision_config" in json.loads(config.read_bytes())
