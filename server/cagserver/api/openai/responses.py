"""`POST /v1/responses`, stateless: a second rendering of the same events, from the same cache."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from cagserver.api.asking import MOST_MESSAGES, Open, TokenLimit, unsupported
from cagserver.api.http.errors import error_body
from cagserver.api.openai.shared import (
    Content,
    OpenAIAsking,
    Role,
    as_text,
    json_schema_of,
    message_of,
    url_citations,
)
from cagserver.api.replies import Provenance, Rendering, answers, reply_to, server_sent
from cagserver.engines.protocol import Finish, Sampling
from cagserver.errors import BadRequest, CagError
from cagserver.prompt import Message, ToolCall
from cagserver.prompt.events import Answer, Delta

router = APIRouter()

Json = dict[str, Any]
Kind = Literal["reasoning", "message"]
_TEXT_TYPE = {"reasoning": "reasoning_text", "message": "output_text"}


class InputItem(Open):
    type: str = "message"
    role: Role = "user"
    content: Content = ""
    output: Content = ""
    name: str = ""
    arguments: str = ""
    call_id: Any = ""

    def message(self) -> Message:
        if self.type == "function_call":
            call = ToolCall(as_text(self.call_id), self.name, self.arguments)
            return Message("assistant", "", calls=(call,))
        if self.type == "function_call_output":
            return message_of("tool", self.output, "input", call_id=self.call_id)
        if self.type != "message":
            raise unsupported(f"An item of type {self.type[:40]!r}", "input")
        return message_of(self.role, self.content, "input")


class TextFormat(Open):
    type: Literal["text", "json_object", "json_schema"] = "text"
    body: Json | None = Field(default=None, alias="schema")


class TextOptions(Open):
    format: TextFormat = TextFormat()


class ResponsesRequest(OpenAIAsking):
    input: str | Annotated[list[InputItem], Field(min_length=1, max_length=MOST_MESSAGES)]
    instructions: str = ""
    max_output_tokens: TokenLimit | None = None
    text: TextOptions = TextOptions()
    include: tuple[str, ...] = ()
    stream_options: Json = Field(default_factory=dict)
    own_names: ClassVar = {"max_tokens": "max_output_tokens", "response_format": "text.format"}

    def conversation(self) -> list[Message]:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if (self.model_extra or {}).get(name):
                raise BadRequest(
                    f"This server keeps no responses, so it cannot take {name}. "
                    "Send the whole conversation as input.",
                    param=name,
                )
        items = [InputItem(content=self.input)] if isinstance(self.input, str) else self.input
        messages = [Message("system", self.instructions)] if self.instructions else []
        for message in (item.message() for item in items if item.type != "reasoning"):
            # Here each call is an item. In a chat they are part of the assistant's message.
            if message.calls and messages and messages[-1].role == "assistant":
                messages[-1] = messages[-1]._replace(calls=messages[-1].calls + message.calls)
            else:
                messages.append(message)
        return messages

    def sampling(self) -> Sampling:
        schema = json_schema_of(self.text.format.type, self.text.format.body)
        return self.base_sampling(self.max_output_tokens, json_schema=schema)


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseObject(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: Json | None
    incomplete_details: Json | None
    instructions: str | None
    output: list[Json]
    parallel_tool_calls: bool
    tool_choice: str | Json
    tools: list[Json]
    temperature: float
    top_p: float
    usage: ResponseUsage | None
    cag: Provenance | None


class _ResponsesRendering(Rendering):
    def __init__(self, request: ResponsesRequest, model: str, sampling: Sampling) -> None:
        sent = request.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        self._begun: ResponseObject = {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "instructions": request.instructions or None,
            "output": [],
            "parallel_tool_calls": request.parallel_tool_calls,
            "tool_choice": sent.get("tool_choice", "auto"),
            "tools": list(sent.get("tools", ())),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p if request.top_p else 0,
            "usage": None,
            "cag": None,
        }
        self._sent = -1
        self._open: Kind | None = None
        self._index = -1
        self._pieces: list[str] = []

    def whole(self, answer: Answer, cag: Provenance) -> ResponseObject:
        response = self._begun.copy()
        annotations = _annotations(answer)
        is_cut = answer.finish.reason == "length"
        response["status"] = "incomplete" if is_cut else "completed"
        response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        thought = [self._item("reasoning", answer.reasoning)] if answer.reasoning else []
        message = self._item("message", answer.text, response["status"], annotations)
        said = [message] if answer.text or not answer.calls else []
        response["output"] = [*thought, *said, *map(_call_item, answer.calls)]
        response["usage"], response["cag"] = _usage(answer.finish), cag
        return response

    def opening(self) -> bytes:
        return b"".join(
            self._event(f"response.{name}", response=self._begun)
            for name in ("created", "in_progress")
        )

    def delta(self, delta: Delta) -> bytes:
        if delta.call:
            return self._call_events(delta.call)
        kind: Kind = "reasoning" if delta.reasoning else "message"
        opening = self._turn_to(kind)
        self._pieces.append(delta.reasoning or delta.text)
        name = f"{_TEXT_TYPE[kind]}.delta"
        return opening + self._part_event(name, delta=self._pieces[-1], logprobs=[])

    def closing(self, answer: Answer, cag: Provenance) -> bytes:
        response = self.whole(answer, cag)
        ending = b"" if answer.calls else self._turn_to("message")
        ending += self._close_item(response["status"], _annotations(answer))
        return ending + self._event(f"response.{response['status']}", response=response)

    def failure(self, error: CagError) -> bytes:
        # The SDKs raise on an event that holds "error", and pass over one that only has that type.
        body = error_body(error)
        return self._event(
            "error", **body, **{k: v for k, v in body["error"].items() if k != "type"}
        )

    def _call_events(self, call: ToolCall) -> bytes:
        ending, item = self._close_item("completed"), _call_item(call)
        self._open = None
        self._index += 1
        begun = item | {"arguments": "", "status": "in_progress"}
        whole = {"item_id": item["id"], "name": call.name, "arguments": call.arguments}
        events: dict[str, Json] = {
            "output_item.added": {"item": begun},
            "function_call_arguments.delta": {"item_id": item["id"], "delta": call.arguments},
            "function_call_arguments.done": whole,
            "output_item.done": {"item": item},
        }
        return ending + b"".join(
            self._event(f"response.{name}", output_index=self._index, **fields)
            for name, fields in events.items()
        )

    def _turn_to(self, kind: Kind) -> bytes:
        if kind == self._open:
            return b""
        ending = self._close_item("completed")
        self._open, self._pieces = kind, []
        self._index += 1
        item = {**self._item(kind, "", "in_progress"), "content": []}
        added = self._event("response.output_item.added", output_index=self._index, item=item)
        return ending + added + self._part_event("content_part.added", part=_part(kind, ""))

    def _close_item(self, status: str, annotations: Sequence[Json] = ()) -> bytes:
        if (kind := self._open) is None:
            return b""
        text = "".join(self._pieces)
        item = self._item(kind, text, status, annotations)
        added = b"".join(
            self._part_event("output_text.annotation.added", annotation_index=n, annotation=each)
            for n, each in enumerate(annotations)
        )
        return (
            added
            + self._part_event(f"{_TEXT_TYPE[kind]}.done", text=text, logprobs=[])
            + self._part_event("content_part.done", part=item["content"][0])
            + self._event("response.output_item.done", output_index=self._index, item=item)
        )

    def _item(
        self, kind: Kind, text: str, status: str = "completed", annotations: Sequence[Json] = ()
    ) -> Json:
        item: Json = {"id": self._item_id(kind), "type": kind, "status": status}
        own: Json = {"summary": []} if kind == "reasoning" else {"role": "assistant"}
        return item | own | {"content": [_part(kind, text, annotations)]}

    def _item_id(self, kind: Kind | None) -> str:
        return f"{'rs' if kind == 'reasoning' else 'msg'}_{self.id}"

    def _part_event(self, name: str, **fields: Any) -> bytes:
        place = {"item_id": self._item_id(self._open), "output_index": self._index}
        return self._event(f"response.{name}", **place, content_index=0, **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        self._sent += 1
        return server_sent({"type": name, "sequence_number": self._sent} | fields, name)


def _call_item(call: ToolCall) -> Json:
    return {
        "id": f"fc_{call.id.removeprefix('call_')}",
        "type": "function_call",
        "status": "completed",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
    }


def _annotations(answer: Answer) -> list[Json]:
    return [{"type": "url_citation", **each} for each in url_citations(answer)]


def _part(kind: Kind, text: str, annotations: Sequence[Json] = ()) -> Json:
    extras: Json = {"annotations": annotations, "logprobs": []} if kind == "message" else {}
    return {"type": _TEXT_TYPE[kind], "text": text} | extras


def _usage(finish: Finish) -> ResponseUsage:
    return {
        "input_tokens": finish.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finish.completion_tokens,
        # Required by the format. Engines count all output together, reasoning included.
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
    }


@router.post("/v1/responses", **answers(ResponsesRequest, ResponseObject))
async def create_response(request: Request) -> Response:
    """Answer from the documents. Nothing is kept, so each request holds its whole conversation."""
    return await reply_to(request, ResponsesRequest, _ResponsesRendering)
