"""What rounding KV to fp8 does to right answers: python benchmarks/kv_rounding.py DATA OUT

It needs no engine, so it runs where vLLM has no fp8 KV, as on a CPU without AVX-512. The model
computes in float32 on cagserver's own prompt. Before attention, queries, keys and values are
rounded to bfloat16 or to e4m3 at a scale of 1, as vLLM does on Hopper (older cards leave
queries alone). No passages are repeated beside the question, so every answer comes from
the rounded corpus.

DATA and OUT are as for kv_dtype.py, which asks the same through real servers.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from graded import ANSWER_TOKENS, Answers, draw, parser, worded
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from cagserver.models import files
from cagserver.prompt import ChatTemplate
from cagserver.prompt.conversation import Message
from cagserver.prompt.framing import DEFAULT_INSTRUCTIONS, system_text
from retrieval import read_set

DTYPES = {"model": torch.bfloat16, "fp8": torch.float8_e4m3fn}
CORPUS = -1
"""The owner of the tokens that every question sees."""
CHUNK = 1024
QUESTIONS_AT_ONCE = 20


class RoundedKv:
    """One flat cache. A token sees those before it that are the corpus's or its own question's."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.owners = torch.empty(0, dtype=torch.long)
        self._layers: dict[int, torch.Tensor] = {}  # [K and V, KV heads, tokens, head size]
        self._mask = torch.empty(0)

    def admit(self, owners: torch.Tensor) -> None:
        self.owners = torch.cat([self.owners, owners])
        visible = (self.owners == CORPUS) | (self.owners == owners[:, None])
        self._mask = torch.where(visible.tril(len(self.owners) - len(owners)), 0, -torch.inf)

    def forget_questions(self) -> None:
        self.owners = self.owners[self.owners == CORPUS]

    def attend(
        self, layer: Any, query: Any, key: Any, value: Any, _mask: Any, scaling: float, **_: Any
    ) -> tuple[torch.Tensor, None]:
        new = self._round(torch.cat([key, value]))
        old = self._layers.get(layer.layer_idx, new)[:, :, : len(self.owners) - key.shape[2]]
        kv = self._layers[layer.layer_idx] = torch.cat([old, new], 2)
        query, keys, values = self._round(query).float(), kv[:1].float(), kv[1:].float()
        output = torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, self._mask, scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2), None

    def _round(self, values: torch.Tensor) -> torch.Tensor:
        """Held in bfloat16, which has every e4m3 value."""
        largest = torch.finfo(self.dtype).max
        return values.clamp(-largest, largest).to(self.dtype).to(torch.bfloat16)


def load(folder: Path) -> Any:
    """Weights stay in 16 bits, and are widened a slice at a time: half the memory of float32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if "sliding_attention" in getattr(model.config, "layer_types", ()):
        sys.exit("This benchmark has no sliding windows. Choose another model.")

    def widened(layer: torch.nn.Linear) -> Any:
        def forward(x: torch.Tensor) -> torch.Tensor:
            slices = layer.weight.split(max(1, 2**21 // layer.in_features))
            y = torch.cat([x @ part.float().T for part in slices], -1)
            return y if layer.bias is None else y + layer.bias

        return forward

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = widened(module)
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.float())
    return model


def read(model: Any, kv: RoundedKv, rows: Sequence[tuple[int, int, int]]) -> torch.Tensor:
    """Rows are (owner, position, token). Returns their hidden states."""
    states = []
    for chunk in torch.tensor(rows).split(CHUNK):
        owners, positions, tokens = chunk.T
        kv.admit(owners)
        output = model.model(tokens[None], position_ids=positions[None], use_cache=False)
        states.append(output.last_hidden_state[0])
    return torch.cat(states)


def answer(model: Any, kv: RoundedKv, suffixes: list[list[int]]) -> Iterator[tuple[int, list[int]]]:
    """Greedy answers, each with its question's number, as they end."""
    kv.forget_questions()
    start, ends = len(kv.owners), torch.tensor(model.generation_config.eos_token_id)
    rows = [(n, start + at, t) for n, ids in enumerate(suffixes) for at, t in enumerate(ids)]
    written: list[list[int]] = [[] for _ in suffixes]
    while rows:
        last = {owner: (row, position) for row, (owner, position, _) in enumerate(rows)}
        states = read(model, kv, rows)[[row for row, _ in last.values()]]
        tokens, rows = model.lm_head(states).argmax(-1).tolist(), []
        for (owner, (_, position)), token in zip(last.items(), tokens, strict=True):
            if token in ends or len(written[owner]) == ANSWER_TOKENS:
                yield owner, written[owner]
            else:
                written[owner].append(token)
                rows.append((owner, position + 1, token))


@torch.inference_mode()
def main() -> None:
    options = parser(__doc__).parse_args()
    documents, questions = draw(*read_set(options.data), options)
    folder = files.fetch(options.model, weights=True)
    template, model = ChatTemplate.load(folder), load(folder)
    decode = AutoTokenizer.from_pretrained(folder).decode
    prefix = template.prefix(system_text(DEFAULT_INSTRUCTIONS, documents))
    print(f"{len(prefix):,} tokens: {', '.join(each.path for each in documents)}", flush=True)
    answers, caches = Answers(options.out), {way: RoundedKv(t) for way, t in DTYPES.items()}
    for way, kv in caches.items():
        AttentionInterface.register(way, kv.attend)
    # The ways take turns, so that a run which is cut short still has pairs.
    for first in range(0, len(questions), QUESTIONS_AT_ONCE):
        for way, kv in caches.items():
            batch = answers.missing(way, questions[first : first + QUESTIONS_AT_ONCE])
            model.config._attn_implementation = way
            if batch and not len(kv.owners):
                read(model, kv, [(CORPUS, *each) for each in enumerate(prefix)])
                print(f"{way}: the corpus is read", flush=True)
            suffixes = [template.suffix([Message("user", worded(asked))]) for asked in batch]
            for number, tokens in answer(model, kv, suffixes):
                answers.add(way, batch[number], decode(tokens))
    answers.report()


if __name__ == "__main__":
    main()
