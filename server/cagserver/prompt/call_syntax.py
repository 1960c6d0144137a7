"""The ways in which models write a tool call, and how to read them back."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_JSON = json.JSONDecoder(strict=False)
_MISTRAL = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
_GAP = re.compile(r"[\s,;]*")
_NAME_FIRST = re.compile(r"([^\[{\n]{1,200})(?:\[CALL_ID\]\s*\w{0,64})?\[ARGS\]\s*")


class WrittenCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True)
class CallSyntax:
    signature: str
    """A template of this syntax renders it, white space aside, for a conversation with a call."""
    opening: str
    """What the model writes before a call's JSON."""
    one: str
    """A call, with `{name}` and `{arguments}` to fill in."""
    separator: str
    all: str = "{calls}"
    arguments_key: str = "arguments"
    tokens: tuple[str, ...] = ()
    """Those that the engine must spell out, or a call could not be read."""

    @property
    def first_sign(self) -> str:
        """No call begins without it."""
        return self.opening.strip() or "{"

    def write(self, calls: Sequence[WrittenCall]) -> str:
        each = (self.one.format(**call._asdict()) for call in calls)
        return self.all.format(calls=self.separator.join(each))

    def find(self, text: str) -> Iterator[tuple[slice, WrittenCall]]:
        """Each call that can be read, with its place from the sign that opens it."""
        at = 0
        while (start := text.find(self.first_sign, at)) >= 0:
            at = start + len(self.opening.strip())
            while decoded := _decode(text, at):
                value, at = decoded
                yield from ((slice(start, at), call) for call in self.calls_in(value))
            at = max(at, start + 1)

    def calls_in(self, value: Any) -> Iterator[WrittenCall]:
        """In a decoded call, or a list of them."""
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
                continue
            # With no opening, only its arguments tell a call from other JSON that has a name.
            absent: Any = {} if self.opening else None
            if arguments := _as_object(call.get("arguments", call.get("parameters", absent))):
                yield WrittenCall(name, arguments)


def _decode(text: str, at: int) -> tuple[Any, int] | None:
    """The JSON value that comes next, and its end."""
    gap = _GAP.match(text, at)
    assert gap
    named = _NAME_FIRST.match(text, gap.end())
    try:
        value, end = _JSON.raw_decode(text, (named or gap).end())
    except (ValueError, RecursionError):
        return None
    return {"name": named[1].strip(), "arguments": value} if named else value, end


def _as_object(arguments: Any) -> str | None:
    try:
        if isinstance(arguments, str):  # some models encode them twice
            arguments = _JSON.decode(arguments)
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # half of a surrogate pair could not be sent
    except (ValueError, RecursionError):
        return None
    return text if isinstance(arguments, dict) else None


_OBJECT = '{{"name": "{name}", "arguments": {arguments}}}'
SYNTAXES = (
    # Qwen3 and SmolLM3
    CallSyntax(
        '<tool_call>{"name":', "<tool_call>\n", f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n"
    ),
    # Llama 3.1 to 3.3
    CallSyntax(
        '<|end_header_id|>{"name":',
        "",
        '{{"name": "{name}", "parameters": {arguments}}}',
        "; ",
        arguments_key="parameters",
    ),
    # Mistral, up to version 7 of its tokenizer
    CallSyntax(
        '[TOOL_CALLS][{"name":',
        "[TOOL_CALLS]",
        _OBJECT,
        ", ",
        "[TOOL_CALLS][{calls}]",
        tokens=_MISTRAL,
    ),
    # Mistral, from version 11
    CallSyntax(
        "[ARGS]{", "[TOOL_CALLS]", "[TOOL_CALLS]{name}[ARGS]{arguments}", "", tokens=_MISTRAL
    ),
)
