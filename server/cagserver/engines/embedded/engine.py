"""The embedded engine as the event loop sees it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

from cagserver.engines.embedded.attention.kernels import PLAIN, Kernels, kernels_for
from cagserver.engines.embedded.attention.selfcheck import first_sound
from cagserver.engines.embedded.budget import kv_budget_bytes, main_memory_bytes
from cagserver.engines.embedded.decoding.grammar import Grammar, GrammarCompiler
from cagserver.engines.embedded.decoding.sampling import Sampler
from cagserver.engines.embedded.decoding.text import TextStream
from cagserver.engines.embedded.events import EventBridge
from cagserver.engines.embedded.kv import KvShape
from cagserver.engines.embedded.loop import StepLoop
from cagserver.engines.embedded.network.loading import (
    build_network,
    choose_device,
    choose_dtype,
    read_model,
)
from cagserver.engines.embedded.scheduling.batching import SchedulerConfig
from cagserver.engines.embedded.scheduling.request import Event, Request
from cagserver.engines.embedded.scheduling.snapshots import Snapshots
from cagserver.engines.embedded.step import WholeNetwork
from cagserver.engines.protocol import (
    Attention,
    Finish,
    Logprobs,
    Prefix,
    PrefixHealth,
    Progress,
    Sampling,
    Warmth,
)
from cagserver.errors import BadRequest, CagError, ContextTooLong

_LEAST_CAPACITY = 128


class EmbeddedEngine:
    name = "embedded"
    attention = Attention("shared")

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        end_tokens: Collection[int] = (),
        *,
        kv_bytes: int | None = None,
        max_queue: int = 256,
        drafts: bool = True,
        snapshot_folder: Path | None = None,
        snapshot_bytes: int = 8 << 30,
        weights_id: str = "",
        kernels: Sequence[Kernels] | None = None,
        int8_with: torch.dtype | None = None,
    ) -> None:
        """Serve a transformers model, on its device and in its dtype. The model is used up.

        The first of `kernels` that passes its check is used, or else their plain twins. By default
        they are the device's, and on a CPU the whole step is compiled if it can be. With
        `int8_with`, it has 8-bit weights, and that dtype for the rest. `weights_id` must change
        whenever the model's files do.
        """
        if snapshot_folder and not weights_id:
            raise ValueError("Snapshots need a weights_id, or other weights could restore them.")
        weight_bytes = sum(weight.nbytes for weight in model.parameters())
        int8_values = None
        if int8_with:
            int8_values = model.num_parameters()
            weight_bytes = int8_values * int8_with.itemsize
        with torch.no_grad(), _fitting(model.device):
            network = build_network(model, compiled=kernels is None, int8_with=int8_with)
        shape = network.shape
        self.kernels = PLAIN
        if not isinstance(network, WholeNetwork):
            self.kernels = first_sound(network, kernels_for(shape) if kernels is None else kernels)
        self.capacity = _capacity(shape, kv_bytes, weight_bytes, int8_values)
        self.window: int = min(model.config.max_position_embeddings, self.capacity)
        self.identity = (
            f"embedded {shape.dtype}{' int8' if int8_with else ''} {shape.device.type} "
            f"torch {torch.__version__} transformers {transformers.__version__}"
        )
        snapshots = None
        if snapshot_folder:
            snapshots = Snapshots(snapshot_folder, snapshot_bytes, f"{weights_id} {self.identity}")
        self._tokenizer = tokenizer
        self._end_tokens = frozenset(end_tokens)
        added = tokenizer.get_added_tokens_decoder()
        self._control_tokens = self._end_tokens | {at for at in added if added[at].special}
        self._vocabulary = network.vocabulary
        self._grammars = GrammarCompiler(tokenizer, network.vocabulary, end_tokens)
        self._bridge = EventBridge()
        config = _config(shape.device, max_queue, drafts)
        with _fitting(shape.device):
            self.loop = StepLoop(
                network, self.kernels, self.capacity, config, snapshots, self._bridge
            )

    @classmethod
    def load(
        cls,
        model_folder: Path,
        *,
        dtype: str = "auto",
        device: str = "auto",
        int8: bool = False,
        **options: Any,
    ) -> "EmbeddedEngine":
        """Blocks. `options` are the constructor's."""

        def build() -> EmbeddedEngine:
            return cls(
                # Weights that are about to be rounded need not be widened first.
                *read_model(model_folder, None if int8 else dtype, device),
                int8_with=choose_dtype(dtype, choose_device(device)) if int8 else None,
                **options,
            )

        # A thread that has run torch keeps its OpenMP workers for life, and with more workers
        # than cores all of them sleep between operations. This thread takes its own with it.
        with ThreadPoolExecutor(1, "cag-load") as thread:
            return thread.submit(build).result()

    @property
    def fault(self) -> str | None:
        return self.loop.fault

    def health(self, prefix: Prefix) -> PrefixHealth:
        return self.loop.prefixes.health(prefix) if prefix.token_ids else PrefixHealth(1.0)

    async def warm(
        self, prefix: Prefix, progress: Progress | None = None, *, fresh: bool = False
    ) -> Warmth:
        if not prefix.token_ids:
            return Warmth(0)
        self._check_length(len(prefix.token_ids))
        self._check_tokens(prefix.token_ids)
        with self._bridge.channel() as channel:
            self.loop.call(lambda: self.loop.prefixes.warm(prefix, fresh, channel.post))
            try:
                while not isinstance(event := await channel.receive(), Warmth):
                    if progress:
                        progress(event, len(prefix.token_ids))
                return event
            finally:
                self.loop.call(lambda: self.loop.prefixes.unwatch(channel.post))

    def release(self, prefix: Prefix) -> None:
        self.loop.call(lambda: self.loop.prefixes.release(prefix))

    def expect_owners(self, count: int) -> None:
        """Nothing is kept back here: the scheduler makes room when another owner asks."""

    async def erase(self, owner: str) -> None:
        with self._bridge.channel() as channel:
            self.loop.call(lambda: channel.post(self.loop.scheduler.erase(owner)))
            on_disk = await channel.receive()
        await asyncio.shield(asyncio.wrap_future(on_disk))

    async def generate(
        self, prefix: Prefix, suffix: list[int], sampling: Sampling, probe: list[int] | None = None
    ) -> AsyncGenerator[Logprobs | str | Finish, None]:
        self._check_request(prefix, suffix, sampling)
        grammar = None
        if sampling.json_schema is not None:
            grammar = await self._grammars.compile(prefix.owner, sampling.json_schema)
        with self._bridge.channel() as channel, self._bridge.channel() as scores:

            def emit(event: Event) -> None:
                channel.post(event)
                if isinstance(event, CagError):  # its probe may never start
                    scores.post(event)

            request = self._request(prefix, suffix, sampling, emit, grammar)
            if probe is not None:
                request.probe = self._scored_request(prefix, probe, scores.post)
                request.probe.is_kept = False
            with self._submitted(request):
                if probe is not None:
                    yield await scores.receive()
                while isinstance(event := await channel.receive(), str):
                    yield event
        yield event

    async def score(self, prefix: Prefix, suffix: list[int]) -> Logprobs:
        with (
            self._bridge.channel() as channel,
            self._submitted(self._scored_request(prefix, suffix, channel.post)),
        ):
            logprobs: Logprobs = await channel.receive()
            return logprobs

    async def close(self) -> None:
        await asyncio.to_thread(self.loop.stop)

    def _request(
        self,
        prefix: Prefix,
        suffix: list[int],
        sampling: Sampling,
        emit: Callable[[Event], None],
        grammar: Grammar | None = None,
    ) -> Request:
        return Request(
            prefix,
            suffix,
            sampling.max_tokens,
            Sampler(sampling, grammar),
            TextStream(self._tokenizer, sampling.stop, sampling.spells_special_tokens),
            self._end_tokens,
            self._control_tokens,
            emit,
        )

    def _scored_request(
        self, prefix: Prefix, suffix: list[int], emit: Callable[[Event], None]
    ) -> Request:
        self._check_request(prefix, suffix, one_token := Sampling(max_tokens=1))
        request = self._request(prefix, suffix, one_token, emit)
        request.is_scored = True
        return request

    @contextmanager
    def _submitted(self, request: Request) -> Iterator[None]:
        requests = [request, request.probe] if request.probe else [request]
        self.loop.call(partial(self.loop.scheduler.submit, request))
        try:
            yield
        finally:
            for each in requests:
                self.loop.call(partial(self.loop.scheduler.end, each))

    def _check_request(self, prefix: Prefix, suffix: list[int], sampling: Sampling) -> None:
        if not prefix.token_ids and not suffix:
            raise BadRequest("The prompt is empty. Send a message.")
        if sampling.max_tokens < 1:
            raise BadRequest("max_tokens must be at least 1.", param="max_tokens")
        self._check_length(len(prefix.token_ids) + len(suffix) + sampling.max_tokens)
        self._check_tokens(suffix)
        self._check_tokens([token for token, _ in sampling.logit_bias], "logit_bias")
        if self.health(prefix).cold_reason:
            self._check_tokens(prefix.token_ids)

    def _check_length(self, tokens: int) -> None:
        if tokens > self.window:
            raise ContextTooLong(
                f"{tokens:,} tokens do not fit the window of {self.window:,}. Send fewer."
            )

    def _check_tokens(self, tokens: Sequence[int], param: str | None = None) -> None:
        # On a GPU, an index out of range would take the whole device down.
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise BadRequest(f"Token ids must be from 0 to {self._vocabulary - 1}.", param=param)


