"""What we verify and learn each time we connect to a vLLM."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from cagserver.engines.vllm.attention import Reports, read_reports
from cagserver.engines.vllm.client import VllmClient
from cagserver.engines.vllm.plugin import reports
from cagserver.errors import CagError

_SAMPLE = "Leave: 25 days, €1,200.50.\n\n\tÜber  naïve 休假政策 отпуск 🙂 def f(x): return x**2"


@dataclass(frozen=True)
class ServerFacts:
    model: str
    version: str
    window: int
    capacity: int
    """Tokens of KV on each data-parallel rank."""
    ranks: int
    block: int
    """Cache hits are whole multiples of this many tokens."""
    staging_tokens: int | None
    """What a rank can restore from disk for one request, if it offloads and says so."""
    caches_prefixes: bool
    started: str | None
    """When its process started. A vLLM with several API processes does not say."""
    attention_reports: Reports


class Handshake:
    def __init__(self, model_folder: Path, model_name: str | None) -> None:
        """`model_name` is None for a vLLM that we started on `model_folder` ourselves."""
        self._model_name = model_name
        try:
            self._tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing more specific
            raise CagError(
                f"Cannot read tokenizer.json in {model_folder} ({error}). Choose another --model."
            ) from error

    async def __call__(self, client: VllmClient) -> ServerFacts:
        try:
            card = self._model_card(client, json.loads(await client.get("/v1/models"))["data"])
            if self._model_name is not None:
                await self._check_tokenizer(client, card["id"])
            await self._check_ids_are_honoured(client, card["id"])
            # Last, as vLLM states its staging and its attention only once it has run a request.
            facts = await _read_facts(client, card)
        except (ValueError, LookupError, TypeError) as error:
            raise CagError(
                f"{client.name} does not answer as vLLM does ({error!r}). "
                "Give the address of vLLM itself, 0.32 or later, not that of a proxy."
            ) from error
        client.fixed_fields = {"model": facts.model, "spaces_between_special_tokens": False}
        return facts

    def _model_card(self, client: VllmClient, cards: list[Any]) -> Any:
        for card in cards:
            # `root` is what was loaded; `id` is only what it is called.
            if self._model_name is None or _is_model(self._model_name, card):
                return card
        served = ", ".join(card.get("root") or card["id"] for card in cards)
        raise CagError(
            f"{client.name} serves {served}, not {self._model_name}. Pass its model as --model."
        )

    async def _check_tokenizer(self, client: VllmClient, model: str) -> None:
        added = self._tokenizer.get_added_tokens_decoder()
        text = _SAMPLE + "".join(added[token_id].content for token_id in sorted(added)[:64])
        body = {"model": model, "prompt": text, "add_special_tokens": False}
        theirs = (await client.post("/tokenize", body))["tokens"]
        if theirs != self._tokenizer.encode(text, add_special_tokens=False).ids:
            raise CagError(
                f"{client.name} has another tokenizer than {self._model_name}. "
                "Start it with that model's own, or pass its model as --model."
            )

    async def _check_ids_are_honoured(self, client: VllmClient, model: str) -> None:
        # Spelt letter by letter, a word does not survive being decoded and tokenized again.
        letters = [
            self._tokenizer.encode(letter, add_special_tokens=False) for letter in "handbook"
        ]
        ids = [token_id for letter in letters for token_id in letter.ids]
        body = {"model": model, "prompt": ids, "max_tokens": 1, "return_token_ids": True}
        reply = await client.post("/v1/completions", body)
        if reply["choices"][0].get("prompt_token_ids") != ids:
            raise CagError(
                f"{client.name} does not use the token ids that it is sent. "
                "Give the address of vLLM itself, not that of a proxy."
            )


async def read_start_time(client: VllmClient) -> str | None:
    return _start_time(await client.get("/metrics"))


async def _read_facts(client: VllmClient, card: Any) -> ServerFacts:
    metrics = await client.get("/metrics")
    caches = _labels(metrics, "vllm:cache_config_info")
    if not caches:
        raise CagError(
            f"{client.name} does not state its KV capacity. Start it without --disable-log-stats."
        )
    cache = {label: value for label, value in caches[0].items() if value != "None"}
    # Context parallelism makes a block span several cards, and so hold more tokens.
    sizes = (cache["block_size"], cache.get("effective_attention_block_size", 1))
    tiers = _labels(metrics, "vllm:kv_offload_config_info")
    staged = [tier.get("cpu_kv_cache_size_tokens", "") for tier in tiers]
    return ServerFacts(
        model=card["id"],
        version=json.loads(await client.get("/version"))["version"],
        window=int(card["max_model_len"]),
        capacity=int(cache["kv_cache_size_tokens"]),
        ranks=len({labels["engine"] for labels in caches}),
        block=math.lcm(*map(int, sizes)),
        staging_tokens=min((int(size) for size in staged if size.isdecimal()), default=None),
        caches_prefixes=cache["enable_prefix_caching"] == "True",
        started=_start_time(metrics),
        attention_reports=read_reports(_labels(metrics, reports.METRIC)),
    )


def _labels(metrics: str, name: str) -> list[dict[str, str]]:
    lines = re.findall(rf"^{name}\{{.*\n", metrics, re.MULTILINE)
    families = text_string_to_metric_families("".join(lines))
    return [sample.labels for family in families for sample in family.samples]


def _start_time(metrics: str) -> str | None:
    found = re.search(r"^process_start_time_seconds (\S+)", metrics, re.MULTILINE)
    return found[1] if found else None


def _is_model(name: str, card: Any) -> bool:
    """Either side may know the model by its hub name, a folder, or a folder in the hub's cache."""
    loaded = card.get("root") or card["id"]
    if PurePosixPath(loaded).is_absolute() and card["id"] == name:
        return True  # a folder's name says little, so the operator's word is taken
    pairs = zip(reversed(_name_parts(loaded)), reversed(_name_parts(name)), strict=False)
    return all(theirs == ours for theirs, ours in pairs)


def _name_parts(model: str) -> tuple[str, ...]:
    """The publisher, where the name tells it, and the model."""
    if cached := re.search(r"models--([^/]+?)--([^/]+)/snapshots/", model.lower()):
        return cached.groups()
    path = PurePosixPath(model.lower())
    return path.parts if len(path.parts) == 2 and not path.is_absolute() else (path.name,)
