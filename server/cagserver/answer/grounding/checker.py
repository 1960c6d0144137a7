"""Decides for each claim whether the documents back it.

Figures must match to the letter. The serving model judges the rest if it passed its trial, and
otherwise the entailment model does.
"""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar, TypeVarTuple

from cagserver.answer.grounding.claims import Claim
from cagserver.answer.grounding.evidence import Evidence, find_evidence, passages_for
from cagserver.answer.grounding.judge import Judge
from cagserver.answer.grounding.terms import (
    FILE_NAME,
    SPELT_NUMBERS,
    changes_figures,
    figures,
    figures_held,
    has_other_currency,
    has_other_scale,
    in_digits,
    is_negated,
    names,
    signs,
    terms,
)
from cagserver.corpus.edition import Edition
from cagserver.errors import CagError
from cagserver.models.verifier import Verifier
from cagserver.prompt.question import Question
from cagserver.retrieval import Passage
from cagserver.retrieval.languages import language_of
from cagserver.retrieval.words import Stems, words

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
log = logging.getLogger(__name__)

Support = Literal["backed", "unbacked", "unknown", "failed"]
"""`failed` is unknown only this once, as when a model could not be reached."""

_LONGEST_QUESTION = 400
LONGEST_READ = 20_000
"""Characters of an earlier message."""
_LONGEST_PREMISE = 1500
MOST_CLAIMS = 100
_AT_ONCE = 8
_LEAST_COVERAGE = 0.25
_FRAGMENT_WORDS = 5
_ON_TOPIC = 0.5
_LEAST_RELEVANCE = 0.7
_SURE = 2.0
"""Log odds of entailment, for a claim with words that its passage lacks."""
_RETRY_SECONDS = 300
_YES_OR_NO = re.compile(r"\W*(yes|no)(?:[,.!:;]|\s+[-–—]|\s*$)\W*", re.IGNORECASE)
_PRONOUN = re.compile(r"(?:It|Its|They|Their|He|His|She|Her) ")
_CLOSED_QUESTION = re.compile(
    r"(?:^|[.!?] +)(?:do|does|did|(is|are|am|was|were|can|may|must|will|should|has|have)) "
    r"(I|we|you|they|there|it)?([^?]*)\?\s*$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Exchange:
    """The request that an answer replies to."""

    edition: Edition
    question: Question
    shown: Sequence[Passage]
    threads: Executor
    turn: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
    """Taken for each round of checks."""

    async def run(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """On the tenant's own threads, as the client decides how long its texts are."""
        return await asyncio.wrap_future(self.threads.submit(work, *arguments))

    @cached_property
    def asked(self) -> str:
        return self.question.text[-_LONGEST_QUESTION:]

    @cached_property
    def asked_before(self) -> str:
        earlier = [each.content for each in self.question.before if each.role == "user"]
        return earlier[-1][-_LONGEST_QUESTION:] if earlier else ""

    @cached_property
    def system_message(self) -> str:
        """The client's, if it sent one."""
        given = (each.content for each in self.question.before if each.role == "system")
        return next(given, "")[:LONGEST_READ]

    @cached_property
    def figures_given(self) -> set[str]:
        """By the user, so that an answer may repeat them."""
        return figures_held(f"{self.asked_before}\n{self.asked}")


@dataclass(frozen=True)
class Finding:
    claim: Claim
    evidence: Evidence
    support: Support


class Checker:
    def __init__(self, judge: Judge, verifier: Verifier) -> None:
        self._judge, self._verifier = judge, verifier
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="entailment")
        self._failed_at = 0.0
        self.fault: str | None = None

    @property
    def is_model_weak(self) -> bool:
        return not self._judge.can_check

    async def check(
        self, exchange: Exchange, claims: Sequence[Claim], *, opens: bool = True, said: str = ""
    ) -> list[Finding]:
        """`opens` if the first is the answer's first. `said` is an answer that they may reword."""
        findings: list[Finding] = []
        for first in range(0, min(len(claims), MOST_CLAIMS), _AT_ONCE):
            some = claims[first : first + _AT_ONCE]
            async with exchange.turn():
                findings += await asyncio.gather(
                    *(
                        self._check(exchange, claim, said, is_first=opens and claim is claims[0])
                        for claim in some
                    )
                )
        nothing = Evidence((), 0)
        return findings + [Finding(claim, nothing, "unknown") for claim in claims[len(findings) :]]

    async def load_model(self) -> None:
        await self._infer("It rains.", "It is wet.")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _check(
        self, exchange: Exchange, claim: Claim, said: str, *, is_first: bool
    ) -> Finding:
        evidence = await exchange.run(_find, exchange, claim.text)
        support: Support
        try:
            if await self._rewords(exchange, claim.text, said):
                evidence, support = Evidence((), 0), "backed"
            elif not is_first and _is_about_another(exchange, claim.text, evidence):
                support = "unbacked"
            elif not self._judge.can_check:
                support = await self._by_entailment(exchange, claim.text, evidence, is_first)
            else:
                evidence = await self._across_languages(exchange, claim.text, evidence)
                support = await self._by_judge(exchange, claim.text, evidence, is_first)
        except CagError as error:
            log.warning("A sentence of an answer could not be checked. %s", error)
            support = "failed"
        return Finding(claim, evidence, support)

    async def _rewords(self, exchange: Exchange, claim: str, said: str) -> bool:
        if not 0 < len(said) <= _LONGEST_PREMISE or changes_figures(claim, said):
            return False
        if self._judge.can_check:
            return await self._judge.backs(exchange.edition.prefix.owner, said, claim)
        is_english = {language_of(claim), language_of(said)} == {"en"}
        return is_english and (await self._infer(said, claim))[0] > _SURE

    async def _across_languages(self, exchange: Exchange, claim: str, found: Evidence) -> Evidence:
        """An answer in another language shares no words with its passage, so it is translated."""
        index, said = exchange.edition.index, f"{exchange.asked}\n{claim}"
        passages = [
            *(quote.passage for quote in found.quotes),
            *exchange.shown,
            *index.passages[:1],
        ]
        language = language_of(passages[0].text) if passages else None
        if language is None or {language_of(said), language_of(exchange.asked)} == {language}:
            return found
        translated = await self._judge.translate(exchange.edition.prefix.owner, said, language)
        asked, _, answered = translated.strip().rpartition("\n")
        as_asked = replace(exchange, question=replace(exchange.question, text=asked))
        return await exchange.run(_find, as_asked, answered)

    async def _by_judge(
        self, exchange: Exchange, claim: str, evidence: Evidence, is_first: bool
    ) -> Support:
        if not evidence.quotes or _has_other_figures(exchange, claim, evidence):
            return "unbacked"
        # The first sentence must also answer what was asked.
        if not is_first and _is_copy(claim, evidence):
            return "backed"
        asked = (exchange.asked_before, exchange.asked) if is_first else ()
        owner = exchange.edition.prefix.owner
        is_backed = await self._judge.backs(owner, evidence.text, claim, *asked)
        return "backed" if is_backed else "unbacked"

    async def _by_entailment(
        self, exchange: Exchange, claim: str, evidence: Evidence, is_first: bool
    ) -> Support:
        asked = exchange.asked
        if not evidence.quotes or _has_other_figures(exchange, in_digits(claim), evidence):
            return "unbacked"
        if _has_other_names(f"{claim}\n{asked}" if is_first else claim, evidence):
            return "unbacked"
        if is_first and _is_off_topic(asked, evidence):
            return "unbacked"
        premise = _as_prose(evidence)
        if (word := _YES_OR_NO.match(claim)) and (statement := _as_statement(asked)):
            odds = await self._infer(premise, statement)
            agrees, disagrees = odds if word[1].lower() == "yes" else reversed(odds)
            if disagrees > 0 or not terms(claim := claim[word.end() :], Stems()):
                return "backed" if agrees > 0 else "unbacked"
        elif word:
            claim = claim[word.end() :] or claim
        if _is_copy(claim, evidence):
            return "backed"
        if len(words(claim)) <= _FRAGMENT_WORDS and repeats(exchange, claim, evidence):
            return "backed"
        if evidence.coverage < _LEAST_COVERAGE and language_of(claim) == language_of(premise):
            return "unbacked"
        if {language_of(claim), language_of(premise)} != {"en"}:
            return "backed" if repeats(exchange, claim, evidence) else "unknown"
        if len(terms(claim, Stems())) < 3:
            claim = f"{asked} {claim}"
        entailment, _ = await self._infer(premise, claim)
        return "backed" if entailment > (_SURE if evidence.coverage < 1 else 0) else "unbacked"

    async def _infer(self, premise: str, hypothesis: str) -> tuple[float, float]:
        """The log odds that it follows, and that it is contradicted."""
        if self.fault and time.monotonic() < self._failed_at + _RETRY_SECONDS:
            raise CagError(self.fault)
        try:
            work = self._thread.submit(self._verifier.infer, [(premise, hypothesis)])
            ((entailment, contradiction),) = await asyncio.wrap_future(work)
        except CagError as error:
            self.fault, self._failed_at = str(error), time.monotonic()
            raise
        self.fault = None
        return entailment, contradiction


def find_repeats(exchange: Exchange, claims: Sequence[Claim]) -> list[Finding]:
    """With no model: a claim is backed only where it repeats one sentence of a document."""
    if not (claims := claims[:_AT_ONCE]):
        return []
    # One search for them all, since this competes with the engine for the interpreter.
    query = "\n".join([exchange.asked, *(claim.text for claim in claims)])
    passages = passages_for(exchange.edition.index, query, exchange.question.earlier)[:2]
    found = [(claim, find_evidence(claim.text, exchange.asked, passages)) for claim in claims]
    return [
        Finding(claim, evidence, "backed" if repeats(exchange, claim.text, evidence) else "unknown")
        for claim, evidence in found
    ]


def check_refusals(exchange: Exchange, claims: Sequence[Claim]) -> list[Finding]:
    """One with a figure of its own may say more: "It is $900 (not stated in the documents)"."""
    findings = []
    for claim in claims[:MOST_CLAIMS]:
        if (
            claim.is_refusal
            and figures(text := FILE_NAME.sub("", claim.text)) - exchange.figures_given
        ):
            evidence = _find(exchange, text)
            is_made_up = _has_other_figures(exchange, text, evidence)
            findings.append(Finding(claim, evidence, "unbacked" if is_made_up else "unknown"))
    return findings


def has_unknown_name(exchange: Exchange) -> bool:
    """The question names what no document does. A model may know it, and think that it read it."""
    unknown = set(filter(exchange.edition.index.lacks, names(exchange.asked, stems := Stems())))
    return bool(unknown and unknown - terms(exchange.system_message, stems))


def repeats(exchange: Exchange, claim: str, evidence: Evidence) -> bool:
    """One quote holds all its words and agrees on negation, in a place on the question's topic."""
    if len(evidence.quotes) != 1 or is_negated(claim) != is_negated(evidence.quotes[0].text):
        return False
    stems = Stems()
    claimed, asked = terms(claim, stems), terms(exchange.asked, stems)
    nearby = terms(evidence.excerpts[0].searched, stems)
    if _is_copy(claim, evidence):
        return True
    return (
        bool(claimed)
        and claimed <= nearby
        and signs(claim) <= signs(evidence.text)
        and claimed - asked <= terms(evidence.quotes[0].text, stems)
        and len(asked & nearby) >= _ON_TOPIC * len(asked)
        and not _has_other_names(exchange.asked, evidence)
    )


def _find(exchange: Exchange, claim: str) -> Evidence:
    query, earlier = f"{exchange.asked}\n{claim}", exchange.question.earlier
    passages = passages_for(exchange.edition.index, query, earlier, exchange.shown)
    return find_evidence(claim, exchange.asked, passages)


def _is_copy(claim: str, evidence: Evidence) -> bool:
    """Of a whole sentence: a part may leave out its condition."""
    quoted = evidence.quotes[0].text
    return words(claim) == words(quoted) and signs(claim) == signs(quoted)


def _is_off_topic(asked: str, evidence: Evidence) -> bool:
    """The entailment model sees whether a claim is true, but not whether it was asked for."""
    if " and " in asked:  # then no one passage need hold most of the question
        return False
    stems = Stems()
    is_english = {language_of(asked), language_of(evidence.text)} == {"en"}
    wanted = terms(asked, stems) if is_english else set()
    lacking = wanted - terms(evidence.text, stems)
    return evidence.relevance < _LEAST_RELEVANCE or 0 < len(lacking) >= _ON_TOPIC * len(wanted)


def _has_other_figures(exchange: Exchange, claim: str, evidence: Evidence) -> bool:
    """Than the evidence and the user have. A source may write 1 as "a" or "once"."""
    if has_other_currency(claim, evidence.text) or has_other_scale(claim, evidence.text):
        return True
    if not (claimed := figures(claim) - {"1"}):
        return False
    held = figures_held(evidence.text)
    if not held and language_of(evidence.text) not in SPELT_NUMBERS:
        return False  # it may spell its numbers in a way that we cannot read
    return bool(claimed - held - exchange.figures_given)


def _has_other_names(text: str, evidence: Evidence) -> bool:
    return bool(names(text, Stems()) - evidence.terms_nearby)


def _is_about_another(exchange: Exchange, claim: str, evidence: Evidence) -> bool:
    """ "It costs $99" is true of some product. Its passage must name the one that was asked for."""
    asked_for = names(exchange.asked, Stems()) if _PRONOUN.match(claim) else set()
    return bool(asked_for) and not asked_for & evidence.terms_nearby


def _as_prose(evidence: Evidence) -> str:
    """The entailment model was trained on plain sentences."""
    first = evidence.excerpts[0]
    return " ".join(f"{', '.join(first.place.splitlines()[1:])}: {first.body}".lstrip(": ").split())


def _as_statement(question: str) -> str | None:
    """ "Can I get a refund?" becomes "I can get a refund." Near enough, for other subjects."""
    if not (found := _CLOSED_QUESTION.search(question)):
        return None
    verb, subject, rest = found.groups("")
    return " ".join(f"{subject} {verb.lower() if subject else ''} {rest}.".split())
