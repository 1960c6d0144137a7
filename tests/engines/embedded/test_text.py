import random

import pytest
from tokenizers import Tokenizer, decoders, models

from cagserver.engines.embedded.decoding.text import TextStream
from support.model import load_tokenizer


def streamed(tokenizer, tokens, stops=()):
    stream, pieces = TextStream(tokenizer, stops), []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.stopped_at:
            break
    return "".join(pieces) + stream.flush()


def test_text_is_whole_up_to_the_first_stop_string():
    tokenizer = load_tokenizer().backend_tokenizer
    chance = random.Random(0)
    parts = ["a", "b", " ab", "\n", "é", "😀", "漢字", " the"]
    for _ in range(500):
        text = "".join(chance.choices(parts, k=chance.randint(1, 20)))
        stop = "".join(chance.choices(parts, k=chance.randint(1, 3)))
        tokens = tokenizer.encode(text).ids
        assert streamed(tokenizer, tokens, ("", stop)) == text.partition(stop)[0]


def test_a_character_cut_by_the_limit_is_left_out():
    tokenizer = load_tokenizer().backend_tokenizer
    assert streamed(tokenizer, tokenizer.encode("ok🦩").ids[:-1]) == "ok"


@pytest.mark.parametrize(
    "pieces",
    [
        ["▁one", "▁two", "▁", "▁one"],
        ["▁one", "<0xC3>", "<0xA9>", "<0xC3>", "<0xA9>", "▁two"],
        ["▁one", "<s>", "▁two"],
        ["▁", "▁one"],
    ],
)
def test_tokens_whose_text_depends_on_their_neighbours(pieces):
    vocabulary = {piece: n for n, piece in enumerate(dict.fromkeys(["<s>", *pieces]))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<s>"))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokens = [vocabulary[piece] for piece in pieces]
    assert streamed(tokenizer, tokens) == tokenizer.decode(tokens)
