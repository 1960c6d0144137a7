"""What a page's own CSS does to its meaning: it hides, parts, raises, strikes out and labels."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from cagserver.documents.formats.html.nodes import attribute, children

_HIDES = re.compile(
    r"(?<![\w-])(display\s*:\s*none|visibility\s*:\s*hidden|mso-hide\s*:\s*all)", re.I
)
_SHOWS = re.compile(r"(?<![\w-])(display\s*:\s*(?!none)\w|visibility\s*:\s*visible)", re.I)
_BOX = re.compile(
    r"(?<![\w-])display\s*:\s*(?:inline-)?(?:(flex|grid)|block|table|list-item)", re.I
)
# Tailwind and Bootstrap define these in another file.
_BOX_CLASSES = """
    .block, .inline-block, .d-block, .d-inline-block { display: block }
    .flex, .inline-flex, .grid, .d-flex, .d-inline-flex, .d-grid { display: flex }
"""
_DECLARATION = re.compile(
    r"(?<![\w-])(vertical-align|text-decoration|list-style|white-space|content"
    r"|font-family(?=[:\s\"']+(?:symbol|w\w+dings)))(?:-line|-type)?\s*:([^;]*)",
    re.I,
)
# What a click or the pointer turns on.
_STATE = re.compile(
    r":(?:checked|target|hover|focus(?:-within)?)(?![\w-])|\[(?:open|aria-\w+=.?true.?)\]"
    r"|\.(?:is-)?(?:active|show|shown|open|opened|expanded|selected|current|visible|in)(?![\w-])"
)
_MARKER = re.compile(r"::?(?:before|marker)\s*(?=,|$)")


class _Rule(NamedTuple):
    selector: str
    body: str
    is_conditional: bool


class Styles:
    def __init__(self, page: LexborHTMLParser, css: str) -> None:
        self._page = page
        self._rules = list(_rules(css))
        self._inline = [(node, attribute(node, "style")) for node in page.css("[style]")]
        self._declared: defaultdict[int, dict[str, str]] = defaultdict(dict)
        for node, declarations in self._declarations():
            self._declared[node.mem_id].update(declarations)

    def of(self, node: LexborNode) -> dict[str, str]:
        """The last declaration wins. `content` is that of the label before a list item."""
        return self._declared.get(node.mem_id) or {}

    def hidden(self) -> list[LexborNode]:
        """What is hidden on every screen and in every state. In doubt, text stays."""
        by_rule = [
            node
            for rule in self._rules
            if _HIDES.search(rule.body) and not rule.is_conditional
            for node in self._select(rule.selector)
        ]
        shown = {node.mem_id for node, style in self._inline if _SHOWS.search(style)}
        for rule in self._rules if by_rule else ():
            if _SHOWS.search(rule.body):
                for selector in {rule.selector, *map(_in_any_state, rule.selector.split(","))}:
                    shown.update(node.mem_id for node in self._select(selector))
        hidden = [
            *self._page.css("[hidden]:not([hidden=until-found])"),
            *(node for node, style in self._inline if _HIDES.search(style)),
            *(node for node in by_rule if node.mem_id not in shown),
        ]
        # A whole page is hidden only until a script has run.
        return [node for node in hidden if node.tag not in ("html", "body")]

    def boxes(self) -> set[int]:
        """The `mem_id` of each element that on some screen is a box, apart from its neighbours."""
        styled = [
            (node, box)
            for rule in (*self._rules, *_rules(_BOX_CLASSES))
            if (box := _BOX.search(rule.body))
            for node in self._select(rule.selector)
        ]
        styled += [(node, box) for node, style in self._inline if (box := _BOX.search(style))]
        containers = {node.mem_id: node for node, box in styled if box[1]}
        items = (item.mem_id for node in containers.values() for item in children(node))
        return {*items, *(node.mem_id for node, _ in styled)}

    def _declarations(self) -> Iterator[tuple[LexborNode, dict[str, str]]]:
        for selector, body, is_conditional in self._rules:
            found = {} if is_conditional else _parsed(body)
            label = found.pop("content", "")
            if "counter" in label:
                selector, found = _MARKER.sub("", selector), {"content": label}
            yield from ((node, found) for node in (self._select(selector) if found else ()))
        yield from ((node, found) for node, style in self._inline if (found := _parsed(style)))

    def _select(self, selector: str) -> list[LexborNode]:
        try:
            return self._page.css(selector)
        except SelectolaxError:
            return []


def _parsed(body: str) -> dict[str, str]:
    return {
        name.lower(): value if name == "content" else value.partition("!")[0].strip().lower()
        for name, value in _DECLARATION.findall(body)
    }


def _in_any_state(selector: str) -> str:
    """`.tab.active` becomes `.tab`. A bare `.active` would match everything, and so nothing."""
    steps = [_STATE.sub("", step) for step in re.findall(r"[>+~]|[^\s>+~]+", selector)]
    return " ".join(step or "*" for step in steps) if steps and steps[-1] else ""


def _rules(css: str) -> Iterator[_Rule]:
    open_blocks: list[str] = []
    css = re.sub(r"/\*.*?(?:\*/|\Z)|<!--|-->", "", css, flags=re.S)
    for text, brace in re.findall(r"([^{}]*)([{}]|\Z)", css):
        if brace == "{":
            open_blocks.append(text.rpartition(";")[2].strip())
        elif open_blocks:
            yield _Rule(open_blocks.pop(), text, bool(open_blocks))
