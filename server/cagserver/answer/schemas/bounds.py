"""Limits on a schema's size, for the compilers in vLLM that we cannot try out beforehand."""

from dataclasses import dataclass, field
from typing import Any

MOST_LINKS = 6000
"""xgrammar recurses along references, and overflows its stack at a few times this depth."""
MOST_PATTERN_PROPERTIES = 200
LONGEST_LITERAL = 10_000
_LITERALS = ("const", "enum", "pattern")


def excess(schema: Any) -> str | None:
    """The limit that a schema is over, if any."""
    size = _Size()
    size.add(schema)
    if len(size.targets) + size.around_references > MOST_LINKS:
        return f"its $ref targets and the levels around each $ref are over {MOST_LINKS:,}"
    if size.pattern_properties > MOST_PATTERN_PROPERTIES:
        return f"it has over {MOST_PATTERN_PROPERTIES} patternProperties"
    if size.longest_literal > LONGEST_LITERAL:
        return f"a name, constant or pattern in it is over {LONGEST_LITERAL:,} characters"
    return None


@dataclass
class _Size:
    targets: set[str] = field(default_factory=set)
    around_references: int = 0
    """The objects and arrays with a reference below them: a chain can only lead through these."""
    pattern_properties: int = 0
    longest_literal: int = 0

    def add(self, value: Any, is_literal: bool = False) -> bool:
        """Returns whether `value` is or holds a reference."""
        if isinstance(value, str) and is_literal:
            self.longest_literal = max(self.longest_literal, len(value))
        is_reference, below = False, []
        if isinstance(value, list):
            below = [self.add(item, is_literal) for item in value]
        elif isinstance(value, dict):
            self.longest_literal = max([self.longest_literal, *map(len, value)])
            below = [self.add(item, is_literal or key in _LITERALS) for key, item in value.items()]
            if isinstance(patterns := value.get("patternProperties"), dict):
                self.pattern_properties += len(patterns)
            if is_reference := isinstance(value.get("$ref"), str):
                self.targets.add(value["$ref"])
        self.around_references += any(below)
        return is_reference or any(below)
