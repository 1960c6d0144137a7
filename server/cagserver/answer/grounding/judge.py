"""Yes-or-no questions to the serving model, and the trial that shows whether it can be asked.

Models lean towards yes or no by different amounts, so the trial also sets where the line lies.
"""

import asyncio
import logging
import math
import statistics
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import astuple, dataclass
from typing import Literal

from cagserver.cache.key import digest
from cagserver.corpus.runtime import Runtime
from cagserver.documents.corpus import Document
from cagserver.engines.protocol import Logprobs, Prefix, Sampling
from cagserver.errors import CagError
from cagserver.prompt import DEFAULT_INSTRUCTIONS, Message, system_text, with_passages
from cagserver.retrieval.languages import NAMES
from cagserver.state import State

log = logging.getLogger(__name__)

Found = Literal["yes", "doubtful", "no"]
"""Whether the documents answer a question."""

_IS_ANSWERED = "Do the documents answer this exact question? (Yes/No):"
"""Put in the model's mouth, where it shares all of the answer's prompt."""
_IS_BACKED = "Does the passage state this, for exactly what was asked? (Yes/No):"
_IS_SMALL_TALK = "Is that only a greeting, thanks or small talk? (Yes/No):"
_CHECKING = "Check statements against a passage."

_SAMPLE = Document(
    "library.md",
    "The library opens at 9 am. Members may borrow six books at a time. Dogs are not allowed "
    "inside. A lost card costs $7.",
)
_ANSWERED = (
    "How many books can I take home?",
    "Can I bring my dog?",
    "Lost card: what is the fee?",
)
_UNANSWERED = (
    "What is the fine for a late book?",
    "Is there a café?",
    "Who runs the library?",
    "What is the capital of Peru?",
)
_BACKED = (
    ("How many books can I take home?", "You can take six books."),
    ("Can I bring my dog?", "No, you cannot."),
)
_UNBACKED = (
    ("What is the fine for a late book?", "The fine for a late book is $7."),
    ("Can I bring my dog?", "Yes, dogs are allowed inside."),
)
_MOST_SHIFT = 2.0
"""Of a threshold from the middle, in log odds."""
_RETRY_SECONDS = 30
_LEAST_GAP = 1.0
"""Between the mean log odds of the trial's yes and no cases."""


@dataclass(frozen=True)
class Thresholds:
    """Log odds of yes, below which the model means no. None where it failed its trial."""

    answered: float | None = None
    backed: float | None = None
    unanswered: float | None = None
    """Up to this, its no to a question is as firm as in the trial."""


