"""The model families that have a fast path, as data that every fast path reads.

They are Llama and its close relatives: RMS norms, rotary positions and a gated feed-forward layer,
in modules with Llama's names. A family states only how it differs.
"""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Family:
    head_norms: bool = False
    """Each head of queries and keys is normed before it is rotated."""
    has_experts: bool = False
    rotating_layers: str | None = None
    """The config's list of which layers have rotary positions. Without one, all do."""


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(head_norms=True),
    "qwen3_moe": Family(head_norms=True, has_experts=True),
    "smollm3": Family(rotating_layers="no_rope_layers"),  # where, despite the name, 1 means rope
}


@dataclass(frozen=True)
class Architecture:
    width: int
    inner: int
    vocabulary: int
    query_heads: int
    heads: int
    head_size: int
    epsilon: float
    rotates: tuple[bool, ...]
    """For each layer."""
    head_norms: bool
    has_experts: bool

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """None for a model that only transformers' own code can run."""
        family = FAMILIES.get(config.model_type)
        if not family or config.hidden_act != "silu":
            return None
        if getattr(config, "quantization_config", None) is not None:
            return None
        layers, query_heads = config.num_hidden_layers, config.num_attention_heads
        rotates = getattr(config, family.rotating_layers) if family.rotating_layers else None
        return cls(
            config.hidden_size,
            config.intermediate_size,
            config.vocab_size,
            query_heads,
            config.num_key_value_heads,
            getattr(config, "head_dim", None) or config.hidden_size // query_heads,
            config.rms_norm_eps,
            tuple(map(bool, rotates[:layers])) if rotates else (True,) * layers,
            family.head_norms,
            family.has_experts,
        )

    @property
    def layers(self) -> int:
        return len(self.rotates)

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.query_heads // self.heads

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def attended_width(self) -> int:
        return self.query_heads * self.head_size

    @property
    def qkv_width(self) -> int:
        return (self.query_heads + 2 * self.heads) * self.head_size
