"""Notices an engine that is up but writes nonsense, as when a corpus's KV memory holds a NaN.

Any client can make an answer look like that. So an answer only makes us ask a question of our own,
which no request can shape, and only the reply to that leads to a prefill.
"""

import asyncio
import logging
import string
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from cagserver.corpus.loader import Loader
from cagserver.corpus.runtime import Runtime
from cagserver.engines.protocol import Sampling
from cagserver.errors import CagError
from cagserver.prompt import Message

log = logging.getLogger(__name__)

_PROBE = [Message("user", "In one sentence, what are these documents about?")]
_PROBE_TOKENS = 16
_PROBE_PATIENCE_SECONDS = 120
_BETWEEN_PROBES_SECONDS = 10
_BETWEEN_PREFILLS_SECONDS = (60, 300, 900, 3600)
"""The pause after each prefill in a row. The last repeats."""
_REMEMBERED_SECONDS = 7200
"""After so long without a failed probe, the warning goes and the pauses start over."""
_SHORTEST_RUN = 8


def _is_stuck_on(text: str, first_token: str) -> bool:
    """NaN logits choose token 0 from then on. `first_token` is its text, if it has any."""
    first_token = first_token.strip()
    return not text.replace(first_token, "").strip() or (
        bool(first_token) and text.endswith(first_token * _SHORTEST_RUN)
    )


def _is_one_repetition(text: str) -> bool:
    period = (text + text).find(text, 1)
    is_one_sign = period == 1 and text[0] in string.punctuation
    return is_one_sign or 0 < period <= len(text) // _SHORTEST_RUN


@dataclass
class _Case:
    suspected: bool = False
    symptom: str | None = None
    """What was wrong with the last probe."""
    persists: bool = False
    """A prefill has not helped, or there is nothing to prefill."""
    prefills: int = 0
    failed_at: float = 0.0
    next_probe: float = 0.0
    next_prefill: float = 0.0


class Watchdog:
    def __init__(self, runtime: Runtime) -> None:
        self._engine, self._template = runtime.engine, runtime.template
        self._residency = runtime.residency
        self.clock = time.monotonic
        self._cases: WeakKeyDictionary[Loader, _Case] = WeakKeyDictionary()

    def trusts(self, loader: Loader, output: str) -> bool:
        """Whether an answer, with its reasoning, may be stored. If it looks wrong, we probe."""
        if self._is_nonsense(output):
            self._cases.setdefault(loader, _Case()).suspected = True
            return False
        return not self._cases.get(loader, _Case()).symptom

    @contextmanager
    def watching(self, loader: Loader) -> Iterator[None]:
        try:
            yield
        except CagError as error:
            if _is_the_models_fault(error):
                self._cases.setdefault(loader, _Case()).suspected = True
            raise

    def persists(self, loader: Loader) -> bool:
        return self._cases.get(loader, _Case()).persists

    def warning(self, loader: Loader) -> str | None:
        case = self._cases.get(loader, _Case())
        if case.persists:
            return (
                f"The model keeps failing a test question. {case.symptom} Restart the engine. "
                "If that does not help, try another dtype or model."
            )
        if case.symptom:
            return f"The model fails a test question. {case.symptom} The corpus is prefilled again."
        if case.failed_at:
            minutes = (self.clock() - case.failed_at) / 60
            return f"The model failed a test question {minutes:.0f} min ago, and has recovered."
        return None

    async def check(self) -> None:
        for loader, case in list(self._cases.items()):
            if loader.edition is None:
                del self._cases[loader]
            elif self.clock() < case.next_probe or self._engine.fault:
                continue
            elif case.suspected or case.symptom:
                await self._examine(loader, case)
            elif not case.failed_at or self.clock() > case.failed_at + _REMEMBERED_SECONDS:
                del self._cases[loader]

    async def _examine(self, loader: Loader, case: _Case) -> None:
        if not await self._confirms(loader, case):
            return
        if loader.serving().prefix.token_ids and self.clock() >= case.next_prefill:
            log.warning(
                "The model fails a test question for %s. %s Prefilling the corpus afresh.",
                loader.tenant.name,
                case.symptom,
            )
            pause = _BETWEEN_PREFILLS_SECONDS[: case.prefills + 1][-1]
            case.prefills += 1
            try:
                await loader.prefill_afresh()
            finally:
                case.next_prefill = self.clock() + pause
            if not await self._confirms(loader, case):
                return
        if not case.persists:
            case.persists = True
            log.error("%s: %s", loader.tenant.name, self.warning(loader))

    async def _confirms(self, loader: Loader, case: _Case) -> bool:
        case.suspected = False
        try:
            symptom = await self._probe(loader)
        except (CagError, TimeoutError):  # it is busy or down, which says nothing of its answers
            case.suspected = True
            return False
        finally:
            case.next_probe = self.clock() + _BETWEEN_PROBES_SECONDS
        if symptom:
            case.failed_at = self.clock()
        elif case.symptom:
            case.persists = False
            log.info("The model answers properly again for %s.", loader.tenant.name)
        case.symptom = symptom
        return symptom is not None

    async def _probe(self, loader: Loader) -> str | None:
        """What is wrong with the reply to our own question, if anything."""
        edition, template = loader.serving(), self._template
        if edition.prefix.token_ids:
            suffix = template.suffix(_PROBE)
        else:
            suffix = template.encode(edition.tokenized.instructions, _PROBE)
        pieces = self._engine.generate(edition.prefix, suffix, Sampling(_PROBE_TOKENS))
        try:
            with self._residency.holding(edition.prefix):
                async with asyncio.timeout(_PROBE_PATIENCE_SECONDS), aclosing(pieces):
                    reply = "".join([piece async for piece in pieces if isinstance(piece, str)])
        except CagError as error:
            if not _is_the_models_fault(error):
                raise
            return str(error)
        return (
            "It writes nothing, or one token over and over." if self._is_nonsense(reply) else None
        )

    def _is_nonsense(self, output: str) -> bool:
        return _is_stuck_on(output, self._template.first_token) or _is_one_repetition(output)


def _is_the_models_fault(error: CagError) -> bool:
    """An engine that finds the NaN itself fails the request, where it refuses or defers others."""
    return error.status == 500
