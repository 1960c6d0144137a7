"""Shared-prefix attention inside vLLM. All of this runs in vLLM's processes.

It needs only `kernels/` and what vLLM itself depends on. `backends.py` is where a step enters.
"""

import os

NAME = "cagserver_attention"
VARIABLE = "CAGSERVER_ATTENTION"
"""`shared` turns the plugin on. `plain` does too, with the slow twins in the kernels' place."""
_BACKENDS = {"0.36": ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"), "0.32": ("CPU_ATTN",)}
"""Those that we extend, by release. Another release may give the same fields another meaning."""


def register() -> None:
    """vLLM calls this in each of its processes."""
    if os.environ.get(VARIABLE) not in ("shared", "plain"):
        return
    from vllm import __version__ as version

    from cagserver.engines.vllm.plugin import reports

    reports.serve()
    names = _BACKENDS.get(".".join(version.split(".")[:2]))
    if names is None:
        reports.publish("failed", f"we support vLLM 0.36, and this is {version}")
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # In the stock backends' places, so that vLLM still chooses the one that suits the card.
    for name in names:
        register_backend(AttentionBackendEnum[name], f"{__name__}.backends.{name}")
    reports.publish("loaded", f"no layer runs on a backend that we extend ({', '.join(names)})")
