"""The tools that a client offers. The model may call them, and only the client ever runs them."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from cagserver.errors import BadRequest

MOST_TOOLS = 512
_LONGEST_NAME = 128
_NO_PARAMETERS = '{"type": "object", "properties": {}}'


class Tool(NamedTuple):
    name: str
    description: str = ""
    parameters: str = _NO_PARAMETERS
    """A JSON Schema, as text."""

    @classmethod
    def of(cls, name: str, description: str, parameters: dict[str, Any] | None) -> Self:
        if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable() or name != name.strip():
            raise BadRequest(
                f"{name[:40]!r} cannot name a tool. Use 1 to {_LONGEST_NAME} letters, digits, "
                "underscores or dashes.",
                param="tools",
            )
        if not parameters:
            return cls(name, description)
        if parameters.get("type", "object") != "object":
            raise BadRequest(
                f'The parameters of the tool {name!r} must be a JSON Schema of "type": "object".',
                param="tools",
            )
        return cls(name, description, json.dumps(parameters, ensure_ascii=False))


@dataclass(frozen=True)
class Toolset:
    """A request whose tools may not be called has none."""

    offered: tuple[Tool, ...]
    is_forced: bool = False
    """The reply must be a call."""
    is_parallel: bool = True
    """The reply may hold several calls."""

    @classmethod
    def of(
        cls,
        offered: Sequence[Tool],
        *,
        is_forced: bool = False,
        named: str | None = None,
        is_parallel: bool = True,
    ) -> Self | None:
        """`named` forces one call of that tool."""
        if len(offered) > MOST_TOOLS:
            raise BadRequest(f"Offer at most {MOST_TOOLS} tools.", param="tools")
        for name, count in Counter(tool.name for tool in dict.fromkeys(offered)).items():
            if count > 1:
                raise BadRequest(f"Two tools are named {name!r}. Rename one.", param="tools")
        if named is not None:
            if not (chosen := [tool for tool in offered if tool.name == named]):
                raise BadRequest(
                    f"tool_choice names {named[:_LONGEST_NAME]!r}, which is not among the tools. "
                    "Add it to them.",
                    param="tool_choice",
                )
            return cls((chosen[0],), is_forced=True, is_parallel=False)
        if is_forced and not offered:
            raise BadRequest(
                "tool_choice asks for a call, but no function is among the tools. Add one.",
                param="tool_choice",
            )
        return cls(tuple(dict.fromkeys(offered)), is_forced, is_parallel) if offered else None
