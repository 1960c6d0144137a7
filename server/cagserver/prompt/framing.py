"""The words around the documents and passages. Small models are sensitive to all of them."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import Protocol

FRAMING_VERSION = 5
"""Raised with any change to what a prompt says, so that older answers are not served."""
DEFAULT_INSTRUCTIONS = (
    "Answer questions using only the documents provided. Be brief and exact. "
    "If the documents do not have the answer, say so."
)
TOOLS_GUIDANCE = (
    "Answer from the documents when they hold the answer. Call a tool when the request needs live "
    "data or an action, and use its result as you would a document."
)
"""Follows the documents when tools are on offer, as the instructions may allow nothing else."""
CLOSING = "\n</documents>"
"""Every system message ends so, which makes the tokens at its end the same for any corpus."""

_ORDER = "Using the context, answer briefly, with no preamble or explanation. "
"""What a model adds to an answer is what the documents most often do not back."""
_OUR_TAG = re.compile(r"<(?=/?documents?[\s>])", re.IGNORECASE)


class Named(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def text(self) -> str: ...


def document_text(document: Named) -> str:
    # A document that spells our tags must not be able to pass its text off as another's.
    body = _OUR_TAG.sub("&lt;", document.text.strip())
    return f'\n<document path="{html.escape(document.path)}">\n{body}\n</document>'


def system_text(instructions: str, documents: Iterable[Named]) -> str:
    return f"{instructions}\n\n<documents>{''.join(map(document_text, documents))}{CLOSING}"


def with_passages(question: str, passages: Sequence[str], may_call: bool = False) -> str:
    """The last turn: passages, given best first, stand with the best nearest the question."""
    if not passages:
        return question
    context = "\n\n".join(reversed(passages))
    return f"Context:\n{context}\n\n{'' if may_call else _ORDER}{question}"
