"""What a tenant's principal may do, by whichever route or protocol it came."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import asdict, dataclass
from functools import partial
from itertools import compress
from typing import TypeVar

from cagserver.answer.compose import Room, compose
from cagserver.answer.grounding.plan import Plan
from cagserver.answer.pipeline import Events
from cagserver.app.privacy import records_a_bypass
from cagserver.app.service import Service
from cagserver.auth import public
from cagserver.auth.principals import Principal, Role
from cagserver.cache.policy import is_private
from cagserver.corpus.edition import Edition, FileStatus
from cagserver.documents.corpus import Document
from cagserver.documents.walk import is_withheld
from cagserver.errors import ContextTooLong, NotFound
from cagserver.models.files import public_name
from cagserver.prompt.events import End, Source, Start
from cagserver.prompt.question import CacheControl, Question
from cagserver.records.questions.ids import new_reply_id
from cagserver.retrieval.paths import matching_paths
from cagserver.settings import Mode

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class ScoredSource(Source):
    score: float = 0.0


@dataclass(frozen=True)
class Passages:
    passages: list[ScoredSource]
    corpus: str


@dataclass(frozen=True)
class Documents:
    tenant: str
    model: str
    corpus: str
    mode: Mode
    reason: str
    tokens: int
    window: int
    documents: list[FileStatus]
    role: Role
    record_days: float
    """How long questions are kept. 0 if they are not."""
    chat_days: float
    """Likewise for the chats of people who sign in."""


@dataclass(frozen=True)
class DocumentText:
    path: str
    text: str
    corpus: str


@dataclass(frozen=True, slots=True)
class LoadedDocument:
    document: Document
    tokens: int
    warning: str | None
    """What of its file is lost or in doubt."""


async def ask(
    service: Service,
    principal: Principal,
    question: Question,
    control: CacheControl,
    began: float,
    *,
    streamed: bool = False,
    reply_id: str = "",
) -> Events:
    """`began` is when the request arrived, by `time.perf_counter`. A caller that lets its client
    rate the reply passes a `new_reply_id()`, and shows it bare or after a prefix like `msg_`."""
    reply_id = reply_id or new_reply_id()
    tenant, first_token = principal.current_tenant("public"), 0.0
    if is_public := principal.role == "public":
        question, control = public.confine(question, control, tenant.settings)
    parts = service.running()
    if streamed and parts.caches.repeats.wants_another(principal, question, began):
        control = control._replace(no_cache=True)
    events = parts.answering.answer(tenant, question, control, is_public=is_public)
    async with aclosing(events):
        async for event in events:
            principal.current_tenant("public" if is_public else "reader")
            if isinstance(event, Start):
                start = event
            else:
                first_token = first_token or time.perf_counter() - began
            if isinstance(event, End):
                seconds = time.perf_counter() - began
                parts.caches.repeats.note_answer(principal, question, began + seconds)
                service.activity.answered(tenant.name, start, event.answer, first_token, seconds)
                if not is_private(question, event.answer) and (
                    start.cache != "bypass"
                    or await records_a_bypass(tenant, question, control, is_public)
                ):
                    parts.questions.note(reply_id, tenant, question, event, start, is_public)
                event = End(public.published(event.answer, tenant.settings)) if is_public else event
            yield event


async def search(
    service: Service,
    principal: Principal,
    query: str,
    max_tokens: int | None,
    path: str | None = None,
) -> Passages:
    await service.running().loaders.of(principal.current_tenant()).up_to_date()
    edition = _edition(service, principal)
    budget = max_tokens or edition.options.retrieval_tokens
    found = await _in_turn(principal, partial(edition.index.search, query, budget, path=path))
    scored = [ScoredSource(**asdict(edition.source_of(p)), score=p.score) for p in found]
    return Passages(scored, edition.corpus.version)


async def count_tokens(service: Service, principal: Principal, question: Question) -> int:
    """Of the prompt that it would make. No model runs, and nothing is recorded."""
    tenant, parts = principal.current_tenant(), service.running()
    edition, template = parts.loaders.of(tenant).serving(), parts.runtime.template
    room, plan = Room.of(edition, parts.runtime.residency), Plan.of(question, tenant.settings)

    def count() -> int:
        resident = len(edition.prefix.token_ids)
        try:
            prompt = compose(edition, question, template, room, plan, probe=[])
        except ContextTooLong:
            # A client counts in order to learn this. There is no prompt, so its texts stand in.
            texts = [message.text for message in question.messages()]
            texts += map("".join, question.tools.offered if question.tools else ())
            return resident + sum(template.count_tokens(texts))
        return len(prompt.prefix.token_ids) + len(prompt.suffix)

    return await _in_turn(principal, count)


def list_documents(service: Service, principal: Principal) -> Documents:
    runtime, edition = service.running().runtime, _edition(service, principal)
    tenant = principal.current_tenant()
    return Documents(
        tenant.name,
        public_name(runtime.model),
        edition.corpus.version,
        edition.placement.mode,
        edition.placement.public_reason,
        edition.tokenized.tokens,
        runtime.engine.window,
        [file for file in edition.tokenized.files() if not is_withheld(file.status, file.reason)],
        principal.role,
        tenant.settings.days_recorded,
        tenant.settings.days_of_chats,
    )


async def loaded_documents(
    service: Service, principal: Principal, pattern: str | None = None
) -> list[LoadedDocument]:
    """In the order of their paths. `pattern` is as in .gitignore."""
    edition = _edition(service, principal)
    paths = sorted(edition.tokenized.by_path)
    if pattern is not None:
        matches = await _in_turn(principal, partial(matching_paths, pattern, paths))
        paths = list(compress(paths, matches))
    return _loaded(edition, paths)


def loaded_document(service: Service, principal: Principal, path: str) -> LoadedDocument:
    edition = _edition(service, principal)
    if path not in edition.tokenized.by_path:
        raise NotFound("No loaded document has this path. The list of documents gives each one's.")
    return _loaded(edition, [path])[0]


def read_document(service: Service, principal: Principal, path: str) -> DocumentText:
    text = loaded_document(service, principal, path).document.text
    return DocumentText(path, text, _edition(service, principal).corpus.version)


def room(service: Service, principal: Principal) -> Room:
    return Room.of(_edition(service, principal), service.running().runtime.residency)


async def _in_turn(principal: Principal, work: Callable[[], T]) -> T:
    """On the tenant's own threads."""
    gate = principal.current_tenant().gate
    async with gate.turn():
        result = await asyncio.wrap_future(gate.threads.submit(work))
    principal.current_tenant()
    return result


def _loaded(edition: Edition, paths: list[str]) -> list[LoadedDocument]:
    reasons = {file.path: file.reason for file in edition.corpus.files if file.status == "loaded"}
    documents, tokens = edition.tokenized.by_path, edition.tokenized.document_tokens
    return [
        LoadedDocument(documents[path], tokens[documents[path].digest], reasons.get(path))
        for path in paths
    ]


def _edition(service: Service, principal: Principal) -> Edition:
    return service.running().loaders.of(principal.current_tenant()).serving()
