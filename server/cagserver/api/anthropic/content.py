"""The content blocks that a client sends, and the messages that they become."""

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from cagserver.api.asking import MOST_MESSAGES, Open, unsupported
from cagserver.errors import BadRequest
from cagserver.prompt import Message, ToolCall

_REASONING = ("thinking", "redacted_thinking")
_ATTRIBUTION = "x-anthropic-billing-header:"
"""Claude Code's first system block. It is meant for Anthropic's servers, and not for a model."""


class TextBlock(Open):
    type: Literal["text"]
    text: str


class OtherBlock(Open):
    """Refused by its name, but for an assistant's earlier reasoning, which is left out."""

    type: str


def _tag_among(*known: str) -> Discriminator:
    def tag(block: Any) -> str:
        kind = block.get("type") if isinstance(block, dict) else None
        return f"[{kind if kind in known else 'other'}]"  # errors leave out what is in brackets

    return Discriminator(tag)


_Text = Annotated[TextBlock, Tag("[text]")]
_Other = Annotated[OtherBlock, Tag("[other]")]
Texts = (
    str
    | Annotated[
        list[Annotated[_Text | _Other, _tag_among("text")]], Field(max_length=MOST_MESSAGES)
    ]
)


class ToolUseBlock(Open):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class ToolResultBlock(Open):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def message(self) -> Message:
        text = "\n".join(_texts(self.content, "messages"))
        # No chat template has a mark for a failed call.
        has_failed = self.is_error or self.status == "failed"
        return Message("tool", f"Error: {text}" if has_failed else text, call_id=self.tool_use_id)


_Block = Annotated[
    _Text
    | Annotated[ToolUseBlock, Tag("[tool_use]")]
    | Annotated[ToolResultBlock, Tag("[tool_result]")]
    | _Other,
    _tag_among("text", "tool_use", "tool_result"),
]


class InputMessage(Open):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], Field(max_length=MOST_MESSAGES)]

    def messages(self) -> list[Message]:
        if isinstance(self.content, str):
            return [Message(self.role, self.content)]
        if self.role == "assistant":
            calls = tuple(b.call() for b in self.content if isinstance(b, ToolUseBlock))
            rest = [b for b in self.content if b.type not in ("tool_use", *_REASONING)]
            # Anthropic's own citations cut an answer into blocks, even in the middle of a sentence.
            return [Message("assistant", "".join(_texts(rest, "messages")), calls=calls)]
        results = [b.message() for b in self.content if isinstance(b, ToolResultBlock)]
        texts = list(_texts([b for b in self.content if b.type != "tool_result"], "messages"))
        messages = results + [Message("system", text) for text in texts if _is_reminder(text)]
        said = [text for text in texts if not _is_reminder(text)]
        if said or not messages:
            messages.append(Message(self.role, "\n".join(said)))
        return messages


def system_messages(system: Texts) -> list[Message]:
    texts = [text for text in _texts(system, "system") if not text.startswith(_ATTRIBUTION)]
    return [Message("system", "\n".join(texts))] if any(texts) else []


def with_prefill(messages: list[Message]) -> list[Message]:
    """What the assistant says at the end of a conversation is the beginning of the answer."""
    closing = [*takewhile(lambda each: each.role == "assistant", reversed(messages))][::-1]
    earlier = messages[: len(messages) - len(closing)]
    if any(each.calls for each in closing):
        raise BadRequest(
            "The last message calls a tool. Add a user's message with its tool_result.",
            param="messages",
        )
    if not any(each.text.strip() for each in earlier) and closing:
        raise BadRequest("The messages hold no question. Begin with the user's.", param="messages")
    prefill = "".join(each.content for each in closing)
    return [*earlier, Message("assistant", prefill, is_prefill=True)] if prefill else earlier


def _is_reminder(text: str) -> bool:
    """Claude Code puts its own notes among the user's blocks. They are no part of the question."""
    return text.startswith("<system-reminder>") and text.rstrip().endswith("</system-reminder>")


def _texts(content: str | Sequence[_Block], param: str) -> Iterator[str]:
    if isinstance(content, str):
        yield content
        return
    for block in content:
        if isinstance(block, TextBlock):
            yield block.text
        elif block.type in ("tool_use", "tool_result", *_REASONING):
            role = "user" if block.type == "tool_result" else "assistant"
            raise BadRequest(
                f"A {block.type} block belongs in the content of a message with the role {role}. "
                "Move it there.",
                param=param,
            )
        else:
            raise unsupported(f"Content of type {block.type[:40]!r}", param)
