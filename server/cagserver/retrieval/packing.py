"""Fits ranked passages into a budget of tokens."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from semantic_text_splitter import TextSplitter

from cagserver.retrieval.passages import CountTokens, Passage, counted
from cagserver.retrieval.splitting import table_header_before
from cagserver.retrieval.words import Stems, sentences

_SHORTEST_PART = 16


def pack(
    ranked: Iterable[Passage], budget: int, wanted: Mapping[str, float], count_tokens: CountTokens
) -> list[Passage]:
    """Whole passages while they fit. If the best does not, its part with most `wanted` stems."""
    packed = []
    for rank, passage in enumerate(ranked):
        fitted: Passage | None = passage
        if passage.tokens > budget:
            fitted = None if rank else _best_part(passage, budget, wanted, count_tokens)
        if fitted:
            packed.append(fitted)
            budget -= fitted.tokens
    return packed


def _best_part(
    passage: Passage, budget: int, wanted: Mapping[str, float], count_tokens: CountTokens
) -> Passage | None:
    # Characters per token vary along a text, so each guess is counted, and shrunk if it is over.
    room = len(passage.quoted) * budget // passage.tokens - len(passage.quoted) + len(passage.text)
    while room >= _SHORTEST_PART:
        start, end = _best_span(passage.text, room, wanted)
        part = replace(
            passage,
            start=passage.start + start,
            text=passage.text[start:end],
            table_header=table_header_before(passage, start),
        )
        [part] = counted([part], count_tokens)
        if part.tokens <= budget:
            return part
        room = min(room, end - start) * budget // part.tokens - 1
    return None


def _best_span(text: str, room: int, wanted: Mapping[str, float]) -> tuple[int, int]:
    """The best sentence, grown towards its better neighbours up to `room` characters."""
    splitter, stems = TextSplitter(room), Stems()
    spans = [
        (start + offset, start + offset + len(piece))
        for start, end in sentences(text)
        for offset, piece in splitter.chunk_indices(text[start:end])
    ]
    worth = [
        sum(wanted[stem] for stem in sorted(wanted.keys() & stems.of(text[start:end])))
        for start, end in spans
    ]
    first = last = worth.index(max(worth))
    while True:
        sides = [
            side
            for side in (last + 1, first - 1)
            if 0 <= side < len(spans)
            and spans[max(last, side)][1] - spans[min(first, side)][0] <= room
        ]
        if not sides:
            return spans[first][0], spans[last][1]
        side = max(sides, key=worth.__getitem__)
        first, last = min(first, side), max(last, side)
