"""What OpenAI's two kinds of request share."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from cagserver.api.asking import MOST_MESSAGES, Asking, Open, unsupported
from cagserver.prompt import Message

Role = Literal["system", "developer", "user", "assistant", "tool", "function"]


class Part(Open):
    type: str
    text: str = ""
    refusal: str = ""


Content = str | Annotated[list[Part], Field(max_length=MOST_MESSAGES)]


class OpenAIAsking(Asking):
    tool_choice: str | dict[str, Any] = "auto"

    def offered_tools(self) -> tuple[Any, ...]:
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("A forced tool call", "tool_choice")
        return self.tools if self.tool_choice != "none" else ()


def message_of(
    role: Role, content: Content, param: str, speaker: str = "", call_id: object = ""
) -> Message:
    text = content if isinstance(content, str) else "\n".join(_text(p, param) for p in content)
    if role in ("tool", "function"):
        return Message("tool", text, speaker, call_id=as_text(call_id))
    return Message("system" if role in ("system", "developer") else role, text, speaker)


def as_text(value: object) -> str:
    """Clients send ids as numbers too, and a call's arguments as an object."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def json_schema_of(kind: str, schema: dict[str, Any] | None) -> str | None:
    return None if kind == "text" else json.dumps(schema or {"type": "object"})


def _text(part: Part, param: str) -> str:
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise unsupported(f"Content of type {part.type[:40]!r}", param)
    return part.text or part.refusal
