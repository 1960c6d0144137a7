"""vLLM's own backends, extended: a builder also plans the step, and a layer follows that plan.

All else is inherited, so a layer or a step without a plan runs exactly as in stock vLLM.
"""

# vLLM is not installed where types are checked, and the base classes are chosen as it runs.
# mypy: disable-error-code="misc"

import pkgutil
from functools import cache, cached_property
from typing import Any

from torch import Tensor
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from cagserver.engines.vllm.plugin.selection import select_layers
from cagserver.engines.vllm.plugin.sharing import Plan, Sharing


@cache
def __getattr__(name: str) -> type:
    """vLLM asks for a backend by name. Each is imported only then, as some need a card."""
    if name not in AttentionBackendEnum.__members__:
        raise AttributeError(name)
    stock = pkgutil.resolve_name(AttentionBackendEnum[name].value)
    builder = type("SharedPrefixBuilder", (_Builder, stock.get_builder_cls()), {})
    impl = type("SharedPrefixImpl", (_Impl, stock.get_impl_cls()), {})
    members = {
        "__module__": __name__,
        "get_builder_cls": staticmethod(lambda: builder),
        "get_impl_cls": staticmethod(lambda: impl),
    }
    return type(name, (stock,), members)


class _Builder:
    """vLLM has one for each group of layers alike, and calls it before every step and replay."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # With these, vLLM would patch the last step's metadata, and leave its plan in place.
        self.supports_update_block_table = self.supports_draft_decode_metadata_update = False
        self._capturing = False

    @cached_property
    def _sharing(self) -> Sharing | None:
        """Not before the first step, as the layers have no KV until then."""
        if _Builder not in type(self).__bases__:
            return None  # vLLM has extended us in turn, for chunked or cross attention
        sharing, layers = select_layers(self, super().build)
        for layer in layers:
            layer.impl.sharing = sharing
        return sharing

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        # Both, always: we cannot tell whose graph vLLM is about to replay.
        sharing, step = self._sharing, common_attn_metadata
        metadata = super().build(common_prefix_len, step, fast_build)
        metadata.shared_plan = sharing and sharing.plan_if_faster(step, self._capturing)
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        self._capturing = True
        try:
            return super().build_for_cudagraph_capture(common_attn_metadata)
        finally:
            self._capturing = False


class _Impl:
    """One layer's attention."""

    sharing: Sharing | None = None

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
        **options: Any,
    ) -> Any:
        plan: Plan | None = getattr(attn_metadata, "shared_plan", None)
        # A scale asks for quantised results, which only vLLM's kernels write.
        if self.sharing and plan and output_scale is None:
            self.sharing.attend(layer, query, key, value, kv_cache, plan, output)
            return output
        return super().forward(
            layer, query, key, value, kv_cache, attn_metadata, output,
            output_scale, output_block_scale, **options,
        )  # fmt: skip

    def do_kv_cache_update(self, *arguments: Any, **options: Any) -> None:
        if not (self.sharing and self.sharing.stores_kv):
            super().do_kv_cache_update(*arguments, **options)
