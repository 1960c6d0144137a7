"""The JSON Schema that a forced call follows."""

import json
from typing import Any

from cagserver.prompt.tools import Tool, Toolset

MOST_FORCED_CALLS = 16
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


def schema_of_calls(tools: Toolset, arguments_key: str) -> str:
    """One call of any tool on offer, or a list of them."""
    definitions, choices = {}, []
    for number, tool in enumerate(tools.offered):
        place = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = _moved(_parameters(tool), place)
        properties = {"name": {"const": tool.name}, arguments_key: {"$ref": place}}
        choices.append(
            {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        )
    schema: dict[str, Any] = {"anyOf": choices}
    if tools.is_parallel:
        schema = {"type": "array", "items": schema, "minItems": 1, "maxItems": MOST_FORCED_CALLS}
    return json.dumps(schema | {"$defs": definitions})


def _parameters(tool: Tool) -> dict[str, Any]:
    """A function takes only the arguments that it names, unless its schema says otherwise."""
    schema: dict[str, Any] = json.loads(tool.parameters) | {"type": "object"}
    for keyword in ("$id", "$schema"):  # they belong at a root
        schema.pop(keyword, None)
    named, required = schema.get("properties"), schema.get("required", [])
    is_closed = (
        isinstance(named, dict)
        and isinstance(required, list)
        and all(str(name) in named for name in required)
        and not _ADDS_PROPERTIES & schema.keys()
    )
    return {"additionalProperties": False} | schema if is_closed else schema


def _moved(schema: Any, place: str) -> Any:
    """With its references to its own parts pointing below `place`."""
    if isinstance(schema, list):
        return [_moved(each, place) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str) and value[:2] in ("#", "#/"):
            moved[keyword] = place + value[1:]
        elif keyword in _BY_NAME and isinstance(value, dict):
            moved[keyword] = {name: _moved(each, place) for name, each in value.items()}
        else:
            moved[keyword] = value if keyword in _DATA else _moved(value, place)
    return moved
