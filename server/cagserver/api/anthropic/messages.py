"""`POST /v1/messages`: one more rendering of the same events, from the same cache."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from cagserver.api.anthropic.request import CountRequest, MessagesRequest
from cagserver.api.http.bodies import read_body, takes
from cagserver.api.http.errors import AnthropicErrorBody, anthropic_error_body
from cagserver.api.http.middleware import principal_of, service_of
from cagserver.api.replies import Provenance, Rendering, answers, reply_to, server_sent
from cagserver.app.queries import count_tokens
from cagserver.engines.protocol import Finish, Sampling
from cagserver.errors import CagError
from cagserver.prompt import ToolCall
from cagserver.prompt.events import Answer, Delta

router = APIRouter(
    responses={"default": {"model": AnthropicErrorBody, "description": "A refusal or a failure"}}
)

StopReason = Literal[
    "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
]
_SIGNATURE = "unsigned"
"""Clients expect one. Reasoning that they send back is never read, so there is nothing to prove."""


class Thought(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class CharLocation(TypedDict):
    type: Literal["char_location"]
    cited_text: str
    document_index: int
    document_title: str
    start_char_index: int
    end_char_index: int


class CitedText(TypedDict):
    type: Literal["text"]
    text: str
    citations: list[CharLocation] | None


class ToolUse(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(TypedDict):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageObject(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Thought | CitedText | ToolUse]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    cag: Provenance | None


@dataclass(frozen=True)
class TokenCount:
    input_tokens: int


class _MessageRendering(Rendering):
    def __init__(self, request: MessagesRequest, model: str, sampling: Sampling) -> None:
        self._request = request
        self._begun: MessageObject = {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Finish("stop", 0, 0, 0)),  # engines report it only at the end
            "cag": None,
        }
        self._open: str | None = None
        self._index = -1

    def whole(self, answer: Answer, cag: Provenance) -> MessageObject:
        message, thinking = self._begun.copy(), self._request.thinking
        thought = [_thought(thinking.shown(answer.reasoning), _SIGNATURE)]
        message["content"] = [
            *(thought if answer.reasoning and thinking.is_wanted else []),
            *([_text(answer.text, char_locations(answer) or None)] if answer.text else []),
            *(_tool_use(call, json.loads(call.arguments)) for call in answer.calls),
        ]
        message["stop_reason"], message["stop_sequence"] = self._stop(answer)
        message["usage"], message["cag"] = _usage(answer.finish), cag
        return message

    def opening(self) -> bytes:
        return _event("message_start", message=self._begun)

    def delta(self, delta: Delta) -> bytes:
        if delta.call:
            begun = self._begin_block(_tool_use(delta.call, {}))
            return begun + self._add("input_json", partial_json=delta.call.arguments)
        if delta.text:
            return self._continue_block(_text("", None)) + self._add("text", text=delta.text)
        thinking = self._request.thinking
        if not (delta.reasoning and thinking.is_wanted):
            return _event("ping")  # or long reasoning would look like a dead connection
        begun = self._continue_block(_thought("", ""))
        return begun + self._add("thinking", thinking=thinking.shown(delta.reasoning))

    def closing(self, answer: Answer, cag: Provenance) -> bytes:
        cited = char_locations(answer) if self._open == "text" else []
        reason, sequence = self._stop(answer)
        stop = {"stop_reason": reason, "stop_sequence": sequence}
        return (
            b"".join(self._add("citations", citation=each) for each in cited)
            + self._end_block()
            + _event("message_delta", delta=stop, usage=_usage(answer.finish), cag=cag)
            + _event("message_stop")
        )

    def failure(self, error: CagError) -> bytes:
        return server_sent(anthropic_error_body(error), "error")

    def _stop(self, answer: Answer) -> tuple[StopReason, str | None]:
        finish = answer.finish
        if answer.finish_reason == "tool_calls":
            return "tool_use", None
        if finish.reason == "stop":
            return "stop_sequence" if finish.stop_string else "end_turn", finish.stop_string
        is_at_limit = finish.completion_tokens >= self._request.max_tokens
        return "max_tokens" if is_at_limit else "model_context_window_exceeded", None

    def _continue_block(self, empty: Thought | CitedText) -> bytes:
        return b"" if self._open == empty["type"] else self._begin_block(empty)

    def _begin_block(self, empty: Thought | CitedText | ToolUse) -> bytes:
        ended = self._end_block()
        self._open, self._index = empty["type"], self._index + 1
        return ended + _event("content_block_start", index=self._index, content_block=empty)

    def _add(self, kind: str, **fields: Any) -> bytes:
        delta = {"type": f"{kind}_delta", **fields}
        return _event("content_block_delta", index=self._index, delta=delta)

    def _end_block(self) -> bytes:
        if self._open is None:
            return b""
        signed = self._add("signature", signature=_SIGNATURE) if self._open == "thinking" else b""
        return signed + _event("content_block_stop", index=self._index)


def char_locations(answer: Answer) -> list[CharLocation]:
    """Each vouches for a whole text block, so an answer that also says what nothing backs has none.

    Programs read `content[0].text`, so an answer is never cut into a block for each claim.
    """
    if answer.verdict != "supported" and _has_uncited_words(answer):
        return []
    quotes = dict.fromkeys((each.source, each.quote) for each in answer.citations)
    return [_location(answer, number, quote) for number, quote in quotes]


def _has_uncited_words(answer: Answer) -> bool:
    cited = {at for each in answer.citations for at in range(each.start, each.end)}
    return any(each.isalnum() and at not in cited for at, each in enumerate(answer.text))


def _location(answer: Answer, number: int, quote: str) -> CharLocation:
    source = answer.sources[number]
    start = source.start + source.text.index(quote)
    return {
        "type": "char_location",
        "cited_text": quote,
        "document_index": number,
        "document_title": source.path or source.title or "",
        "start_char_index": start,
        "end_char_index": start + len(quote),
    }


def _event(name: str, **fields: Any) -> bytes:
    return server_sent({"type": name, **fields}, name)


def _thought(text: str, signature: str) -> Thought:
    return {"type": "thinking", "thinking": text, "signature": signature}


def _text(text: str, citations: list[CharLocation] | None) -> CitedText:
    return {"type": "text", "text": text, "citations": citations}


def _tool_use(call: ToolCall, arguments: dict[str, Any]) -> ToolUse:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(finish: Finish) -> MessageUsage:
    """Here the three kinds of input add up to the prompt."""
    return {
        "input_tokens": finish.prompt_tokens - finish.cached_tokens,
        "cache_read_input_tokens": finish.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": finish.completion_tokens,
    }


@router.post("/v1/messages", **answers(MessagesRequest, MessageObject))
async def create_message(request: Request) -> Response:
    """Answer a conversation from the documents, in Anthropic's format."""
    return await reply_to(request, MessagesRequest, _MessageRendering)


@router.post(
    "/v1/messages/count_tokens", response_model=TokenCount, openapi_extra=takes(CountRequest)
)
async def count_message_tokens(request: Request) -> Response:
    """The tokens of the prompt that this request would make, with the documents in it."""
    question = (await read_body(request, CountRequest)).question(request.headers, ())
    tokens = await count_tokens(service_of(request), principal_of(request), question)
    return JSONResponse(vars(TokenCount(tokens)))
