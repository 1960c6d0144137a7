"""Finds the words in the documents that come nearest to a claim."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

from cagserver.answer.grounding.terms import terms
from cagserver.prompt.events import Answer
from cagserver.prompt.question import Question
from cagserver.retrieval import Index, Passage
from cagserver.retrieval.sentences import needed_by, sentence_spans
from cagserver.retrieval.splitting import table_header_before
from cagserver.retrieval.words import Stems

_MOST_PASSAGES = 8
_MOST_READINGS = 2048
_BEARING_TOKENS = 300
_MOST_QUOTES = 4
_LEAST_GAIN = 0.15
"""The share of a claim that a further quote must add."""
# How much a word counts, beside one that the claim adds to the question and the quote holds.
_ASKED = 0.5
_NEARBY = 0.5
_RANK_DECAY = 0.97


@dataclass(frozen=True, eq=False)
class Quote:
    passage: Passage
    start: int
    end: int
    lead: int
    """Where the words begin that it may refer to: the sentence before, or its list's opening."""

    @property
    def text(self) -> str:
        return self.passage.text[self.start : self.end]


@dataclass(frozen=True)
class Evidence:
    quotes: tuple[Quote, ...]
    """The best first."""
    coverage: float
    """The share of the claim's words that stand in or near them."""
    relevance: float = 0.0
    """How much of the question the first one's passage holds, beside the passage with most."""

    @cached_property
    def excerpts(self) -> list[Passage]:
        """Of each passage, as much as is needed to read its quotes."""
        excerpts = []
        for passage in dict.fromkeys(quote.passage for quote in self.quotes):
            own = [quote for quote in self.quotes if quote.passage == passage]
            start, end = min(quote.lead for quote in own), max(quote.end for quote in own)
            header = table_header_before(passage, start)
            excerpts.append(replace(passage, text=passage.text[start:end], table_header=header))
        return excerpts

    @cached_property
    def text(self) -> str:
        return "\n\n".join(excerpt.quoted for excerpt in self.excerpts)

    @property
    def terms_nearby(self) -> set[str]:
        """Those of the quotes' whole passages, with their headings."""
        return {term for quote in self.quotes for term in _reading(quote.passage, Stems()).searched}


@dataclass(frozen=True)
class _Reading:
    """A passage's terms. Working them out takes longer than all else that a check does here."""

    sentences: dict[tuple[int, int, int], set[str]]
    """By the bounds of a quote."""
    searched: set[str]
    place: set[str]


_readings: WeakKeyDictionary[Passage, _Reading] = WeakKeyDictionary()
"""An entry goes with its passage, and so with its document."""


def passages_for(
    index: Index, query: str, earlier: Sequence[str], shown: Iterable[Passage] = ()
) -> list[Passage]:
    """Whole ones, best first. `shown` are those that the model was given."""
    places = (bisect_right(index.passages, _place(part), key=_place) - 1 for part in shown)
    found = index.likeliest(query, earlier)[:_MOST_PASSAGES]
    return list(dict.fromkeys([*found, *(index.passages[place] for place in places)]))


def source_bears_on(answer: Answer, question: Question, index: Index) -> bool:
    """Whether an answer to another question opens with a source that this one leads to as well."""
    if not answer.citations:
        return True
    cited = answer.sources[answer.citations[0].source]
    found = index.search(question.text, _BEARING_TOKENS, question.earlier, lexical=True)
    return any(p.path == cited.path and 0 <= p.start - cited.start < len(cited.text) for p in found)


def find_evidence(claim: str, question: str, passages: Sequence[Passage]) -> Evidence:
    stems = Stems()
    claimed, asked = terms(claim, stems), terms(question, stems)
    readings = {passage: _reading(passage, stems) for passage in passages}
    wanted = claimed | asked
    held = {
        Quote(passage, *bounds): own & wanted
        for passage, reading in readings.items()
        for bounds, own in reading.sentences.items()
    }
    quotes = list(held)
    nearby = {passage: reading.searched & wanted for passage, reading in readings.items()}
    counts = Counter(term for each in held.values() for term in each)
    weight = {
        term: math.log(2 + len(quotes) / (1 + counts[term])) * (_ASKED if term in asked else 1)
        for term in wanted
    }
    decay = {passage: _RANK_DECAY**rank for rank, passage in enumerate(passages)}

    def worth(some: set[str]) -> float:
        return math.fsum(map(weight.__getitem__, some))  # the same in any order

    def fit(quote: Quote) -> float:
        near = nearby[quote.passage] - held[quote]
        return (worth(held[quote]) + _NEARBY * worth(near)) * decay[quote.passage]

    if not quotes:
        return Evidence((), 0.0)
    chosen = [max(quotes, key=fit)]
    first = chosen[0].passage
    missing = claimed - held[chosen[0]] - readings[first].place

    def gain(quote: Quote) -> float:
        if quote.passage == first:
            return worth(missing & held[quote])
        is_related = any(term[0].isalpha() for term in claimed & held[quote])
        return worth(missing & held[quote]) * _NEARBY * is_related

    while missing and len(chosen) < _MOST_QUOTES:
        best = max(quotes, key=gain)
        has_number = gain(best) and any(term[0].isdigit() for term in missing & held[best])
        if not (gain(best) > _LEAST_GAIN * worth(claimed) or has_number):
            break
        chosen.append(best)
        missing -= held[best]
    unfound = missing - nearby[first]
    coverage = 1 - worth(unfound) / worth(claimed) if claimed else 1.0
    most = max(worth(asked & each) for each in nearby.values())
    return Evidence(tuple(chosen), coverage, worth(asked & nearby[first]) / most if most else 1.0)


def _reading(passage: Passage, stems: Stems) -> _Reading:
    if known := _readings.get(passage):
        return known
    text, sentences = passage.text, {}
    for number, (start, end) in enumerate(spans := sentence_spans(text)):
        before = number if text.startswith("|", start) else max(0, number - 1)
        lead = spans[min([before, *needed_by(text, spans, number)])][0]
        sentences[start, end, lead] = terms(text[start:end], stems)
    place = terms(replace(passage, text="").searched, stems)
    if len(_readings) >= _MOST_READINGS:
        _readings.clear()
    _readings[passage] = reading = _Reading(sentences, terms(passage.searched, stems), place)
    return reading


def _place(passage: Passage) -> tuple[str, int]:
    return passage.path, passage.start
