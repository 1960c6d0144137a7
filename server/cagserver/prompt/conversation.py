"""A client's messages, and the strictly alternating turns that every chat template accepts."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple


class Message(NamedTuple):
    role: Literal["system", "user", "assistant"]
    text: str


def alternate(messages: Sequence[Message]) -> list[Message]:
    """Turns that begin and end with the user's.

    A client's system message joins the user's turn beside it. It must come after the documents
    to leave the prefix warm, and several templates refuse a second or a late system message.
    """
    turns = [
        Message("assistant" if by_assistant else "user", "\n\n".join(m.text for m in run))
        for by_assistant, run in groupby(messages, lambda message: message.role == "assistant")
    ]
    if turns[0].role == "assistant":
        turns.insert(0, Message("user", "Hello."))
    if turns[-1].role == "assistant":
        turns.append(Message("user", "Continue."))
    return turns
