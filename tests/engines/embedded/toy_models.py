"""Real architectures at toy size with random weights, and plain transformers as the reference."""

import asyncio
import copy
import random
from dataclasses import dataclass

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM

from cagserver.engines.embedded.engine import EmbeddedEngine
from cagserver.engines.protocol import Finish, Sampling

VOCABULARY = 96
_FIRST_CHARACTER = 0x4E00
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "initializer_range": 0.25,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4


def toy_model(kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | options))
    # Norms start as ones and biases as zeros, which would hide their being mixed up or left out.
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model.eval().requires_grad_(False)


def text_of(tokens):
    return "".join(chr(_FIRST_CHARACTER + token) for token in tokens)


def toy_engine(model, *, capacity=4096, end_tokens=(), **options):
    """Each token is one character, so an answer's text gives its tokens back."""
    tokenizer = Tokenizer(models.WordLevel({text_of([n]): n for n in range(VOCABULARY)}, "?"))
    tokenizer.decoder = decoders.Fuse()
    return EmbeddedEngine(
        copy.deepcopy(model), tokenizer, end_tokens, kv_bytes=capacity * TOKEN_BYTES, **options
    )


def random_tokens(count, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


@torch.inference_mode()
def plain_logits(model, tokens):
    return model(torch.tensor([list(tokens)]), use_cache=False).logits[0]


def assert_greedy(model, prefix, suffix, answer):
    """Every token is plain transformers' choice on the whole text before it, ties aside."""
    assert answer
    logits = plain_logits(model, [*prefix.token_ids, *suffix, *answer[:-1]])[-len(answer) :]
    chosen = logits[range(len(answer)), answer]
    torch.testing.assert_close(chosen, logits.amax(-1), atol=1e-4, rtol=0)


@dataclass
class Answer:
    tokens: list[int]
    finish: Finish


async def ask(engine, prefix, suffix, max_tokens=8, **sampling):
    stream = engine.generate(prefix, suffix, Sampling(max_tokens, **sampling))
    *pieces, finish = [event async for event in stream]
    return Answer([ord(letter) - _FIRST_CHARACTER for letter in "".join(pieces)], finish)


class Steps:
    """Records an engine's steps, and can hold it at the start of each."""

    def __init__(self, engine):
        self.spans = []
        self.logits = []
        self._runner, engine.loop.runner = engine.loop.runner, self._record
        self._loop = asyncio.get_running_loop()
        self._held = asyncio.Queue()
        self._holding = False

    @property
    def rows(self):
        return sum(len(span.tokens) for spans in self.spans for span in spans)

    def hold(self):
        self._holding = True

    async def next(self):
        """Wait until a step is about to run. Returns an event that lets it."""
        return await asyncio.wait_for(self._held.get(), 20)

    def let_go(self, event):
        self._holding = False
        event.set()

    def _record(self, spans):
        if self._holding:
            asyncio.run_coroutine_threadsafe(self._pause(), self._loop).result(20)
        logits = self._runner(spans)
        self.spans.append(spans)
        self.logits.append(logits.clone())
        return logits

    async def _pause(self):
        event = asyncio.Event()
        self._held.put_nowait(event)
        await event.wait()


async def when_idle(engine, look):
    """What `look` sees on the engine's thread, once the commands sent so far have had effect."""
    loop = asyncio.get_running_loop()
    for _ in range(3):
        seen = loop.create_future()
        engine.loop.call(lambda seen=seen: loop.call_soon_threadsafe(seen.set_result, look()))
        await seen
        await asyncio.sleep(0.01)
    return seen.result()
