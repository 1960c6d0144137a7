"""Fills a budget of tokens with what most likely answers: whole passages, then sentences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import numpy.typing as npt
from semantic_text_splitter import TextSplitter

from cagserver.retrieval.passages import CountTokens, Passage, counted, quote
from cagserver.retrieval.sentences import Span, needed_by, sentence_spans
from cagserver.retrieval.splitting import table_header_before
from cagserver.retrieval.words import Stems

# The last tokens of a budget are shared out by the sentence, among the next few passages.
_SHARED_TOKENS = 300
_MOST_CONTENDERS = 6
_TOKENS_A_CONTENDER = 30
_LEAST_CHANCE = 0.002
"""Beside that of the best passage."""
# What a passage is worth for being whole, beside 1 for all its sentences: a condition or an
# exception rarely repeats the question's words.
_WHOLENESS = 1.0
_LEAST_GAIN = 0.05
"""Of a further sentence in a sparing search, beside the worth of those already taken."""
_GAP_TOKENS = 1
_SHORTEST_PART = 16


@dataclass(frozen=True)
class Candidate:
    passage: Passage
    odds: float
    """The log-odds that it answers."""
    sentence_odds: Callable[[Sequence[str]], npt.NDArray[np.float64]]
    """From its sentences, the log-odds that each is the one."""


@dataclass(frozen=True)
class Sentences:
    """Those of one passage."""

    spans: list[Span]
    tokens: list[int]
    label_tokens: int

    @classmethod
    def of(cls, count_tokens: CountTokens, passage: Passage) -> "Sentences":
        spans = sentence_spans(passage.text)
        texts = [passage.text[start:end] for start, end in spans]
        label_tokens, *tokens = count_tokens([f"{passage.label}\n", *texts])
        return cls(spans, tokens, label_tokens)


def pack(
    ranked: Sequence[Candidate],
    budget: int,
    wanted: set[str],
    count_tokens: CountTokens,
    sentences_of: Callable[[Passage], Sentences],
    *,
    sparing: bool = False,
) -> list[Passage]:
    """Best first. Quoted together, they take at most `budget` tokens. `wanted` holds the stems
    to keep if not even the best sentence fits. `sparing` leaves out what adds little."""
    if not ranked:
        return []
    whole: list[Passage] = []
    for candidate in ranked:
        if candidate.passage.tokens > budget - _SHARED_TOKENS:
            break
        whole.append(candidate.passage)
        budget -= candidate.passage.tokens
    chances = _softmax([candidate.odds for candidate in ranked])
    rest = list(zip(ranked, chances, strict=True))[len(whole) :]
    contenders = [
        _Contender(candidate, chance, sentences_of(candidate.passage))
        for candidate, chance in rest[: min(_MOST_CONTENDERS, 1 + budget // _TOKENS_A_CONTENDER)]
        if chance >= _LEAST_CHANCE * chances[0]
    ]
    if not whole and contenders[0].least_tokens > budget:
        return _best_words(contenders[0], budget, wanted, count_tokens)
    parts = _best_sentences(contenders, budget, count_tokens, _LEAST_GAIN * sparing)
    if sparing:
        return whole + parts
    budget -= sum(count_tokens(quote(parts)))
    # An unlikely passage is taken whole or not at all.
    for candidate, _ in rest[len(contenders) :]:
        if candidate.passage.tokens <= budget:
            parts.append(candidate.passage)
            budget -= candidate.passage.tokens
    return whole + parts


class _Contender:
    """A passage, and the sentences that have been taken from it."""

    def __init__(self, candidate: Candidate, chance: float, sentences: Sentences) -> None:
        self.passage = passage = candidate.passage
        self.label = passage.label
        self.taken: set[int] = set()
        self._spans, self._tokens = sentences.spans, sentences.tokens
        texts = [passage.text[start:end] for start, end in self._spans]
        self._label_tokens = sentences.label_tokens
        # A table's header, and whatever else lies between the sentences.
        self._overhead = max(0, passage.tokens - self._label_tokens - sum(self._tokens))
        self._chance = chance
        self._chances = _softmax(candidate.sentence_odds(texts).tolist())
        self._needs = [needed_by(passage.text, self._spans, n) for n in range(len(texts))]
        best = int(np.argmax(self._chances))
        self.best_span = self._spans[best]
        self.least_tokens = self._cost({best}, is_labelled=False)
        """For its best sentence alone."""

    def offers(self, is_labelled: bool, room: int) -> Iterator[tuple[float, int, set[int]]]:
        """The worth and the tokens of each way to take more. A sentence brings those that it
        needs, if there is room for them."""
        untaken = set(range(len(self._spans))) - self.taken
        fitting = [number for number in untaken if self._tokens[number] <= room]
        if fitting and (tokens := self._cost(untaken, is_labelled)) <= room:
            yield self._worth(untaken), tokens, untaken
        for number in fitting:
            for choice in (untaken & {number, *self._needs[number]}, {number}):
                if (tokens := self._cost(choice, is_labelled)) <= room:
                    yield self._worth(choice), tokens, choice
                    break

    def parts(self) -> Iterator[Passage]:
        if len(self.taken) == len(self._spans):
            yield self.passage
            return
        for is_taken, group in groupby(range(len(self._spans)), self.taken.__contains__):
            if is_taken:
                run = list(group)
                yield _part(self.passage, self._spans[run[0]][0], self._spans[run[-1]][1])

    def _worth(self, choice: set[int]) -> float:
        completes = len(choice) + len(self.taken) == len(self._spans)
        return self._chance * (sum(self._chances[n] for n in choice) + _WHOLENESS * completes)

    def _cost(self, choice: set[int], is_labelled: bool) -> int:
        if not self.taken and len(choice) == len(self._spans):
            return self.passage.tokens - is_labelled * self._label_tokens
        opening = 0 if self.taken else self._overhead + (0 if is_labelled else self._label_tokens)
        return opening + sum(self._tokens[n] for n in choice)


def _best_sentences(
    contenders: Sequence[_Contender], budget: int, count_tokens: CountTokens, least_gain: float
) -> list[Passage]:
    """Takes what is worth most for its tokens, again and again, until nothing fits."""
    steps: list[tuple[_Contender, set[int]]] = []
    room, gained = budget, 0.0
    while True:
        labels = {contender.label for contender, _ in steps}
        offers = [
            (worth, tokens, contender, choice)
            for contender in contenders
            for worth, tokens, choice in contender.offers(contender.label in labels, room)
            if worth >= least_gain * gained
        ]
        if not offers:
            break
        worth, tokens, contender, choice = max(offers, key=lambda o: o[0] / (o[1] + _GAP_TOKENS))
        gained += worth
        contender.taken |= choice
        steps.append((contender, choice))
        room -= tokens + _GAP_TOKENS
    # Texts do not always count the same together as apart.
    while True:
        parts = [part for contender in contenders for part in contender.parts()]
        if sum(count_tokens(quote(parts))) <= budget:
            return counted(parts, count_tokens)
        contender, choice = steps.pop()
        contender.taken -= choice


def _best_words(
    contender: _Contender, budget: int, wanted: set[str], count_tokens: CountTokens
) -> list[Passage]:
    """The piece of the best sentence that has most of the wanted stems."""
    (start, end), passage, stems = contender.best_span, contender.passage, Stems()
    room = end - start
    while room >= _SHORTEST_PART:
        pieces = TextSplitter(room, overlap=room // 2).chunk_indices(passage.text[start:end])
        at, text = max(pieces, key=lambda piece: len(wanted.intersection(stems.of(piece[1]))))
        [part] = counted([_part(passage, start + at, start + at + len(text))], count_tokens)
        if part.tokens <= budget:
            return [part]
        room = len(text) * budget // part.tokens - 1
    return []


def _part(passage: Passage, start: int, end: int) -> Passage:
    return replace(
        passage,
        start=passage.start + start,
        text=passage.text[start:end],
        table_header=table_header_before(passage, start),
    )


def _softmax(odds: Sequence[float]) -> list[float]:
    powers = np.exp(np.array(odds) - max(odds))
    return list((powers / powers.sum()).tolist())
