"""The four tools, each a rendering of one of `app.queries`."""

from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request

from cagserver.api.asking import cache_control
from cagserver.api.http.middleware import context_of, principal_of, service_of
from cagserver.api.mcp import paging
from cagserver.api.mcp.definitions import (
    ASK,
    LIST_DOCUMENTS,
    READ_DOCUMENT,
    SEARCH,
    Arguments,
    AskArguments,
    AskResult,
    CitedPlace,
    FoundPassage,
    ListArguments,
    ListedDocument,
    ListResult,
    ReadArguments,
    ReadResult,
    SearchArguments,
    SearchResult,
)
from cagserver.api.openai.chat import ChatMessage, ChatRequest
from cagserver.app import queries
from cagserver.errors import BadRequest
from cagserver.prompt.events import Answer, End, Source, Start, Verdict

A = TypeVar("A", bound=Arguments)
R = TypeVar("R")
Given = Mapping[str, Any]

_WARNINGS: dict[Verdict, str] = {
    "unsupported": "The documents do not back this answer. Do not rely on it or cite it.",
    "unchecked": "This answer was not checked against the documents.",
    "chat": "This reply does not rest on the documents.",
}
_CUT = "It was cut off at the length limit. Ask a narrower question."


async def ask(request: Request, given: Given) -> AskResult:
    arguments, context = _parsed(given, AskArguments), context_of(request.scope)
    principal, headers = principal_of(request), request.headers
    # Made as chat makes it, so that the two share their cached answers.
    chat = ChatRequest.model_validate(
        {"messages": [ChatMessage(role="user", content=_not_blank(arguments.question, "question"))]}
    )
    question = chat.question(headers, principal.current_tenant("public").settings.cache_headers)
    events = queries.ask(
        context.service, principal, question, cache_control(headers), context.began
    )
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Start):
                context.start = event
            elif isinstance(event, End):
                answer = event.answer
    context.tokens = answer.finish.completion_tokens
    return _rendered(answer, arguments.quotes)


def _rendered(answer: Answer, with_quotes: bool) -> AskResult:
    """The verdict and its warning come first, where a host that shortens results leaves them."""
    warnings = [_WARNINGS.get(answer.verdict), _CUT if answer.finish.reason == "length" else None]
    # Sources that back only a part of an answer would be cited for all of it.
    sources = () if answer.verdict == "unsupported" else answer.sources

    def cited(number: int, source: Source) -> CitedPlace:
        quotes = dict.fromkeys(each.quote for each in answer.citations if each.source == number)
        return _shaped(CitedPlace, **_place(source), quotes=list(quotes) if with_quotes else None)

    return _shaped(
        AskResult,
        verdict=answer.verdict,
        warning=" ".join(filter(None, warnings)) or None,
        answer=answer.text,
        sources=[cited(*each) for each in enumerate(sources)],
    )


async def search(request: Request, given: Given) -> SearchResult:
    arguments = _parsed(given, SearchArguments)
    found = await queries.search(
        service_of(request),
        principal_of(request),
        _not_blank(arguments.query, "query"),
        arguments.max_tokens,
        arguments.path or None,
    )
    passages = [
        _shaped(FoundPassage, **_place(p), score=p.score, text=p.text) for p in found.passages
    ]
    return SearchResult(passages=passages)


async def list_documents(request: Request, given: Given) -> ListResult:
    arguments = _parsed(given, ListArguments)
    loaded = await queries.loaded_documents(
        service_of(request), principal_of(request), arguments.path or None
    )
    page, cursor = paging.page_of_list(loaded, arguments.cursor)
    listed = [
        _shaped(
            ListedDocument,
            path=each.document.path,
            tokens=each.tokens,
            title=each.document.title or None,
            warning=each.warning,
        )
        for each in page
    ]
    return _shaped(ListResult, total=len(loaded), documents=listed, next_cursor=cursor)


async def read_document(request: Request, given: Given) -> ReadResult:
    arguments = _parsed(given, ReadArguments)
    loaded = queries.loaded_document(service_of(request), principal_of(request), arguments.path)
    document = loaded.document
    start, end, cursor = paging.part_of_text(
        document, arguments.start, arguments.max_characters, arguments.cursor
    )
    return _shaped(
        ReadResult,
        path=document.path,
        url=document.link(start) or None,
        warning=loaded.warning,
        start=start,
        end=end,
        total_characters=len(document.text),
        next_cursor=cursor,
        text=document.text[start:end],
    )


BY_NAME = {
    ASK.name: ask,
    SEARCH.name: search,
    LIST_DOCUMENTS.name: list_documents,
    READ_DOCUMENT.name: read_document,
}


def _parsed(given: Given, kind: type[A]) -> A:
    """Models send null for an argument that they mean to leave out."""
    try:
        return kind.model_validate({name: v for name, v in given.items() if v is not None})
    except ValidationError as invalid:
        first = invalid.errors()[0]
        raise BadRequest(
            f"{str(first['loc'][0])[:80]}: {first['msg']}. "
            f"This tool takes: {', '.join(kind.model_fields)}."
        ) from None


def _not_blank(text: str, name: str) -> str:
    if not text.strip():
        raise BadRequest(f"{name} is empty. Say what you want to know.")
    return text


def _place(source: Source) -> dict[str, object]:
    return {
        "path": source.path,
        "heading": source.heading or None,
        "page": source.page,
        "url": source.url,
        "start": source.start,
    }


def _shaped(kind: Callable[..., R], **fields: object) -> R:
    """Without the fields that are None, which would cost the agent tokens and tell it nothing."""
    return kind(**{name: value for name, value in fields.items() if value is not None})
