"""The labels of list items as a browser draws them, so that "see (b)" points at something."""

import re

from selectolax.lexbor import LexborNode

from cagserver.documents.formats.html.nodes import attribute
from cagserver.documents.formats.html.styles import Styles
from cagserver.documents.formats.numerals import LARGEST_SPELT, LETTER_STYLES, spell

_NAMED_STYLE = re.compile(r"(lower|upper)-?(alpha|latin|roman)|decimal(-leading-zero)?|none")
_CONTENT = re.compile(r""""([^"]*)"|'([^']*)'|counter(s?)\(([^()]*)\)""")
_INTEGER = re.compile(r"\s*(-?\d{1,9})")
_TYPES = LETTER_STYLES | {"1": "decimal"}


class ListLabels:
    """Must be asked for each item in turn."""

    def __init__(self, node: LexborNode, count: int, styles: Styles, outer: list[str]) -> None:
        """`outer` has the numbers of the items that the list stands in."""
        self._styles = styles
        self._outer = outer
        self._step = -1 if "reversed" in node.attrs else 1
        self._next = _integer(node, "start", count if self._step < 0 else 1)
        # Sphinx and Asciidoctor name the style in a class, and define it in another file.
        by_class = _named(attribute(node, "class").replace("none", ""))
        self._style = self._own_style(node) or (by_class or "decimal" if node.tag == "ol" else "")
        if node.tag == "ol" and self._style == "none":
            self._style = "decimal"  # most often a stylesheet then draws the number anew
        self.number = ""

    def label(self, item: LexborNode) -> str:
        place = _integer(item, "value", self._next)
        self._next = place + self._step
        style = self._own_style(item) or self._style
        self.number = _spelt(place, style)
        if content := self._styles.of(item).get("content"):
            return self._drawn(content, place)
        return "-" if style in ("", "none") else f"{self.number}."

    def _own_style(self, node: LexborNode) -> str:
        by_css = _named(self._styles.of(node).get("list-style", ""))
        by_type = _TYPES.get(attribute(node, "type"), "")
        return by_type if by_css in ("", "none") and by_type else by_css

    def _drawn(self, content: str, count: int) -> str:
        """From CSS counters. The last is the item's own, and any before it are outer items'."""
        parts = _CONTENT.findall(content)
        left = sum(bool(part[3]) for part in parts)
        label = ""
        for double, single, is_nested, arguments in parts:
            left -= bool(arguments)
            if not arguments:
                label += re.sub(r"\\[0-9a-f]{1,6} ?", " ", double or single)
            elif left:
                label += self._outer[-left] if left <= len(self._outer) else ""
            else:
                self.number = _spelt(count, _named(arguments.partition(",")[2]))
                label += ".".join([*(self._outer if is_nested else ()), self.number])
        return label.strip().lstrip(".") or f"{self.number}."


def _named(css: str) -> str:
    found = _NAMED_STYLE.search(css)
    if not found:
        return ""
    if found[1]:
        return found[1] + ("Roman" if found[2] == "roman" else "Letter")
    return "decimalZero" if found[3] else found[0]


def _spelt(count: int, style: str) -> str:
    if style.endswith("Letter") and 26 < count <= LARGEST_SPELT:  # aa, ab; Word counts aa, bb
        return _spelt((count - 1) // 26, style) + spell((count - 1) % 26 + 1, style)
    return spell(count, style)


def _integer(node: LexborNode, name: str, default: int) -> int:
    found = _INTEGER.match(attribute(node, name))
    return int(found[1]) if found else default
