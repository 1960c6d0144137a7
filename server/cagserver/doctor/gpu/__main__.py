import argparse
import asyncio
import gc
import importlib.util
import logging
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial

import torch
import transformers

from cagserver.doctor.gpu.exactness import check_logits
from cagserver.doctor.gpu.limits import Machine
from cagserver.doctor.gpu.models import NAMES, Scale
from cagserver.doctor.gpu.paged_timing import time_paged
from cagserver.doctor.gpu.timing import time_model
from cagserver.doctor.gpu.vllm_timing import time_vllm

_MOST_SECONDS = 440


def main() -> int:
    deadline = time.monotonic() + _MOST_SECONDS
    parser = argparse.ArgumentParser(
        "scripts/gpu-check",
        description="Check and time the embedded engine on this GPU, with random weights.",
        epilog="With --vllm, it checks the real server on vLLM instead.",
    )
    parser.add_argument("--tiny", action="store_true", help="run at toy size, without a GPU")
    parser.add_argument("--paged", action="store_true", help="only the step over paged KV")
    options = parser.parse_args()
    scale = Scale.of(tiny=options.tiny)
    if not scale.tiny and not torch.cuda.is_available():
        parser.exit(2, "torch sees no CUDA card. Run with --tiny to try the same code without.\n")
    logging.basicConfig(stream=sys.stdout, format="%(levelname)s: %(message)s")
    card = "CPU at toy size" if scale.tiny else torch.cuda.get_device_name(scale.device)
    machine = Machine.measure(torch.bfloat16, scale.device, 256 if scale.tiny else 8192)
    print(f"{card}: {machine}. torch {torch.__version__}, transformers {transformers.__version__}.")
    names = [] if options.paged else NAMES
    passed = [_passes(partial(_try_model, scale, name, machine)) for name in names]
    passed.append(_passes(partial(time_paged, scale, NAMES[0])))
    if names and importlib.util.find_spec("vllm"):
        _free_memory()
        time_vllm(scale, NAMES[0], deadline - time.monotonic())
    elif names:
        print("\nvLLM is not installed, so its engine was not timed.")
    print("PASSED" if all(passed) else "FAILED")
    return 0 if all(passed) else 1


def _passes(check: Callable[[], bool]) -> bool:
    try:
        _free_memory()
        return check()
    except Exception:
        traceback.print_exc(file=sys.stdout)
        return False


def _try_model(scale: Scale, name: str, machine: Machine) -> bool:
    print(f"\n{name}'s shape, bfloat16")
    sound = asyncio.run(check_logits(scale, name))
    _free_memory()
    asyncio.run(time_model(scale, name, machine))
    return sound


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    sys.exit(main())
