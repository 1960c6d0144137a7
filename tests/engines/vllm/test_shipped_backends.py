"""The plugin under the GPU backends of the vLLM that we ship, in Triton's interpreter."""

import json
import os
import subprocess
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import vllm_support
from cagserver.engines.vllm import attention

CASES = {
    "FlashAttention": ("FLASH_ATTN", "auto", "LBNHC"),
    "FlashAttention with fp8 queries": ("FLASH_ATTN", "fp8", "BLHNC"),
    "FlashInfer with fp8": ("FLASHINFER", "fp8", "LBNHC"),
    "Triton": ("TRITON_ATTN", "auto", "LHBNC"),
}
BROKEN = ("FLASH_ATTN", "auto", "LBHNC", "our kernel forgets the prefix")


@pytest.fixture(scope="module")
def seen(tmp_path_factory, tiny_folder):
    triton = find_spec("triton") or pytest.skip("needs Triton")
    folder = tmp_path_factory.mktemp("shipped")
    with zipfile.ZipFile(vllm_support.shipped_wheel()) as wheel:
        wheel.extractall(folder, [n for n in wheel.namelist() if n.endswith((".py", "METADATA"))])
    (folder / "triton").symlink_to(Path(triton.origin).parent)
    # With no visible card, vLLM takes Triton's driver on trust.
    variables = {"PYTHONPATH": str(folder), "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    python = Path(vllm_support.executable()).with_name("python")
    cases = json.dumps([*CASES.values(), BROKEN])
    printed = subprocess.check_output(
        [python, Path(__file__).with_name("shipped") / "drive.py", tiny_folder, cases],
        env=attention.with_plugin(os.environ | variables, folder / "plugin"),
    )
    return dict(zip([*CASES, "broken"], json.loads(printed.splitlines()[-1]), strict=True))


@pytest.mark.parametrize("case", [*CASES, "broken"])
def test_every_layer_gives_each_request_its_own_attention(seen, case):
    for name, step in seen[case]["steps"].items():
        assert all(error < 0.002 for error in step["errors"]), (name, step)


@pytest.mark.parametrize("case", CASES)
def test_each_prefix_is_read_once_in_the_full_layer_alone(seen, case):
    shared = {name: step["shared"] for name, step in seen[case]["steps"].items()}
    older_version, second_tenant, first_tenant = 13 * 16, 18 * 16, 24 * 16
    assert shared == {
        "questions": [[older_version, second_tenant, first_tenant]],
        "replay": [[older_version, second_tenant, first_tenant]],
        "stale replay": [[second_tenant]],
        "alone": [],
    }
    in_use = attention.in_use(attention.read_reports(seen[case]["reports"]), attached=True)
    assert in_use.kind == "shared"
    assert "sliding windows" in in_use.detail


def test_a_wrong_kernel_is_found_out_and_never_serves(seen):
    assert not any(step["shared"] for step in seen["broken"]["steps"].values())
    in_use = attention.in_use(attention.read_reports(seen["broken"]["reports"]), attached=True)
    assert (in_use.kind, in_use.is_fallback) == ("stock", True)
    assert "attention is off by" in in_use.detail