@contextmanager
def _fitting(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise CagError(
            f"The model and its KV budget do not fit on {device}. Lower the budget, or choose a "
            "smaller model."
        ) from error


def _capacity(
    shape: KvShape, kv_bytes: int | None, weight_bytes: int, int8_values: int | None
) -> int:
    if kv_bytes is None:
        memory = main_memory_bytes()
        if shape.device.type == "cuda":
            torch.cuda.empty_cache()
            memory = torch.cuda.mem_get_info(shape.device)[0] + weight_bytes
        kv_bytes = kv_budget_bytes(
            str(shape.device), weight_bytes, memory_bytes=memory, int8_values=int8_values
        )
    capacity = kv_bytes // shape.token_bytes
    if capacity < _LEAST_CAPACITY:
        raise CagError(
            f"A KV budget of {kv_bytes:,} bytes holds only {capacity} tokens of this model. "
            "Raise it, or choose a smaller model."
        )
    return capacity


def _config(device: torch.device, queue: int, drafts: bool) -> SchedulerConfig:
    config = partial(SchedulerConfig, queue=queue, drafts=drafts)
    if device.type == "cpu":
        return config(64, prompt_rows=256, enough_rows=24, warming_rows=128, shared_rows=64)
    return config(256, prompt_rows=2048, enough_rows=2048, warming_rows=512, shared_rows=256)
