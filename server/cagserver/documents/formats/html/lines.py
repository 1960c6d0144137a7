"""Judges each line around a page's content: a statement, a caption, links or noise."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from selectolax.lexbor import LexborNode

from cagserver.documents.formats.html.nodes import (
    BLOCKS,
    DEEPEST,
    HEADINGS,
    ancestors,
    link_share,
    names,
)

_ANY_BLOCK = ", ".join(BLOCKS)
OUTWARD = "a[href*='//']"
_CAPTION_NAME = re.compile(r"title|caption|heading|label")
_NOTICE_NAME = re.compile(r"banner|alert|notice|announce|warning")
# An e-mail address, a price, or a phone number: digits in groups, which are no date.
FACT = re.compile(
    r"\w@\w|[$€£¥₹] ?\d|\d ?[€£¥₹]"
    r"|(?<![\w./-])(?!\d{4}[-/](?:\d\d[-/]\d\d|20\d\d)\b)(?=\d+[ )/-])(?:\d[ ()/-]{0,2}){7}"
)
_FACT_ELEMENTS = ", ".join(
    [
        *("address", "a[href^='mailto:']:not([href^='mailto:?'])", "a[href^='tel:']"),
        *(f"a[href$='.{suffix}' i]" for suffix in ("pdf", "docx", "xlsx", "pptx", "exe", "dmg")),
    ]
)
_CREDIT = re.compile(
    r"©|(?:\(c\)|copyright) ?\d{4}|rights reserved|rechte vorbehalten|droits réservés"
    r"|^\W*(?:(?:document |page )?generated (?:by|on) |was this \w+ helpful)",
    re.I,
)
_TOOL_CREDIT = re.compile(
    r"\b(?:(?:made|built|created|published|generated) (?:with|using)|powered by|site uses"
    r"|theme (?:by|for|from))\b",
    re.I,
)
_DATE_OR_VERSION = re.compile(r"\b(?:19|20)\d\d\b|\d+(?:\.\d+)+|(?i:generated\b.*)")
_CLAUSE_END = re.compile(r"(?<=[.!?。])\s+(?!\d|All r)|\s[-–—]\s(?!\d{4})|[|·•,;]")
_SENTENCE_END = re.compile(r"(?<!\.)[.!。]\Z")
WORD = re.compile(r"[぀-鿿]{1,2}|[฀-๿]{1,5}|[^\W\d_]+")
_LONGEST_LABEL = 6
_LONGEST_CREDIT = 12
"""Both are in words."""


class Kind(Enum):
    STATEMENT = auto()
    PHRASE = auto()
    """A few words, with no number and no full stop."""
    CAPTION = auto()
    """A phrase that is about what follows it."""
    BUTTON = auto()
    LINKS = auto()
    NOISE = auto()


class Line(NamedTuple):
    nodes: list[LexborNode]
    kind: Kind


def lines_of(
    nodes: list[LexborNode], own_names: list[str], *, in_menu: bool, depth: int = 0
) -> Iterator[Line]:
    run: list[LexborNode] = []
    for node in [*nodes, None]:
        if node and not _is_block(node):
            run.append(node)
            continue
        if run and (kind := _kind(run, own_names, in_menu)):
            yield Line(run, kind)
        run = []
        if node is None:
            return
        if _is_menu(node) or (node.tag == "nav" and not node.first_child):
            yield Line([node], Kind.LINKS)
        elif depth > DEEPEST or node.tag in ("pre", "address") or is_data_table(node):
            yield Line([node], Kind.STATEMENT)
        else:
            inner = list(node.iter(include_text=True))
            yield from lines_of(inner, own_names, in_menu=in_menu, depth=depth + 1)


def _kind(run: list[LexborNode], own_names: list[str], in_menu: bool) -> Kind | None:
    text = text_in(run)
    if not text:
        return Kind.NOISE if _any(run, "a img, label img, img[class*=logo i]") else None
    if FACT.search(text) or _any(run, _FACT_ELEMENTS):
        return Kind.STATEMENT
    links = _any(run, "a[href]")
    unlinked = " ".join(map(_unlinked_text, run))
    if text in own_names or _is_credit(text, unlinked, _any(run, OUTWARD)):
        return Kind.NOISE
    words = len(WORD.findall(unlinked))
    has_number = re.search(r"\d{3}" if links and not words else r"\d", unlinked)
    is_sentence = bool(_SENTENCE_END.search(text)) and len(WORD.findall(text)) > 1
    if links and not has_number and words <= (2 if in_menu else 0):
        fewest = 3 if _NOTICE_NAME.search(names(_block_of(run))) else 4 if is_sentence else 0
        is_notice = fewest and not in_menu and len(WORD.findall(text)) >= fewest
        return Kind.STATEMENT if is_notice else Kind.LINKS
    if is_sentence or words > _LONGEST_LABEL:
        return Kind.STATEMENT
    kind = _kind_of_phrase(run) if words else Kind.BUTTON
    # A menu's sections may be numbered.
    is_section = in_menu and kind != Kind.PHRASE and words
    return Kind.STATEMENT if has_number and not is_section else kind


def _kind_of_phrase(run: list[LexborNode]) -> Kind:
    controls = [control for node in run for control in select(node, "button, label, select")]
    if controls and len(text_in(controls)) + len(controls) >= len(text_in(run)):
        return Kind.PHRASE if text_in(run).endswith(("?", "？")) else Kind.BUTTON
    block = _block_of(run)
    is_caption = (
        block.tag in (*HEADINGS, "summary")
        or (block.tag == "li" and block.css_first("ul, ol"))
        or any(_CAPTION_NAME.search(names(node)) for node in (block, *run) if node.is_element_node)
    )
    return Kind.CAPTION if is_caption and block.tag != "h1" else Kind.PHRASE


def _block_of(run: list[LexborNode]) -> LexborNode:
    return next(above for above in ancestors(run[0]) if above.tag in BLOCKS)


def _is_block(node: LexborNode) -> bool:
    if not node.is_element_node or node.tag in ("a", "button", "label"):
        return False
    return node.tag in BLOCKS or node.css_first(_ANY_BLOCK) is not None


def _is_menu(node: LexborNode) -> bool:
    """Judges a long list at once. A site of 5,000 pages may list them all on each."""
    if node.tag not in ("ul", "ol") or node.css_first(f"p, {_FACT_ELEMENTS}"):
        return False
    return link_share(node) > 0.95 and not FACT.search(node.text(separator="\n", strip=True))


def is_data_table(node: LexborNode) -> bool:
    is_flat = node.tag == "table" and len(node.css("table, ul, p + p")) == 1
    return is_flat and bool(
        node.css_first("th") or (node.css_first("td + td") and link_share(node) < 0.7)
    )


def select(node: LexborNode, selector: str) -> list[LexborNode]:
    return node.css(selector) if node.is_element_node else []


def _any(run: list[LexborNode], selector: str) -> bool:
    return any(select(node, selector) for node in run)


def text_in(run: list[LexborNode]) -> str:
    return " ".join("".join(node.text() for node in run).split())


def _unlinked_text(node: LexborNode, depth: int = 0) -> str:
    if depth > DEEPEST or not node.is_element_node:
        return node.text()
    if node.tag == "a" and "href" in node.attrs:
        return " "
    return "".join([_unlinked_text(child, depth + 1) for child in node.iter(include_text=True)])


def _is_credit(text: str, unlinked: str, links_out: bool) -> bool:
    """Whether it says who owns or built the site, and nothing else."""

    def credits(clause: str) -> bool:
        return bool(_CREDIT.search(clause) or (links_out and _TOOL_CREDIT.search(clause)))

    if not credits(text) or re.search(r"\d", _DATE_OR_VERSION.sub("", unlinked)):
        return False

    def says_more(clause: str) -> bool:
        words = WORD.findall(clause)
        if credits(clause):
            return len(words) > _LONGEST_CREDIT
        return len(words) > 2 and not all(word[0].isupper() for word in words)  # an owner's name

    return not any(map(says_more, _CLAUSE_END.split(unlinked)))
