"""Real architectures with random weights, and the sizes at which they are tried."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM

from cagserver.engines.embedded.attention.kernels import PLAIN, Kernels
from cagserver.engines.embedded.engine import EmbeddedEngine
from cagserver.kernels.gpu.graphs import run_again

_COMMON: dict[str, Any] = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
}
_SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-4B": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": 151_936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
    },
    "Llama-3.1-8B": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
}
_TOY: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,
}
NAMES = list(_SHAPES)
QUESTION_TOKENS = 32


@dataclass(frozen=True)
class Scale:
    tiny: bool
    device: torch.device
    prefixes: tuple[int, ...]
    requests: tuple[int, ...]
    steps: int
    """Decode steps in each timing."""

    @classmethod
    def of(cls, *, tiny: bool) -> "Scale":
        if tiny:
            return cls(tiny, torch.device("cpu"), (100, 1200), (1, 4), 8)
        return cls(tiny, torch.device("cuda", 0), (8000, 32_000, 100_000), (1, 16, 64), 40)

    @property
    def kernels(self) -> list[Kernels] | None:
        """None for the device's own."""
        return [replace(PLAIN, capture=run_again)] if self.tiny else None

    def config(self, name: str) -> Any:
        return AutoConfig.for_model(**_COMMON | _SHAPES[name] | (_TOY if self.tiny else {}))

    def model(self, name: str) -> Any:
        """The same weights each time."""
        torch.manual_seed(0)
        with self.device:
            model = AutoModelForCausalLM.from_config(self.config(name), dtype=torch.bfloat16)
        # Norms start as ones, which would hide their being mixed up.
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.data += 0.1 * torch.randn_like(weight)
        return model.eval().requires_grad_(False)

    def engine(self, model: Any, **options: Any) -> EmbeddedEngine:
        words = {f" {token}": token for token in range(model.config.vocab_size)}
        tokenizer = Tokenizer(models.WordLevel(words, " 0"))
        tokenizer.decoder = decoders.Fuse()
        return EmbeddedEngine(model, tokenizer, kernels=self.kernels, **options)
