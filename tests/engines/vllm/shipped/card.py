"""Lets the shipped vLLM's GPU backends load on a CPU. Only what is binary gets a stand-in.

Those are FlashAttention's and FlashInfer's kernels, for which plain torch stands. Triton's run in
its interpreter, and a CUDA graph is its twin.
"""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class AdaPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(8, 9)

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        return ".".join(selected_backend.get_class().full_cls_name())


def attend(query, keys, values, scale, window=None):
    """The last rows of one sequence, [rows, heads, size], over all of its KV."""
    group = query.shape[1] // keys.shape[1]
    keys, values = (part.float().repeat_interleave(group, 1) for part in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys) * scale
    behind = torch.arange(len(keys) - len(query), len(keys))[:, None] - torch.arange(len(keys))
    scores.masked_fill_((behind < 0) | (behind >= (window or len(keys))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def attend_paged(query, keys, values, out, starts, lengths, pages, scale, window_left):
    for request, length in enumerate(lengths.tolist()):
        rows = slice(starts[request], starts[request + 1])
        if length:
            own = pages[request][: -(-length // keys.shape[1])].long()
            kv = (part[own].flatten(0, 1)[:length] for part in (keys, values))
            out[rows] = attend(query[rows], *kv, scale, window_left + 1)


def flash_attention(*, q, k, v, out, window_size, **given):
    q, k, v = (
        part.float() * given[f"{name}_descale"][0, 0] if part.itemsize == 1 else part
        for name, part in zip("qkv", (q, k, v), strict=True)
    )
    names = "cu_seqlens_q", "seqused_k", "block_table", "softmax_scale"
    attend_paged(q, k, v, out, *(given[name] for name in names), window_size[0])


def store(key, value, keys, values, slots, dtype, key_scale, value_scale):
    real, size = slots >= 0, keys.shape[1]
    for new, cache, scale in ((key, keys, key_scale), (value, values, value_scale)):
        if dtype.startswith("fp8"):
            new = (new / scale).to(torch.float8_e4m3fn).view(cache.dtype)
        cache[slots[real] // size, slots[real] % size] = new[: len(slots)][real]


class FlashInferWrapper:
    is_cuda_graph_enabled = False

    def __init__(self, workspace, layout, **_):
        assert layout == "NHD"

    def plan(self, *, sm_scale, window_left, logits_soft_cap, seq_lens, causal=True, **given):
        self._sm_scale, self._window_left, self._causal = sm_scale, window_left, causal
        self._logits_soft_cap, self._lengths = logits_soft_cap or 0.0, seq_lens
        self._starts = given.get("qo_indptr", range(len(seq_lens) + 1))
        bounds = given.get("indptr", given.get("paged_kv_indptr")).long()
        pages = given.get("indices", given.get("paged_kv_indices"))
        self._pages = pages.clone().tensor_split(bounds)[1:]

    def run(self, query, kv, *, k_scale, v_scale, out, **_):
        keys, values = kv[0].float() * k_scale, kv[1].float() * v_scale
        where = self._starts, self._lengths, self._pages
        attend_paged(query, keys, values, out, *where, self._sm_scale, self._window_left)


def install():
    vllm.platforms._current_platform = AdaPlatform()
    torch.cuda.Event = MagicMock()
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(
        multi_processor_count=2, major=8, minor=9
    )
    for name in ("", ".decode", ".prefill", ".utils"):
        sys.modules[f"flashinfer{name}"] = MagicMock(
            __spec__=MagicMock(),
            BatchDecodeWithPagedKVCacheWrapper=FlashInferWrapper,
            BatchPrefillWithPagedKVCacheWrapper=FlashInferWrapper,
            BatchAttentionWithAttentionSinkWrapper=type("Unused", (), {}),
            get_seq_lens=lambda bounds, last, size: (bounds.diff() - 1).clamp(min=0) * size + last,
        )
    torch.ops._C_cache_ops.reshape_and_cache_flash = store

    from vllm.v1.attention.backends import flash_attn, flashinfer

    from cagserver.kernels.gpu import graphs

    graphs.CudaGraphs = lambda device: graphs.run_again
    flash_attn._FA4_DENSE_ATTENTION_KERNEL = flash_attention
    flash_attn.reshape_and_cache_flash = store
    flash_attn.get_flash_attn_version = lambda **_: 2
    flash_attn.flash_attn_supports_kv_cache_dtype = lambda *_, **__: True  # as on Hopper
    flashinfer.get_device_sm_count = lambda device: 2
    flashinfer.get_trtllm_gen_multi_ctas_kv_counter_bytes = lambda *_: 0
    flashinfer._get_multi_ctas_kv_counter_buffer = lambda *_: None
    flashinfer.can_use_trtllm_attention = flashinfer.use_trtllm_attention = lambda *_, **__: False
    flashinfer.pin_host_range_buf = lambda size: None
