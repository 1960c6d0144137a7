"""Prompts for the tiny model, and a way to run one on any engine."""

import asyncio
import errno
import secrets
from functools import cache
from pathlib import Path
from unittest import mock

from tokenizers import Tokenizer

import vllm_support
from cagserver.engines.protocol import Finish, Prefix, Sampling


@cache
def tokenizer():
    return Tokenizer.from_file(str(vllm_support.model_folder() / "tokenizer.json"))


def encode(text):
    return tokenizer().encode(text, add_special_tokens=False).ids


def corpus(code="4721", owner=None, rooms=20):
    """About 14 tokens a room, then one fact."""
    filler = " ".join(f"Meeting room {n} has a table and some chairs." for n in range(rooms))
    text = f"<|im_start|>system\n{filler}\n<document>The door code is {code}.</document>"
    return Prefix(owner or secrets.token_hex(), tuple(encode(text)))


def question(text="What is the door code?", opening="The door code is"):
    return encode(
        f"<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n{opening}"
    )


async def answer(engine, prefix, suffix=None, max_tokens=6, **sampling):
    events = engine.generate(prefix, suffix or question(), Sampling(max_tokens, **sampling))
    *pieces, finish = [event async for event in events]
    assert isinstance(finish, Finish)
    assert all(isinstance(piece, str) for piece in pieces)
    return "".join(pieces), finish


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


def read_only_disk():
    """Permissions would not stop root."""
    return mock.patch.object(Path, "unlink", side_effect=OSError(errno.EROFS, "Read-only"))
