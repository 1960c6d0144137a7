"""Which layers take shared attention. The others keep vLLM's own, and the reason is reported."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger

from cagserver.engines.vllm.plugin import VARIABLE, reports
from cagserver.engines.vllm.plugin.selfcheck import check
from cagserver.engines.vllm.plugin.sharing import CpuSharing, Sharing
from cagserver.kernels import plain
from cagserver.kernels.gpu.graphs import Capture, CudaGraphs
from cagserver.kernels.gpu.tiles import Gpu
from cagserver.kernels.grouping import Grouping
from cagserver.kernels.plan import Attend

_UNQUANTISED = ("auto", "float16", "bfloat16")
_log = init_logger(f"vllm.{__name__}")  # vLLM prints only its own loggers


class UnsuitedError(Exception):
    """We have no kernel for this, which is no fault."""


def select_layers(
    builder: Any, build_stock: Callable[..., Any]
) -> tuple[Sharing | None, list[Any]]:
    """Of one builder's layers, those that we serve, once they have passed their check."""
    known, layers = builder.vllm_config.compilation_config.static_forward_context, []
    for layer in (known[name] for name in builder.layer_names):
        layer.impl.sharing = None
        if reason := _why_not(layer, builder):
            reports.publish("stock", reason)
        else:
            layers.append(layer)
    if not layers:
        return None, []
    try:
        sharing = _new_sharing(builder, layers[0])
        check(sharing, layers[0], builder.vllm_config, build_stock, capture_for(builder))
    except UnsuitedError as reason:
        reports.publish("stock", str(reason))
    except Exception as error:
        _log.exception("Shared attention failed its check, so these layers keep vLLM's own.")
        reports.publish("failed", f"it failed its check: {error}".partition("\n")[0][:200])
    else:
        _log.info("Shared attention agreed with vLLM's own, and serves %d layers.", len(layers))
        reports.publish("shared")
        return sharing, layers
    return None, []


def _why_not(layer: Any, builder: Any) -> str | None:
    impl, config, cache = layer.impl, builder.vllm_config, layer.kv_cache
    page = layer.num_kv_heads, builder.kv_cache_spec.block_size, 2 * layer.head_size
    quantised = impl.kv_cache_dtype not in _UNQUANTISED
    features = {
        "attention that is not causal": layer.attn_type != "decoder"
        or config.attention_config.use_non_causal
        or config.model_config.is_mm_prefix_lm,
        "sliding windows": layer.sliding_window is not None
        or config.model_config.rswa_window is not None
        or getattr(impl, "chunk_lookback", -1) >= 0,
        "attention sinks": impl.sinks is not None,
        "soft caps": bool(impl.logits_soft_cap),
        "ALiBi": impl.alibi_slopes is not None,
        "context parallelism": impl.total_cp_world_size > 1,
        "batch invariance": envs.VLLM_BATCH_INVARIANT,
        f"KV in {impl.kv_cache_dtype}": quantised
        and (impl.kv_cache_dtype not in ("fp8", "fp8_e4m3") or _is_cpu_backend(layer)),
        "this layout of KV": tuple(cache.shape[1:]) != page or cache.stride(-1) != 1,
        # The reading layer may be in another group, which would not know our order of keys.
        "layers that share KV, on a CPU": _is_cpu_backend(layer)
        and any(
            getattr(other, "kv_sharing_target_layer_name", None)
            for other in config.compilation_config.static_forward_context.values()
        ),
    }
    return next((f"it does not cover {name}" for name, used in features.items() if used), None)


def _is_cpu_backend(layer: Any) -> bool:
    return bool(layer.attn_backend.get_name() == "CPU_ATTN")


def _new_sharing(builder: Any, layer: Any) -> Sharing:
    config, page_size = builder.vllm_config, builder.kv_cache_spec.block_size
    graph_rows = config.compilation_config.max_cudagraph_capture_size or 0
    rows = max(config.scheduler_config.max_num_batched_tokens, graph_rows)
    pages = -(-config.model_config.max_model_len // page_size)
    attend, group = _kernel(layer, page_size), layer.num_heads // layer.num_kv_heads
    grouping = Grouping(page_size, rows, pages, builder.device)
    if _is_cpu_backend(layer):
        return CpuSharing(attend, grouping, group, page_size)
    return Sharing(attend, grouping, group)


def _kernel(layer: Any, page_size: int) -> Attend:
    """Each device's compiler is imported only where it is used."""
    if os.environ[VARIABLE] == "plain":
        return plain.attend
    if _is_cpu_backend(layer):
        from cagserver.kernels.cpu.attention import CpuAttention, why_not

        if page_size.bit_count() != 1:
            raise UnsuitedError(f"the kernel takes no blocks of {page_size} tokens")
        if reason := why_not(layer.dtype, layer.head_size):
            raise UnsuitedError(reason)
        return CpuAttention()
    from cagserver.kernels.gpu import attention

    if torch.version.hip or torch.xpu.is_available():
        raise UnsuitedError("the kernels are made for NVIDIA's cards")
    gpu = Gpu.of(layer.kv_cache.device)
    if reason := attention.why_not(gpu, layer.dtype, layer.head_size):
        raise UnsuitedError(reason)
    return partial(attention.attend, gpu)


def capture_for(builder: Any) -> Capture | None:
    graphs = builder.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return CudaGraphs(builder.device) if graphs else None
