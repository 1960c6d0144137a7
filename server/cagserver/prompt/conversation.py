"""A client's messages, and the strictly alternating turns that every chat template accepts."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON text. In a client's history it may be any text."""


class Message(NamedTuple):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    """What its speaker wrote, or the tool's result, and no word of ours."""
    speaker: str = ""
    calls: tuple[ToolCall, ...] = ()
    """The tools that the assistant calls after its content."""
    call_id: str = ""
    """The call that a tool's result answers."""
    is_prefill: bool = False
    """The last message only: the assistant has begun so, and the answer goes on from there."""

    @property
    def text(self) -> str:
        """All that the model reads of it, so this is what limits and `cache_never` go by."""
        text = f"Tool result: {self.content}" if self.role == "tool" else self.content
        if self.calls:
            calls = "\n".join(f"Tool call: {call.name}({call.arguments})" for call in self.calls)
            text = f"{text}\n{calls}" if text else calls
        return f"{self.speaker}: {text}" if self.speaker else text


class Turn(NamedTuple):
    """One or more messages, as the chat template gets them."""

    role: Literal["system", "user", "assistant"]
    text: str


def alternate(messages: Sequence[Message]) -> list[Turn]:
    """Turns that begin and end with the user's. Here messages lose their types, and no sooner.

    A client's system message joins the user's turn beside it. It must come after the documents
    to leave the prefix warm, and several templates refuse a second or a late system message.
    So does a tool's result, for which many templates have no role.
    """
    runs = groupby(from_user_to_user(messages), lambda message: message.role == "assistant")
    return [
        Turn("assistant" if by_assistant else "user", "\n\n".join(m.text for m in run))
        for by_assistant, run in runs
    ]


def from_user_to_user(messages: Sequence[Message]) -> list[Message]:
    """A conversation that neither begins nor ends with the assistant."""
    opening = [Message("user", "Hello.")] if messages[0].role == "assistant" else []
    ending = [Message("user", "Continue.")] if messages[-1].role == "assistant" else []
    return [*opening, *messages, *ending]
