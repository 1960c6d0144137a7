"""Compiles the Triton kernels for cards that are not here, and prints what each takes of its card.

    python tests/kernels/offline.py [--cards 86 90] [--sizes 128] [--kv fp8] [--pages 16]

The kernels are launched by the product's own code on tensors without contents, so they are
specialised as on a card. The exit status is 1 if one would not fit, or would be compiled twice.
"""

import argparse
import io
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager, redirect_stdout
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from cagserver.kernels.gpu import attention, rowwise
from cagserver.kernels.gpu.tiles import Gpu
from cagserver.kernels.plan import FIELDS, PagedKv, Pass, Runs
from cagserver.kernels.rowwise import Norm

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512
HEADER = (
    "card size   kv page  rows keys warps stages copied  shared KB  registers  spilled  in loop"
)
STACKED_ROWS = (16, 64, 128, 256, 1024)
"""Between them, they get every tile."""


@contextmanager
def launches_on(card):
    """Yields a list of the kernels that launches compile, each with what `ptxas -v` said."""
    target, kernels, run = GPUTarget("cuda", card, 32), [], triton.JITFunction.run
    triton.knobs.compilation.always_compile = triton.knobs.nvidia.dump_ptxas_log = True
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: card,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )

    def compile_only(function, *arguments, **options):
        with redirect_stdout(io.StringIO()) as log:
            kernel = run(function, *arguments, **options | {"warmup": True})
        if log.getvalue():
            kernels.append((kernel, log.getvalue()))

    with patch.object(triton.JITFunction, "run", compile_only):
        yield kernels


def launch(card, size, kv, page, rows, pages=1000):
    """Both passes and their merge. A page of 0 is a lone one, as the embedded engine has."""
    heads, group = 8, 4
    with torch.device("meta"):
        shape = (heads, pages, page, 2 * size) if page else (heads, 1, 9999, 2 * size)
        cache = torch.empty(shape, dtype=torch.uint8 if kv == "fp8" else torch.bfloat16)
        cache = cache.transpose(0, 1)
        scales = (torch.empty(1).expand(heads),) * 2 if kv == "fp8" else None
        table = torch.empty(9999, dtype=torch.int32 if page else torch.int64)
        entries = torch.empty(rows, FIELDS, dtype=torch.int64)
        queries = torch.empty(rows, heads * group, size, dtype=torch.bfloat16)
    both = Pass(PagedKv(*cache.chunk(2, -1), scales), Runs(table, entries, rows, 9999))
    attention.attend(Gpu(100, divmod(card, 10)), queries, both, both, 0.1, queries)


def launch_rowwise(size):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    rowwise.add_and_norm(empty(3, 2560), empty(3, 2560), Norm(empty(2560), 1e-6))
    rowwise.rotate(empty(3, 40, size), empty(3, 1, size), empty(3, 1, size), empty(40, size), 1e-6)
    rowwise.gate(empty(3, 2 * 9728))


def spills_in_loops(kernel):
    """The most loads and stores of spilled registers in any one loop over keys."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    code = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4,5})\*/ +(.*);", listing)}
    loops = {}
    for at, text in code.items():
        if (jump := re.search(r"BRA.* 0x(\w+)", text)) and int(jump[1], 16) < at:
            body = " ".join(code.get(place, "") for place in range(int(jump[1], 16), at, 16))
            if "MMA" in body and not any(int(jump[1], 16) < inner < at for inner in loops):
                loops[at] = len(re.findall(r"\b(LDL|STL)\b", body))
    return max(loops.values())


def constant(kernel, name):
    return kernel.src.constants[(kernel.src.fn.arg_names.index(name),)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cards", nargs="+", type=int, default=list(SHARED_KB))
    parser.add_argument("--sizes", nargs="+", type=int, default=[64, 128, 256])
    parser.add_argument("--kv", nargs="+", default=["bf16", "fp8"])
    parser.add_argument("--pages", nargs="+", type=int, default=[16, 128], help="0: a lone page")
    parser.add_argument("--rows", nargs="+", type=int, default=STACKED_ROWS)
    options, all_fit = parser.parse_args(), True
    print(HEADER)
    for card, size, kv, page in product(options.cards, options.sizes, options.kv, options.pages):
        with launches_on(card) as kernels:
            launch_rowwise(size)
            for stacked in options.rows:
                launch(card, size, kv, page, stacked // 4)
            checked = len(kernels)
            # Sizes vary after the check at start-up, and 32 bits do not span this cache's heads.
            launch(card, size, kv, page, options.rows[0] // 4 - 1, pages=(1 << 31) // size)
        if len(kernels) > checked:
            sys.exit("Another size of batch or cache compiled another kernel.")
        for kernel, log in kernels:
            if kernel.name != "_attend":
                continue
            needs, registers = kernel.metadata, re.search(r"Used (\d+) registers", log)[1]
            spilled = re.search(r"(\d+) bytes spill stores", log)[1]
            fits = needs.shared <= SHARED_KB[card] * 1024
            fits &= (needs.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS
            all_fit &= fits
            rows, keys, copied = (constant(kernel, name) for name in ("ROWS", "KEYS", "COPIED"))
            print(
                f"{card:4}{size:5}{kv:>5}{page:5}{rows:6}{keys:5}{needs.num_warps:6}"
                f"{needs.num_stages:7}{'yes' if copied else 'no':>7}{needs.shared / 1024:11.1f}"
                f"{registers:>11}{spilled:>9}{spills_in_loops(kernel):9}"
                f"  {'ok' if fits else 'TOO LARGE'}",
                flush=True,
            )
    return 0 if all_fit else 1


if __name__ == "__main__":
    sys.exit(main())
