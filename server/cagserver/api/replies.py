"""Sends a stream of events as a plain or a streamed reply, and stops when the client has gone."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import cached_property
from typing import Any

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from cagserver.answer.pipeline import Events
from cagserver.api.asking import Asking, cache_control
from cagserver.api.http.bodies import read_body, takes
from cagserver.api.http.middleware import context_of, principal_of
from cagserver.app import queries
from cagserver.engines.protocol import Sampling
from cagserver.errors import BadRequest, CagError, Forbidden, explained
from cagserver.models.files import public_name
from cagserver.prompt.events import (
    Answer,
    CacheResult,
    Citation,
    Delta,
    End,
    Source,
    Start,
    Verdict,
)
from cagserver.records.questions.ids import new_reply_id
from cagserver.settings import Mode

KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),
]


class Provenance(TypedDict):
    """The `cag` object: how an answer was served, and what it rests on."""

    cache: CacheResult
    mode: Mode
    corpus: str
    verdict: Verdict
    sources: Sequence[Source]
    citations: Sequence[Citation]
    ignored: Sequence[str]


class Rendering(ABC):
    """One wire format for the events."""

    @cached_property
    def id(self) -> str:
        """The reply's, by which it can be rated."""
        return new_reply_id()

    @abstractmethod
    def whole(self, answer: Answer, cag: Provenance) -> Any: ...

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def delta(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self, answer: Answer, cag: Provenance) -> bytes: ...

    @abstractmethod
    def failure(self, error: CagError) -> bytes: ...


def answers(asking: type[Asking], reply: type) -> dict[str, Any]:
    """Describes for OpenAPI a route that may also answer with a stream."""
    streamed: dict[int, Any] = {200: {"content": {"text/event-stream": {}}}}
    return {"response_model": reply, "responses": streamed, "openapi_extra": takes(asking)}


def server_sent(data: Any, event: str | None = None) -> bytes:
    return (f"event: {event}\n".encode() if event else b"") + b"data: " + to_json(data) + b"\n\n"


async def reply_to(
    request: Request, kind: type[Asking], rendering: Callable[[Any, str, Sampling], Rendering]
) -> Response:
    context, principal = context_of(request.scope), principal_of(request)
    asking = await read_body(request, kind)
    runtime, headers = context.service.running().runtime, request.headers
    options = principal.current_tenant("public").settings
    question = asking.question(headers, options.cache_headers)
    if question.is_prefilled and options.grounding == "strict":
        raise BadRequest(
            "Grounding is strict here, and the rest of a sentence cannot be checked. "
            "Leave out the assistant's last message.",
            param="messages",
        )
    sampling = question.with_defaults(runtime.template.output.thinks).sampling
    rendered = rendering(asking, public_name(runtime.model), sampling)
    events = queries.ask(
        context.service,
        principal,
        question,
        cache_control(headers),
        context.began,
        streamed=asking.stream,
        reply_id=rendered.id,
    )
    ignored = asking.ignored()
    if question.tools and not runtime.template.call_syntax:
        ignored = ["tools", *(name for name in ignored if not name.startswith("tools."))]
    return _Reply(events, asking, rendered, ignored)


class _Reply(Response):
    """A stream's headers wait for its first text, so that a refusal still gets its HTTP status."""

    def __init__(
        self, events: Events, asking: Asking, rendering: Rendering, ignored: list[str]
    ) -> None:
        self._ignored = ignored
        self._events = events
        self._asking = asking
        self._rendering = rendering
        self._streaming = False
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._context = context_of(scope)
        self._send = send
        async with aclosing(self._events):
            try:
                start = await anext(self._events)
            except Forbidden as refusal:
                raise self._asking.in_own_words(refusal) from None
            assert isinstance(start, Start)
            self._start = self._context.start = start
            if start.age is not None:
                return await self._relay()
            tasks = [asyncio.create_task(job) for job in (self._relay(), self._attend(receive))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            if tasks[0] not in done:
                raise ClientDisconnect
            tasks[0].result()

    async def _relay(self) -> None:
        try:
            async for event in self._events:
                if isinstance(event, Start):
                    self._start = self._context.start = event
                elif isinstance(event, End):
                    return await self._finish(event.answer)
                elif self._asking.stream:
                    await self._write(self._opening() + self._rendering.delta(event))
        except Exception as error:
            if not self._streaming:
                raise
            failure = explained(error)
            await self._write(self._rendering.failure(failure), last=True)
            self._context.status = failure.status

    async def _attend(self, receive: Receive) -> None:
        """Keep a silent stream alive, and return when the client hangs up."""
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS / 2):
                    if (await receive())["type"] == "http.disconnect":
                        return
            except TimeoutError:
                if self._asking.stream and time.monotonic() - self._last_sent > KEEP_ALIVE_SECONDS:
                    await self._write(self._opening() + b": keep-alive\n\n")

    async def _finish(self, answer: Answer) -> None:
        self._context.tokens = answer.finish.completion_tokens
        cag: Provenance = {
            "cache": self._start.cache,
            "mode": answer.mode,
            "corpus": answer.corpus,
            "verdict": answer.verdict,
            "sources": answer.sources,
            "citations": answer.citations,
            "ignored": self._ignored,
        }
        if self._asking.stream:
            ending = self._opening() + self._rendering.closing(answer, cag)
            return await self._write(ending, last=True)
        body = to_json(self._rendering.whole(answer, cag))
        await self._begin(
            [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        )
        await self._send({"type": "http.response.body", "body": body})

    def _opening(self) -> bytes:
        return b"" if self._streaming else self._rendering.opening()

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        self._last_sent = time.monotonic()
        if not self._streaming:
            self._streaming = True
            await self._begin(_STREAM_HEADERS)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        start = self._start
        ours = [
            (b"cache-control", b"no-store"),
            (b"x-cag-cache", start.cache.encode()),
            (b"x-cag-mode", start.mode.encode()),
            (b"x-cag-corpus", start.corpus.encode()),
        ]
        if start.age is not None:
            ours.append((b"age", b"%d" % start.age))
        await self._send({"type": "http.response.start", "status": 200, "headers": headers + ours})
