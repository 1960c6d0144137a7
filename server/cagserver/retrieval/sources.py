"""Which passages support an answer, judged by its words one sentence at a time."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from cagserver.retrieval.passages import Passage
from cagserver.retrieval.ranking import Ranker, best
from cagserver.retrieval.words import Stems, function_words, is_unspaced, sentences, words

_MOST_SOURCES = 4
_MOST_CLAIMS = 12
_CANDIDATES = 5
# Shares of a sentence's weight that a passage must hold.
_SUPPORTED = 0.45
_NEWS_SUPPORTED = 0.55
_NEWS_SUPPORTED_ON_TOPIC = 0.25
_ON_TOPIC = 0.2
_ON_TOPIC_BESIDE_BEST = 0.5
_SETTLES_QUESTION = 0.5
# So many adjacent pairs of words in common are a quotation, whatever was asked.
_QUOTATION = 5
# Words that agree this far count as one, which stems the languages that have no stemmer.
_PREFIX = 6
# In a small corpus every word is common, and must still count.
_LEAST_WEIGHT = 0.3

_VERDICTS = frozenset(
    {"yes", "no", "ja", "nein", "nee", "oui", "non", "sí", "sì", "sim", "não", "да", "нет"}
    | {"是", "是的", "不是", "はい", "いい", "いえ", "네"}
)
# "According to the documents, the answer is ..." claims nothing of its own.
_FRAMING = re.compile(
    r"\b(?:according to|based on|as (?:stated|mentioned) in|the (?:correct )?answer)\b|\banswer:"
    r"|\bthe (?:provided |given )?(?:documents?|text|passages?|context|information)\b"
    r"(?: provided| states?| says?| mentions?)?"
    r"|\blaut de[mn] dokument(?:en)?|\bdie antwort(?: lautet)?|根据文[档件]|答案是",
    re.IGNORECASE,
)
_LIST_NUMBER = re.compile(r"^ *\d{1,2}[.)] +(?=\S)", re.MULTILINE)
# A refusal is short and common enough for its words to stand in a passage by chance.
_REFUSAL = re.compile(
    r"\bI(?: do| can|['’]m| am| could| have)(?: ?not|n?['’]t| no| unable| sorry)\b"
    r"|\b(?:documents?|text|context|passages?) (?:do|does)(?: not|n['’]t)\b"
    r"|\bno (?:information|mention)\b|\bnot (?:mentioned|specified|stated)\b"
    r"|^(?:(?:it|that|this)(?: is|['’]s) )?(?:unknown|unclear|not known)\W*$"
    r"|\bwei(?:ß|ss) (?:ich |es )?nicht|\bne sais pas|\bno (?:lo )?sé\b"
    r"|не знаю|不知道|[分わ]かりません",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Statement:
    weights: dict[str, float]
    """Its content words, by rarity."""
    pairs: frozenset[tuple[str, str]]
    is_verdict: bool
    is_refusal: bool


@dataclass(frozen=True)
class _Evidence:
    words: frozenset[str]
    pairs: frozenset[tuple[str, str]]


def find_sources(
    ranker: Ranker, answer: str, question: str, among: Sequence[Passage] | None
) -> list[Passage]:
    stems = Stems()
    answer = _LIST_NUMBER.sub("", answer)
    texts = list(dict.fromkeys(answer[start:end] for start, end in sentences(answer)))
    texts = [text for text in texts if not text.endswith(("?", "？"))]
    # Spread over a long answer, so that its end is sourced too.
    texts = texts[:: len(texts) // (_MOST_CLAIMS + 1) + 1]
    passages = _candidates(ranker, texts, question, stems) if among is None else among
    evidence = [_evidence(passage, stems) for passage in passages]
    asked = _statement(question, ranker, stems)
    claims = [_statement(text, ranker, stems) for text in texts]
    # A bare yes or no has only the question to go by, so it yields to the sentences beside it.
    claims = [claim for claim in claims if claim.weights] or claims
    relevance = [_share(asked, asked.weights, held) for held in evidence]
    on_topic = max(_ON_TOPIC, _ON_TOPIC_BESIDE_BEST * max(relevance, default=0))
    # support[passage][claim]
    support = [[_support(claim, asked, held, on_topic) for claim in claims] for held in evidence]
    chosen: list[Passage] = []
    open_claims = list(range(len(claims)))
    while support and len(chosen) < _MOST_SOURCES:
        gains = [sum(row[claim] for claim in open_claims) for row in support]
        if not max(gains):
            break
        winner = gains.index(max(gains))
        chosen.append(passages[winner])
        open_claims = [claim for claim in open_claims if not support[winner][claim]]
    return chosen


def _candidates(ranker: Ranker, claims: list[str], question: str, stems: Stems) -> list[Passage]:
    relevance = ranker.by_words(question, stems)
    numbers = best(relevance, 2)
    for claim in claims:
        likeness = ranker.by_words(claim, stems)
        numbers += best(likeness * (likeness + 2 * relevance), max(2, _CANDIDATES // len(claims)))
    return [ranker.passages[number] for number in dict.fromkeys(numbers)]


def _support(claim: _Statement, asked: _Statement, held: _Evidence, on_topic: float) -> float:
    """Zero unless the passage holds what the claim adds to the question. Higher is better."""
    relevance = _share(asked, asked.weights, held)
    news = claim.weights.keys() - asked.weights.keys()
    shared_pairs = len(claim.pairs & held.pairs)
    quoted = shared_pairs >= _QUOTATION and 2 * shared_pairs >= len(claim.pairs)
    if claim.is_refusal and not (quoted and claim.pairs <= held.pairs):
        return 0.0
    if not news:
        # Picking one of the question's own options is an answer. Returning a greeting is not.
        affirms = claim.is_verdict or (bool(claim.weights) and len(asked.weights) > 2)
        return relevance if affirms and relevance >= _SETTLES_QUESTION else 0.0
    numbers = {word for word in news if word[0].isdigit()}
    if 2 * len(numbers & held.words) < len(numbers):
        return 0.0
    whole, new = _share(claim, claim.weights, held), _share(claim, news, held)
    # Models embroider, so less is asked of a passage that plainly deals with the question.
    needed = _NEWS_SUPPORTED_ON_TOPIC if relevance >= _SETTLES_QUESTION else _NEWS_SUPPORTED
    if whole < _SUPPORTED or new < needed:
        return 0.0
    if relevance < on_topic and not quoted and len(news & held.words) < 4:
        return 0.0
    return whole + new + 2 * relevance + shared_pairs / max(1, len(claim.pairs))


def _share(statement: _Statement, chosen: Iterable[str], held: _Evidence) -> float:
    weights = {word: statement.weights[word] for word in sorted(chosen)}
    return sum(w for word, w in weights.items() if word in held.words) / (
        sum(weights.values()) or 1
    )


def _statement(text: str, ranker: Ranker, stems: Stems) -> _Statement:
    found = words(_FRAMING.sub(" ", text))
    empty = function_words(text, found) | _VERDICTS
    rarity = ranker.bm25.rarity([stems[word] for word in found if word not in empty])
    return _Statement(
        weights={_root(stem): _weight(stem, rare) for stem, rare in rarity.items()},
        pairs=frozenset(pairwise(_root(stems[word]) for word in found)),
        is_verdict=not _VERDICTS.isdisjoint(found),
        is_refusal=bool(_REFUSAL.search(text)),
    )


def _weight(stem: str, rarity: float) -> float:
    # A pair of characters that the corpus lacks most often just straddles two words.
    if rarity == 1 and is_unspaced(stem):
        return _LEAST_WEIGHT
    return _LEAST_WEIGHT + rarity


def _evidence(passage: Passage, stems: Stems) -> _Evidence:
    roots = [_root(stem) for stem in stems.of(passage.searched)]
    return _Evidence(frozenset(roots), frozenset(pairwise(roots)))


def _root(stem: str) -> str:
    return stem if stem[0].isdigit() else stem[:_PREFIX]
