"""Questions about a parsed page that several steps ask."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from selectolax.lexbor import LexborNode

HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
BLOCKS = frozenset(
    (
        *HEADINGS,
        *("address", "article", "aside", "blockquote", "body", "caption", "center", "dd"),
        *("details", "dialog", "div", "dl", "dt", "fieldset", "figcaption", "figure", "footer"),
        *("form", "header", "hgroup", "hr", "legend", "li", "main", "menu", "nav", "ol", "p"),
        *("pre", "search", "section", "summary", "table", "tbody", "td", "tfoot", "th", "thead"),
        *("tr", "ul"),
    )
)
DEEPEST = 150
"""Elements nested deeper are read as plain text."""


def attribute(node: LexborNode, name: str) -> str:
    return node.attrs.get(name) or ""


def text_of(node: LexborNode) -> str:
    return " ".join(node.text().split())


def link_share(node: LexborNode) -> float:
    linked = sum(len(link.text(strip=True)) for link in node.css("a[href], button, label"))
    return linked / max(1, len(node.text(strip=True)))


def names(node: LexborNode) -> str:
    """Its classes and its id, each spelt like `tab-pane`, whatever its case and separators."""
    # The id of a section is made from its heading, and says nothing of its role.
    is_section = node.tag == "section" or attribute(node, "class") == "section"
    own_id = "" if is_section or node.tag in HEADINGS else attribute(node, "id")
    return _hyphenated(f"{attribute(node, 'class')} {own_id}")


@lru_cache(1024)
def _hyphenated(text: str) -> str:
    return re.sub(r"[_-]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", text).lower()


def children(node: LexborNode) -> list[LexborNode]:
    return [child for child in node.iter() if child.is_element_node]


def ancestors(node: LexborNode) -> Iterator[LexborNode]:
    while (parent := node.parent) is not None and parent.is_element_node:
        yield (node := parent)


def following(node: LexborNode) -> Iterator[LexborNode]:
    """The elements after it that have its parent."""
    while (sibling := node.next) is not None:
        if (node := sibling).is_element_node:
            yield node


def previous(node: LexborNode) -> LexborNode | None:
    sibling = node.prev
    while sibling is not None and not sibling.is_element_node:
        sibling = sibling.prev
    return sibling


def remove(nodes: Iterable[LexborNode]) -> None:
    """Only detaches them, so that a list of nodes made earlier stays safe to use."""
    for node in list(nodes):
        node.decompose(recursive=False)
