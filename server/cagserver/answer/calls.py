"""Parts a model's tool calls from its text, as the text streams in."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from cagserver.corpus.runtime import Runtime
from cagserver.errors import BadRequest
from cagserver.models.files import public_name
from cagserver.prompt import ToolCall
from cagserver.prompt.call_syntax import CallSyntax, WrittenCall
from cagserver.prompt.question import Question
from cagserver.prompt.tools import Toolset


def with_usable_tools(question: Question, runtime: Runtime) -> Question:
    """Chat windows offer tools unasked, so a model that cannot call any still answers them."""
    if question.tools is None or runtime.template.call_syntax:
        return question
    if question.tools.is_forced:
        error = BadRequest(
            f"{public_name(runtime.model)} cannot call tools here: its chat template has no format "
            "for them that this server knows. Serve Qwen3, SmolLM3, Llama 3.1 to 3.3 or Mistral, "
            "or send the request without tool_choice.",
            param="tool_choice",
        )
        error.code = "unsupported_parameter"
        raise error
    return replace(question, tools=None)


@contextmanager
def blaming_tools(question: Question) -> Iterator[None]:
    """Those who refuse a schema take it for a `response_format`."""
    try:
        yield
    except BadRequest as error:
        if question.forces_a_call and error.param == "response_format":
            raise BadRequest(f"In the tools' parameters: {error}", param="tools") from None
        raise


class CallReader:
    """From the first sign of a call, all is held until the end, so that only whole calls leave.

    What cannot be read as a call of a tool on offer is text after all. So is a call that the
    documents or the messages spell, which `is_quoted` tells.
    """

    def __init__(
        self, syntax: CallSyntax, tools: Toolset, is_quoted: Callable[[str], bool]
    ) -> None:
        self._syntax, self._tools, self._is_quoted = syntax, tools, is_quoted
        self._names = {tool.name for tool in tools.offered}
        self._is_calling = tools.is_forced
        self._held = ""

    def feed(self, piece: str) -> str:
        """The text that is surely no part of a call, nor the white space before one."""
        self._held += piece
        if self._is_calling:
            return ""
        text, sign = self._held, self._syntax.first_sign
        start = text.find(sign)
        self._is_calling = start >= 0
        if not self._is_calling:
            places = range(max(0, len(text) - len(sign)), len(text))
            start = next((at for at in places if sign.startswith(text[at:])), len(text))
        shown = text[:start].rstrip()
        self._held = text[len(shown) :]
        return shown

    def flush(self, is_cut: bool) -> tuple[str, list[ToolCall]]:
        """The rest of the text, and the calls. One that a length limit has cut is left out."""
        held = self._held
        if self._tools.is_forced:
            return "", [] if is_cut else self._with_ids(self._forced_calls())
        found = [
            (place, call)
            for place, call in self._syntax.find(held)
            if call.name in self._names and not self._is_quoted(held[place])
        ]
        if found:
            held = held[: found[0][0].start].rstrip()
        elif is_cut and self._is_calling and (self._syntax.opening or self._mentions_a_tool()):
            held = ""
        for token in self._syntax.tokens:
            if token in held and not self._is_quoted(token):
                held = held.replace(token, " ")
        return held, self._with_ids(call for _, call in found)

    def _mentions_a_tool(self) -> bool:
        return any(name in self._held for name in self._names)

    def _forced_calls(self) -> list[WrittenCall]:
        try:
            value = json.loads(self._held, strict=False)
        except (ValueError, RecursionError):
            value = None
        if calls := [call for call in self._syntax.calls_in(value) if call.name in self._names]:
            return calls
        raise BadRequest(
            "The engine could not follow the JSON Schema of the tools to its end. Simplify it.",
            param="tools",
        )

    def _with_ids(self, calls: Iterable[WrittenCall]) -> list[ToolCall]:
        """A model that repeats itself must not have a refund paid twice."""
        distinct = list(dict.fromkeys(calls))[: None if self._tools.is_parallel else 1]
        return [ToolCall(f"call_{secrets.token_hex(12)}", *call) for call in distinct]
