"""A conversation with tools, as the model's own template writes it, but never ahead of the corpus.

The template renders everything. What it would add before the system text is left out, and a
template that puts the tools themselves there counts as one whose format is not known.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from jinja2 import TemplateError
from pydantic_core import from_json

from cagserver.errors import BadRequest
from cagserver.prompt.call_syntax import SYNTAXES, CallSyntax, WrittenCall
from cagserver.prompt.conversation import Message, ToolCall, from_user_to_user
from cagserver.prompt.framing import TOOLS_GUIDANCE
from cagserver.prompt.placeholders import Placeholders
from cagserver.prompt.tools import Tool

Json = dict[str, Any]
Apply = Callable[[list[Json], list[Json] | None], str]
"""Runs the template on messages and tools."""

SAMPLE_TOOLS = (Tool("f", "g", '{"type": "object", "properties": {"h": {"type": "string"}}}'),)
_SAMPLE = (
    Message("user", "a"),
    Message("assistant", "", calls=(ToolCall("1", "f", '{"h": "b"}'),)),
    Message("tool", "c", call_id="1"),
)


@dataclass(frozen=True)
class ToolTemplate:
    syntax: CallSyntax
    apply: Apply
    has_system_role: bool
    head: str
    """What stands before the system text when there are no tools."""

    @classmethod
    def detect(cls, apply: Apply, has_system_role: bool, head: str) -> Self | None:
        with suppress(Exception):  # a template is a program, and may fail on tools in any way
            for syntax in SYNTAXES:
                template = cls(syntax, apply, has_system_role, head)
                frame = template._frame("d", _SAMPLE, SAMPLE_TOOLS, Placeholders(), ())
                if syntax.signature in "".join(frame.split()):
                    for messages in (_SAMPLE[:1], _SAMPLE):
                        template.render("d", messages, SAMPLE_TOOLS)
                    return template
        return None

    def render(
        self,
        system: str,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        framed: Callable[[str], str] = str,
    ) -> str:
        """Where a template drops or refuses earlier calls, they become the assistant's text, in
        the model's syntax. If that is not enough, the results become the user's."""
        for as_text in ((), ("calls",), ("calls", "results")):
            placeholders = Placeholders()
            with suppress(TemplateError):
                frame = self._frame(system, messages, tools, placeholders, as_text)
                if placeholders.are_all_in(frame):
                    return placeholders.fill(framed(frame))
        raise BadRequest(
            "This model's template cannot hold these messages together with tools. "
            "Send them without tools.",
            param="messages",
        )

    def _frame(
        self,
        system: str,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        placeholders: Placeholders,
        as_text: tuple[str, ...],
    ) -> str:
        corpus = placeholders.text(f"{system}\n\n{TOOLS_GUIDANCE}")
        # Mistral's tools precede the last turn of the user's, so the corpus needs an earlier one.
        lead = (
            [_turn("system", corpus)]
            if self.has_system_role
            else [_turn("user", corpus), _turn("assistant", "Understood.")]
        )
        turns = self._turns(from_user_to_user(messages), placeholders, as_text)
        frame = self.apply(lead + turns, [_described(tool, placeholders) for tool in tools])
        return self.head + "".join(frame.partition(corpus.strip())[1:])

    def _turns(
        self, messages: Sequence[Message], placeholders: Placeholders, as_text: tuple[str, ...]
    ) -> list[Json]:
        own_roles = ("assistant",) if "results" in as_text else ("assistant", "tool")
        turns: list[Json] = []
        calls: list[ToolCall] = []
        for role, group in groupby(messages, lambda m: m.role if m.role in own_roles else "user"):
            run = list(group)
            if role == "tool":
                turns += _results(run, calls, len(turns) - 1, placeholders)
                continue
            said = (m._replace(calls=()).text for m in run if m.content or m.role == "tool")
            turn = _turn(role, placeholders.text("\n\n".join(said)))
            calls = [call for message in run for call in message.calls]
            functions = [_function(call, placeholders) for call in calls]
            if calls and "calls" in as_text:
                written = [WrittenCall(f["name"], json.dumps(f["arguments"])) for f in functions]
                turn["content"] = f"{turn['content']}\n{self.syntax.write(written)}".lstrip()
            elif calls:
                turn["tool_calls"] = [
                    {"id": _call_id(len(turns), number), "type": "function", "function": function}
                    for number, function in enumerate(functions)
                ]
            turns.append(turn)
        return turns


def _turn(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _described(tool: Tool, placeholders: Placeholders) -> Json:
    fields = tool._asdict() | {"parameters": json.loads(tool.parameters)}
    function = {name: placeholders.value(value) for name, value in fields.items()}
    return {"type": "function", "function": function}


def _function(call: ToolCall, placeholders: Placeholders) -> Json:
    try:
        arguments = from_json(call.arguments or "{}", allow_inf_nan=False)
    except ValueError:
        arguments = call.arguments
    return {"name": placeholders.value(call.name), "arguments": placeholders.value(arguments)}


def _results(
    results: list[Message], calls: list[ToolCall], calling_turn: int, placeholders: Placeholders
) -> list[Json]:
    """In the order of their calls, which is all that pairs them in most templates."""
    places = {call.id: number for number, call in enumerate(calls)}
    return [
        _turn("tool", placeholders.value(result.content))
        | {"tool_call_id": _call_id(calling_turn, places.get(result.call_id, len(calls)))}
        for result in sorted(results, key=lambda each: places.get(each.call_id, len(calls)))
    ]


def _call_id(turn: int, number: int) -> str:
    """In place of the client's. Mistral takes only nine letters or digits."""
    return f"c{turn:04d}{number:04d}"
