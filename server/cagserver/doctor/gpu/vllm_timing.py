"""vLLM on the same shapes with random weights. It runs in a process of its own."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

from cagserver.doctor.gpu.models import QUESTION_TOKENS, Scale

_MARK = "vllm:"
"""Tells our lines from vLLM's log."""


def time_vllm(scale: Scale, name: str, seconds: float) -> None:
    print(f"\nvLLM, {name}'s shape, bfloat16")
    with subprocess.Popen(
        [sys.executable, "-m", __name__, name, *(["--tiny"] if scale.tiny else [])],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"VLLM_NO_USAGE_STATS": "1"},
        start_new_session=True,
    ) as process:
        try:
            process.communicate(timeout=max(1, seconds))
        except subprocess.TimeoutExpired:
            print("Its time ran out.")
        finally:
            # Even if it has ended: a worker that it left would hold the pipe, and the card.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        lines = process.communicate()[0].splitlines()
    print(*(line.removeprefix(_MARK) for line in lines if line.startswith(_MARK)), sep="\n")
    if process.returncode > 0:
        print("It failed:", *lines[-5:], sep="\n")


def _print_times(scale: Scale, name: str) -> None:
    from vllm import LLM

    config = scale.config(name)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        server = LLM(
            folder,
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enable_prefix_caching=True,
            enforce_eager=scale.tiny,
            max_model_len=scale.prefixes[-1] + 256,
            max_num_seqs=scale.requests[-1],
        )
        print(f"{_MARK}{'prefix':>7}{'requests':>9}{'step ms':>9}{'tokens/s':>9}", flush=True)
        for length in scale.prefixes:
            prefix = random.choices(range(config.vocab_size), k=length)
            prefill = _seconds(server, prefix, 1, 1)
            for requests in scale.requests:
                _seconds(server, prefix, requests, 2)
                short, long = (_seconds(server, prefix, requests, 1 + n) for n in (0, scale.steps))
                step = (long - short) / scale.steps
                row = f"{length:7,}{requests:9}{step * 1e3:9.2f}{requests / step:9,.0f}"
                print(_MARK + row, flush=True)
            print(f"{_MARK}{length:7,} tokens were prefilled in {prefill:.2f} s.", flush=True)


def _seconds(server: Any, prefix: list[int], requests: int, tokens: int) -> float:
    from vllm import SamplingParams

    prompts = [
        {"prompt_token_ids": prefix + random.choices(prefix, k=QUESTION_TOKENS)}
        for _ in range(requests)
    ]
    how = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    server.generate(prompts, how, use_tqdm=False)
    return time.perf_counter() - start


if __name__ == "__main__":
    _print_times(Scale.of(tiny="--tiny" in sys.argv), sys.argv[1])