class Judge:
    def __init__(self, runtime: Runtime, state: State) -> None:
        self._engine, self._template, self._state = runtime.engine, runtime.template, state
        wording = (_IS_ANSWERED, _IS_BACKED, _CHECKING, _SAMPLE.text, DEFAULT_INSTRUCTIONS)
        cases = (_ANSWERED, _UNANSWERED, _BACKED, _UNBACKED)
        self._trial = digest(runtime.identity[:2], wording, cases, with_passages("?", ["."]))
        self._probe = self._template.answer_opening(_IS_ANSWERED)
        self._trying = asyncio.Lock()
        self._retry_at = 0.0
        self.thresholds: Thresholds | None = None
        """None until the model has been tried."""

    @property
    def can_decline(self) -> bool:
        return self.thresholds is not None and self.thresholds.answered is not None

    @property
    def can_check(self) -> bool:
        return self.thresholds is not None and self.thresholds.backed is not None

    @property
    def probe(self) -> list[int]:
        """Added to a prompt, it asks whether the documents hold the answer. It may be empty."""
        return self._probe if self.can_decline else []

    def finds_answer(self, scores: Logprobs) -> Found:
        """A long corpus draws a model towards no, so only a firm one counts as that."""
        assert self.thresholds and self.thresholds.answered is not None
        assert self.thresholds.unanswered is not None
        if (odds := self._log_odds(scores)) >= self.thresholds.answered:
            return "yes"
        return "doubtful" if odds > self.thresholds.unanswered else "no"

    async def backs(
        self, owner: str, passage: str, claim: str, earlier: str = "", question: str = ""
    ) -> bool:
        """With a question, the claim must also answer it. `earlier` is the one before that."""
        assert self.thresholds and self.thresholds.backed is not None
        return (
            await self._backing(owner, passage, claim, earlier, question) >= self.thresholds.backed
        )

    async def is_small_talk(self, owner: str, message: str) -> bool:
        return await self._ask(owner, "Sort messages.", message, _IS_SMALL_TALK) > 0

    async def translate(self, owner: str, text: str, language: str) -> str:
        request = f"{text}\n\nTranslate those lines into {NAMES[language]}. Write nothing else."
        ids = self._template.encode("Translate.", [Message("user", request)], direct=True)
        limit = min(len(ids), self._engine.window - len(ids))
        async with aclosing(self._engine.generate(Prefix(owner), ids, Sampling(limit))) as output:
            return "".join([piece async for piece in output if isinstance(piece, str)])

    async def try_out(self) -> None:
        """Once for a model. If the engine fails meanwhile, a later call tries again."""
        async with self._trying:
            if self.thresholds or time.monotonic() < self._retry_at:
                return
            trial, *kept = self._state.recall("trial") or [None]
            try:
                self.thresholds = (
                    Thresholds(*kept) if trial == self._trial else await self._run_trial()
                )
            except CagError as error:
                log.warning("The model could not be tried as a judge. %s", error)
                self._retry_at = time.monotonic() + _RETRY_SECONDS
            else:
                self._state.remember("trial", [self._trial, *astuple(self.thresholds)])

    async def _run_trial(self) -> Thresholds:
        owner, system = "trial", system_text(DEFAULT_INSTRUCTIONS, [_SAMPLE])
        passage = f"[{_SAMPLE.path}]\n{_SAMPLE.text}"

        # One at a time, so that each reuses the KV of the system message.
        async def answered(questions: Sequence[str]) -> list[float]:
            turns = (with_passages(question, [passage]) for question in questions)
            return [await self._ask(owner, system, turn, _IS_ANSWERED) for turn in turns]

        async def backed(cases: Sequence[tuple[str, str]]) -> list[float]:
            return [await self._backing(owner, passage, claim, "", asked) for asked, claim in cases]

        # It takes a clear no to doubt a question, and a clear yes to back a claim.
        yes, no = await answered(_ANSWERED), await answered(_UNANSWERED)
        doubt = threshold(yes, no, towards=-1)
        return Thresholds(
            answered=doubt,
            backed=threshold(await backed(_BACKED), await backed(_UNBACKED), towards=1),
            unanswered=None if doubt is None else max(statistics.fmean(no), doubt - _MOST_SHIFT),
        )

    async def _backing(
        self, owner: str, passage: str, claim: str, earlier: str, question: str
    ) -> float:
        said = f"Question: {question}\nAnswer: {claim}" if question else f"Statement: {claim}"
        said = f"Earlier question: {earlier}\n{said}" if earlier else said
        return await self._ask(owner, _CHECKING, f"Passage:\n{passage}\n\n{said}", _IS_BACKED)

    async def _ask(self, owner: str, system: str, message: str, opening: str) -> float:
        ids = self._template.encode(system, [Message("user", message)])
        ids += self._template.answer_opening(opening)
        return self._log_odds(await self._engine.score(Prefix(owner), ids))

    def _log_odds(self, scores: Logprobs) -> float:
        """A word that is not among the likeliest counts as the least likely of them."""
        least = math.exp(max(min(scores.values()), -100))
        chances = {"yes": least, "no": least}
        for token, logprob in scores.items():
            if (word := self._template.decode([token]).strip().lower()) in chances:
                chances[word] += math.exp(logprob)
        return math.log(chances["yes"] / chances["no"])


def threshold(yes: Sequence[float], no: Sequence[float], towards: int) -> float | None:
    """Halfway from the middle to the yes cases (`towards` 1) or the no cases (-1).

    None unless the model tells every yes from every no, and clearly.
    """
    high, low = statistics.fmean(yes), statistics.fmean(no)
    if min(yes) <= max(no) or high - low < _LEAST_GAP:
        return None
    return (high + low) / 2 + towards * min((high - low) / 4, _MOST_SHIFT)
