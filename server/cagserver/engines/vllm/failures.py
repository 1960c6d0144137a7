"""Turns the log of a vLLM that exited into one line with the cause and the fix."""

import re
from collections.abc import Sequence

_SMALLER = "Choose a smaller or quantised --model, or give vLLM more of the card."

_OUT_OF_MEMORY = r"OutOfMemoryError|CUDA out of memory"
_KILLED = "vLLM exited with status -9"

# In order: a cause is listed before the symptoms that it also prints.
_KNOWN = {
    r"error: (unrecognized arguments|argument )": "Correct the extra arguments for vLLM.",
    r"GatedRepoError|gated repo|401 Client Error": (
        "The model is gated: accept its licence on Hugging Face and set HF_TOKEN."
    ),
    r"driver on your system is too old|CUDA driver version is insufficient": (
        "Update the NVIDIA driver."
    ),
    r"compiled with an unsupported toolchain|forward compatibility was attempted": (
        "The NVIDIA driver is too old for one of vLLM's kernels: update it to 595 or later."
    ),
    r"GLIBC_[\d.]+' not found": "vLLM needs glibc 2.31 or later: use a newer Linux, or the image.",
    r"Failed to infer device type|Found no NVIDIA driver|No CUDA GPUs|ImportError: libcuda": (
        "vLLM sees no GPU: install the NVIDIA driver (in Docker, pass --gpus all), "
        "or use --engine embedded."
    ),
    r"less than desired \w+ memory utilization": (
        "Too little memory is free: stop the other programs that hold it, "
        "or lower vLLM's memory share."
    ),
    rf"{_OUT_OF_MEMORY}|No available memory for the cache|Cannot auto-fit": (
        f"The model does not fit in memory. {_SMALLER}"
    ),
    r"larger than the available KV cache": f"The window does not fit in memory. {_SMALLER}",
    r"Insufficient space in /dev/shm|Pre-faulting the mapping failed": (
        "Enlarge /dev/shm (in Docker, with shm_size)."
    ),
    r"Bfloat16 is only supported": "This card needs the dtype float16.",
    r"are not supported for now": "This vLLM does not know the model: choose another --model.",
    r"No space left on device": "Free some disk space.",
}
_EXCEPTION = re.compile(r"\b\w+(Error|Exception): .+")
_LOG_TAGS = re.compile(r"^(\(.*?\) )?([A-Z]+ [\d-]+ [\d:]+ \[.*?\] )?\s*")


def explain(log: Sequence[str]) -> str:
    for pattern, fix in _KNOWN.items():
        for line in reversed(log):
            if re.search(pattern, line):
                return f"{fix} It said: {_shorten(line)}"
    if _KILLED in log:
        return "It was killed, perhaps by the system for lack of memory."
    # The outer exceptions only say that a subprocess failed, so the first one is the cause.
    cause = next((found[0] for line in log if (found := _EXCEPTION.search(line))), None)
    return f"It said: {_shorten(cause or (log[-1] if log else 'nothing'))}"


def may_be_plugin(log: Sequence[str]) -> bool:
    """Of the known causes, our attention has a part only in the memory that is used."""
    text = "\n".join(log)
    known = _KILLED in log or re.search("|".join(_KNOWN), text)
    return not known or bool(re.search(_OUT_OF_MEMORY, text))


def names_offload(failure: str, log: Sequence[str]) -> bool:
    tracebacks = (line for line in log if re.search(r'File "|Error: ', line))
    return any("offload" in text.lower() for text in (failure, *tracebacks))


def _shorten(line: str) -> str:
    text = _LOG_TAGS.sub("", line)
    return text if len(text) <= 240 else text[:240] + "..."
