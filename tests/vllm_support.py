"""How the tests run a real vLLM on the CPU. `.ci/install-vllm` installs it."""

import json
import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from cagserver.engines.vllm.launch import VllmOptions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPE = "float32"
"""Most processors lack bfloat16, and torch is several times slower at imitating it."""
KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4  # layers, K and V, KV heads, head size, float32
KV_BYTES = 12_288 * KV_BYTES_PER_TOKEN
MEMORY_SHARE = 0.1
EXTRA_ARGS = ("--enforce-eager",)
ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


def executable():
    """The path of `vllm`. Without one, the test is skipped."""
    default = Path(__file__).parents[1] / ".venv-vllm/bin/vllm"
    path = Path(os.environ.get("CAG_TEST_VLLM", default))
    if not path.is_file():
        pytest.skip(f"there is no vLLM at {path}: run .ci/install-vllm, or set CAG_TEST_VLLM")
    return str(path)


def shipped_wheel():
    """The release that we ship, which needs a GPU."""
    wheels = list(Path(__file__).parents[1].glob(".venv-vllm/shipped/*.whl"))
    if not wheels:
        pytest.skip("the pinned vLLM release is not downloaded: run .ci/install-vllm")
    return wheels[0]


def model_folder():
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))


def serve_environment():
    """The variables that make `cag serve` run this vLLM."""
    return ENVIRONMENT | {
        "CAG_ENGINE": "vllm",
        "CAG_MODEL": MODEL,
        "CAG_DTYPE": DTYPE,
        "CAG_KV_BYTES": str(KV_BYTES),
        "CAG_VLLM_COMMAND": executable(),
        "CAG_VLLM_MEMORY_SHARE": str(MEMORY_SHARE),
        "CAG_VLLM_ARGS": json.dumps(EXTRA_ARGS),
    }


def options(*extra_args, **changes):
    defaults = {
        "command": executable(),
        "dtype": DTYPE,
        "memory_share": MEMORY_SHARE,
        "kv_bytes": KV_BYTES,
        "extra_args": (*EXTRA_ARGS, *extra_args),
        "environment": ENVIRONMENT,
    }
    return VllmOptions(**defaults | changes)
