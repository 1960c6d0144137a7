"""`POST /v1/chat/completions`: OpenAI's request and its two renderings."""

import time
from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from cagserver.api.asking import MOST_MESSAGES, Open, Stop, Stops, TokenLimit, unsupported
from cagserver.api.http.errors import error_body
from cagserver.api.openai.shared import (
    Content,
    Function,
    OpenAIAsking,
    Role,
    UrlCitation,
    as_text,
    json_schema_of,
    message_of,
    tool_of,
    url_citations,
)
from cagserver.api.replies import Provenance, Rendering, answers, reply_to, server_sent
from cagserver.engines.protocol import Finish, Sampling
from cagserver.errors import CagError
from cagserver.prompt import Message, ToolCall
from cagserver.prompt.events import Answer, Delta, FinishReason
from cagserver.prompt.tools import Toolset

router = APIRouter()

Bias = Annotated[float, Field(ge=-100, le=100)]


class ChatMessage(Open):
    role: Role
    content: Content = ""
    name: str = ""
    tool_calls: tuple[Any, ...] = ()
    function_call: Any = None
    tool_call_id: Any = ""

    def message(self) -> Message:
        message = message_of(self.role, self.content, "messages", self.name, self.tool_call_id)
        if (self.tool_calls or self.function_call) and self.role == "assistant":
            calls = self.tool_calls or [{"function": self.function_call}]
            return message._replace(calls=tuple(map(_tool_call, calls)))
        return message


def _tool_call(given: object) -> ToolCall:
    """A call in a form that we do not know still reaches the model, whole."""
    match given:
        case {"function": {"name": str(name), "arguments": arguments}} | {
            "custom": {"name": str(name), "input": arguments}
        } if isinstance(given, dict):
            return ToolCall(as_text(given.get("id") or ""), name, as_text(arguments))
    return ToolCall("", "", as_text(given))


class NamedSchema(Open):
    body: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(Open):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema()


class StreamOptions(Open):
    include_usage: bool = False


class ChatRequest(OpenAIAsking):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stop | Stops = ""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0, lt=2**31)], Bias] = Field(
        default_factory=dict, max_length=1024
    )
    response_format: ResponseFormat = ResponseFormat()
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, description="Only 1.")
    logprobs: bool = Field(False, description="Only false.")
    modalities: tuple[str, ...] = Field(("text",), description="Only text.")
    functions: tuple[Function, ...] = Field((), description="The older form of tools.")
    function_call: Literal["auto", "none"] | Function = "auto"

    @property
    def has_older_form(self) -> bool:
        return not self.tools and (bool(self.functions) or isinstance(self.function_call, Function))

    def toolset(self) -> Toolset | None:
        if not self.has_older_form:
            return super().toolset()
        if (choice := self.function_call) == "none":
            return None
        named = choice.name if isinstance(choice, Function) else None
        return Toolset.of([*map(tool_of, self.functions)], named=named, is_parallel=False)

    def conversation(self) -> list[Message]:
        return [each.message() for each in self.messages]

    def sampling(self) -> Sampling:
        if self.n != 1:
            raise unsupported("Any number of choices but one", "n")
        if self.logprobs:
            raise unsupported("Returning log probabilities", "logprobs")
        if set(self.modalities) - {"text"}:
            raise unsupported("Output other than text", "modalities")
        form = self.response_format
        return self.base_sampling(
            self.max_completion_tokens or self.max_tokens,
            seed=self.seed,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=tuple(sorted(self.logit_bias.items())),
            json_schema=json_schema_of(form.type, form.json_schema.body),
        )


class ChatUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class ChatAnnotation(TypedDict):
    type: Literal["url_citation"]
    url_citation: UrlCitation


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ChatToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ChatReply(TypedDict):
    role: Literal["assistant"]
    content: str | None
    tool_calls: NotRequired[list[ChatToolCall]]
    function_call: NotRequired[CalledFunction]
    reasoning_content: NotRequired[str]
    annotations: NotRequired[list[ChatAnnotation]]


class ChatChoice(TypedDict):
    index: int
    message: ChatReply
    logprobs: None
    finish_reason: FinishReason | Literal["function_call"]


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: ChatUsage
    cag: Provenance


class _ChatRendering(Rendering):
    def __init__(self, request: ChatRequest, model: str, sampling: Sampling) -> None:
        self._with_usage = request.stream_options.include_usage
        self._id = f"chatcmpl-{self.id}"
        self._created = int(time.time())
        self._model = model
        self._has_older_form = request.has_older_form
        self._calls_sent = 0

    def whole(self, answer: Answer, cag: Provenance) -> ChatCompletion:
        message: ChatReply = {"role": "assistant", "content": answer.text}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.citations:
            message["annotations"] = _annotations(answer)
        if answer.calls:
            message["content"] = answer.text or None
            if self._has_older_form:
                message["function_call"] = _called(answer.calls[0])["function"]
            else:
                message["tool_calls"] = [*map(_called, answer.calls)]
        reason = self._reason(answer)
        return {
            "id": self._id,
            "object": "chat.completion",
            "created": self._created,
            "model": self._model,
            "choices": [
                {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
            ],
            "usage": _usage(answer.finish),
            "cag": cag,
        }

    def opening(self) -> bytes:
        return self._choice({"role": "assistant", "content": ""})

    def delta(self, delta: Delta) -> bytes:
        if delta.reasoning:
            return self._choice({"reasoning_content": delta.reasoning})
        if delta.call is None:
            return self._choice({"content": delta.text})
        if self._has_older_form:
            return self._choice({"function_call": _called(delta.call)["function"]})
        index, self._calls_sent = self._calls_sent, self._calls_sent + 1
        return self._choice({"tool_calls": [{"index": index, **_called(delta.call)}]})

    def closing(self, answer: Answer, cag: Provenance) -> bytes:
        usage = self._chunk(choices=[], usage=_usage(answer.finish)) if self._with_usage else b""
        cited = self._choice({"annotations": _annotations(answer)}) if answer.citations else b""
        return cited + self._choice({}, self._reason(answer), cag=cag) + usage + b"data: [DONE]\n\n"

    def failure(self, error: CagError) -> bytes:
        return server_sent(error_body(error))

    def _reason(self, answer: Answer) -> FinishReason | Literal["function_call"]:
        reason = answer.finish_reason
        return "function_call" if reason == "tool_calls" and self._has_older_form else reason

    def _choice(self, delta: dict[str, Any], reason: str | None = None, **more: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return self._chunk(choices=[choice], **more)

    def _chunk(self, **fields: Any) -> bytes:
        head = {"id": self._id, "object": "chat.completion.chunk", "created": self._created}
        return server_sent(head | {"model": self._model} | fields)


def _called(call: ToolCall) -> ChatToolCall:
    function: CalledFunction = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _annotations(answer: Answer) -> list[ChatAnnotation]:
    return [{"type": "url_citation", "url_citation": each} for each in url_citations(answer)]


def _usage(finish: Finish) -> ChatUsage:
    return {
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.completion_tokens,
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
    }


@router.post("/v1/chat/completions", **answers(ChatRequest, ChatCompletion))
async def create_chat_completion(request: Request) -> Response:
    """Answer a conversation from the documents."""
    return await reply_to(request, ChatRequest, _ChatRendering)
