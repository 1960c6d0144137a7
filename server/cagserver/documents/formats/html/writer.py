"""Writes what is left of a page as Markdown."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from urllib.parse import unquote

from selectolax.lexbor import LexborNode

from cagserver.documents.formats.html.lists import ListLabels
from cagserver.documents.formats.html.nodes import (
    BLOCKS,
    DEEPEST,
    HEADINGS,
    ancestors,
    attribute,
    children,
    names,
    previous,
    text_of,
)
from cagserver.documents.formats.html.styles import Styles
from cagserver.documents.formats.markdown import sparse_table
from cagserver.documents.formats.raised import LEVEL, LOWER, RAISE, levelled, shifted
from cagserver.documents.formats.symbol_fonts import in_font

# Noncharacters stand in for what must outlast the collapsing of white space.
_SPACE, _BREAK, _ANCHOR, _BOLD, _ITALIC, _STRUCK, _HASH, _CODE = map(chr, range(0xFDD3, 0xFDDB))
_GAP = "\ufddb"
# A gap beside a box becomes a space, unless the boxes hold "$", "19" and ".99".
_NO_GAP = re.compile(f"(?<=[$€£¥₹(]){_GAP}++|(?<!{_GAP}){_GAP}++(?=[.,;:!?)%{RAISE}{LOWER}])")
_SPELT = {
    _SPACE: " ",
    _BREAK: "\n",
    _BOLD: "**",
    _ITALIC: "*",
    _STRUCK: "~~",
    _HASH: "#",
    _CODE: "",
}
_MARKS = {
    **dict.fromkeys(("b", "strong"), _BOLD),
    **dict.fromkeys(("i", "em"), _ITALIC),
    **dict.fromkeys(("s", "del", "strike"), _STRUCK),
}
_SHIFTS = {"sup": RAISE, "super": RAISE, "sub": LOWER}
_RAISED_CLASS = re.compile(r"(?<!\S)(?:sup|superscript|align-super)(?!\S)")
_WHITE_SPACE = re.compile(r"[^\S\u3000]+")
_INVISIBLE = re.compile("[\xad\u200b\ufeff\ufdd0-\ufdef]")
_LINE_START = re.compile(f"[\n{_BREAK}](?!\n)")
_PERMALINK = re.compile(r"[\s¶#§↩↑^🔗⚓\ufe0e\ufe0f\ue000-\uf8ff]*")
_ICONS = {
    "✓": re.compile(r"\b(?:check|checkmark|tick)\b"),
    "✗": re.compile(r"\b(?:times|xmark|cross|close|(?:bi|icon|lucide)-x)\b"),
}
_MATH = {"msup": "{}^{}", "msub": "{}_{}", "mfrac": "{}/{}", "msubsup": "{}_{}^{}"}
_MOST_SPANNED = 1000

Anchors = list[tuple[int, str]]


def write(body: LexborNode, styles: Styles) -> tuple[str, Anchors]:
    """The Markdown, and where each heading with an id begins in it."""
    writer = _Writer(styles)
    text = _tidy(writer.inner(body))
    text = re.sub(r"^(?=#{1,6} |```|~~~)", r"\\", text, flags=re.M)
    for mark in (_BOLD, _ITALIC, _STRUCK):
        text = text.replace(mark * 2, "")
    for mark, spelling in _SPELT.items():
        text = text.replace(mark, spelling)
    first, *sections = levelled(text).split(_ANCHOR)
    anchors, offset = [], len(first)
    for fragment, section in zip(writer.fragments, sections, strict=True):
        anchors.append((offset, fragment))
        offset += len(section)
    return "".join([first, *sections]), anchors


def _tidy(text: str) -> str:
    text = text.strip(" \n")
    if "  " in text or "\n" in text:
        text = re.sub("  +", " ", text).replace(" \n", "\n").replace("\n ", "\n")
        text = re.sub("\n\n\n+", "\n\n", text)
    return text


def _block(text: str) -> str:
    return f"\n\n{text}\n\n"


def _one_line(text: str) -> str:
    return " ".join(text.replace(_BREAK, " ").replace(_SPACE, " ").split())


def _around(text: str, opening: str, closing: str) -> str:
    core = text.strip()
    return text.replace(core, f"{opening}{core}{closing}", 1) if core else text


def _indented(text: str, first: str, rest: str) -> str:
    return first + _LINE_START.sub(lambda end: end[0] + rest, text)


class _Writer:
    def __init__(self, styles: Styles) -> None:
        self._styles = styles
        self._boxes = styles.boxes()
        self._depth = 0
        self._in_line = False
        """Inside a table's cell or a heading, where no block can begin."""
        self._keeps_lines = False
        self._numbers: list[str] = []
        self.fragments: list[str] = []

    def inner(self, node: LexborNode) -> str:
        if self._depth > DEEPEST:
            return _plain(node.text(separator=" "))
        self._depth += 1
        pieces, font = [], self._styles.of(node).get("font-family")
        for child in node.iter(include_text=True):
            text = self._node(child)
            if font and child.is_text_node:
                text = in_font(text, font.partition(",")[0].strip("\"' "))
            is_box = self._boxes and child.mem_id in self._boxes and child.tag not in BLOCKS
            is_apart = is_box and not text.startswith((RAISE, LOWER))
            pieces.append(f"{_GAP}{text}{_GAP}" if is_apart else text)
        self._depth -= 1
        text = "".join(pieces)
        return _NO_GAP.sub("", text).replace(_GAP, " ") if _GAP in text else text

    def _line(self, node: LexborNode) -> str:
        was_in_line, self._in_line = self._in_line, True
        text = _one_line(self.inner(node))
        self._in_line = was_in_line
        return text

    def _node(self, node: LexborNode) -> str:
        if node.is_text_node:
            return (_by_line if self._keeps_lines else _plain)(node.text_content or "")
        if not node.is_element_node:
            return ""
        tag, look = node.tag or "", self._styles.of(node)
        is_icon = tag in ("i", "svg") and next(ancestors(node)).tag == "li" and not text_of(node)
        if is_icon and (label := _icon_label(node)):
            return f" {label} "
        kept_lines = self._keeps_lines
        if spacing := "pre" if tag == "textarea" else look.get("white-space"):
            self._keeps_lines = spacing.startswith("pre")
        text = self._block(node, tag) if tag in BLOCKS else self._inline(node, tag)
        self._keeps_lines = kept_lines
        if tag not in BLOCKS and (shift := _shift(node, tag, look)):
            text = shifted(text.replace(_BOLD, "").replace(_ITALIC, ""), shift)
        return _marked(text, _STRUCK if _is_struck(look) else _MARKS.get(tag, ""))

    def _block(self, node: LexborNode, tag: str) -> str:
        match tag:
            case "ul" | "ol" | "menu":
                return self._list(node)
            case "table":
                self._depth += 2  # for its rows and cells
                text = "\n\n".join(self._table(node))
                self._depth -= 2
                return _block(text)
            case "pre":
                return self._code_block(node)
            case "blockquote" if not self._in_line:
                quote = _tidy(self.inner(node))
                return quote and _block(_indented(quote, f">{_SPACE}", f">{_SPACE}"))
            case "dt":
                return f"\n\n{_tidy(self.inner(node))}\n"
            case "dd":
                return f"{_tidy(self.inner(node))}\n\n"
            case _ if tag in HEADINGS and not self._in_line:
                return self._heading(node, int(tag[1]))
        return _block(self.inner(node))

    def _inline(self, node: LexborNode, tag: str) -> str:
        match tag:
            case "br":
                return "\n"
            case "a":
                return self._link(node)
            case "img":
                return f" {_plain(attribute(node, 'alt'))} "
            case "code" | "kbd" | "samp" | "tt":
                code = self.inner(node)
                return code if "\n" in code or "`" in code else _around(code, "`", "`")
            case "input":
                return _field(node)
            case "option" | "button" | "label" | "textarea":
                return f" {self.inner(node)} "
            case "q":
                return _around(self.inner(node), '"', '"')
            case "rt":
                return _around(self.inner(node), "(", ")")
            case "abbr" if meaning := _plain(attribute(node, "title")):
                return f"{self.inner(node)} ({meaning})"
            case "math" if source := node.css_first("annotation[encoding$=tex]"):
                return f"${_plain(text_of(source))}$"
            case "msqrt":
                return f"√({self.inner(node)})"
            case _ if tag in _MATH and len(parts := children(node)) == _MATH[tag].count("{"):
                terms = (self._line(part) for part in parts)
                return _MATH[tag].format(*(t if t.isalnum() else f"({t})" for t in terms))
        return self.inner(node)

    def _heading(self, node: LexborNode, level: int) -> str:
        if not (title := self._line(node).replace(_BOLD, "")):
            return ""
        if fragment := _fragment(node):
            self.fragments.append(fragment)
        return _block(f"{_ANCHOR * bool(fragment)}{_HASH * level} {title}")

    def _link(self, node: LexborNode) -> str:
        text, target = self.inner(node), _plain(attribute(node, "href")).strip().replace(" ", "%20")
        if "#" in target and _PERMALINK.fullmatch(text):
            return ""  # ¶ beside a heading, or ↩ after a footnote
        if "#" in target and (mark := _footnote_mark(node, text)):
            return mark
        if not target or target.lower().startswith(("#", "data:", "javascript:")):
            return text
        if "\n" in text.strip() or _HASH in text:
            return f"{text.rstrip()} ({target})\n\n"
        if target.removeprefix("mailto:").removeprefix("tel:") == text.strip():
            return text
        return _around(text, "[", f"]({target})")

    def _code_block(self, node: LexborNode) -> str:
        for line in node.css("br"):
            line.replace_with("\n")
        for line in node.css("div, p, li, tr"):
            line.insert_before(_BREAK)
            line.insert_after(_BREAK)
        for raised in node.css("sup"):
            raised.insert_before("^")
        code = re.sub(f"(?<=[^\n{_BREAK}]){_BREAK}++(?!\n)", "\n", node.text())
        code = _INVISIBLE.sub("", code).replace("\xa0", " ").strip("\n").rstrip()
        if self._in_line or not code:
            return "".join(f" `{line.strip()}` " for line in code.split("\n") if line.strip())
        classes = " ".join(attribute(each, "class") for each in node.css("pre, pre > code"))
        language = re.search(r"\blang(?:uage)?-([\w+#-]+)", classes)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        text = f"{fence}{language[1] if language else ''}\n{code}\n{fence}"
        return _block(_CODE + text.replace(" ", _SPACE).replace("\n", _BREAK))

    def _list(self, node: LexborNode) -> str:
        if self._depth > DEEPEST:
            return _block(self.inner(node))
        for child in children(node):
            if child.tag == "div" and any(inner.tag == "li" for inner in children(child)):
                child.unwrap()
        nodes = [child for child in node.iter(include_text=True) if not child.is_empty_text_node]
        count = sum(child.tag == "li" for child in nodes)
        labels, lines = ListLabels(node, count, self._styles, self._numbers[:]), []
        self._depth += 1
        for child in nodes:
            label = labels.label(child) if child.tag == "li" else ""
            self._numbers.append(labels.number)
            if text := _tidy(self._node(child)):
                indent = _SPACE * (len(label) + 1 if label else 2)
                lines.append(_indented(text, f"{label} " if label else indent, indent))
            self._numbers.pop()
        self._depth -= 1
        text = "\n".join(lines)
        return f"\n{text}\n" if self._numbers else _block(text)

    def _table(self, table: LexborNode) -> Iterator[str]:
        """Rows that only lay out the page become the blocks that they hold."""
        parts = children(table)
        yield from (self.inner(part) for part in parts if part.tag == "caption")
        parts.sort(key=lambda part: (part.tag == "tfoot") - (part.tag == "thead"))
        rows = [
            [cell for cell in children(row) if cell.tag in ("td", "th")]
            for part in parts
            if part.tag != "caption"
            for row in children(part)
        ]
        if self._in_line:
            yield "; ".join(", ".join(map(self._line, row)) for row in rows if row)
            return
        has_header = any(cell.tag == "th" for row in rows for cell in row)
        wide_rows = sum(len(row) > 1 for row in rows)
        structure = "table, h1" if wide_rows > 1 else "table, h1, h2, h3, h4, pre, ul, ol, p + p"

        def is_layout(row: list[LexborNode]) -> bool:
            return not has_header and (not wide_rows or any(c.css_first(structure) for c in row))

        for lays_out, group in groupby(rows, is_layout):
            if lays_out:
                yield from (self.inner(cell) for row in group for cell in row)
            else:
                yield sparse_table(self._cells(list(group)))

    def _cells(self, rows: list[list[LexborNode]]) -> dict[tuple[int, int], str]:
        cells = {}
        free_from: dict[int, int] = {}  # by column, the first row that no cell above spans
        for y, row in enumerate(rows):
            x = 0
            for cell in row:
                while free_from.get(x, 0) > y:
                    x += 1
                text = self._line(cell) or _icon_label(cell)
                if any(_is_struck(self._styles.of(each)) for each in (cell, cell.parent or cell)):
                    text = _marked(text, _STRUCK)
                if text:
                    cells[y, x] = text
                width, height = _span(cell, "colspan"), _span(cell, "rowspan")
                if height > 1:
                    free_from |= dict.fromkeys(range(x, x + width), y + height)
                x += width
        return cells


def _plain(text: str) -> str:
    if not text.isascii():
        text = _INVISIBLE.sub("", text).replace("\uf0b7", "-")  # the bullet of the Symbol font
    return _WHITE_SPACE.sub(" ", text)


def _by_line(text: str) -> str:
    return "\n".join(
        _SPACE * (len(line) - len(line.lstrip())) + _plain(line.lstrip())
        if number and line.strip()
        else _plain(line)
        for number, line in enumerate(text.split("\n"))
    )


def _shift(node: LexborNode, tag: str, look: dict[str, str]) -> str:
    """Stylesheets often put <sup> on the baseline, and then move it by other means."""
    if shift := _SHIFTS.get(tag) or _SHIFTS.get(look.get("vertical-align", "")):
        return shift
    return RAISE if tag == "span" and _RAISED_CLASS.search(attribute(node, "class")) else ""


def _is_struck(look: dict[str, str]) -> bool:
    return "line-through" in look.get("text-decoration", "")


def _marked(text: str, mark: str) -> str:
    """Stress on whole blocks is only a look, but what is struck out there is still void."""
    if not mark or (mark != _STRUCK and "\n" in text):
        return text

    def marked(line: str) -> str:
        if line.startswith(("| --- |", _CODE)):
            return line
        if line.startswith("| "):
            return "|".join(_around(cell, mark, mark) for cell in re.split(r"(?<!\\)\|", line))
        start = line.find(" ") if line.startswith((_HASH, _ANCHOR)) else 0
        return line[:start] + _around(line[start:], mark, mark)

    return "\n".join(map(marked, text.replace(mark, "").split("\n")))


def _fragment(heading: LexborNode) -> str:
    """Its own id, or that of the link or section which generators put in its place."""
    if heading.id:
        return heading.id
    before = previous(heading)
    holders = heading.css("a[id], a[name], span[id]")
    if before and before.tag in ("a", "span") and not text_of(before):
        holders, before = [*holders, before], None
    parent = next(ancestors(heading))
    if not before and "section" in (parent.tag, *attribute(parent, "class").split()):
        holders.insert(0, parent)
    permalinks = (unquote(attribute(link, "href")[1:]) for link in heading.css("a[href^='#']"))
    named = (holder.id or attribute(holder, "name") for holder in holders)
    return next(filter(None, [*named, *permalinks]), "")


def _footnote_mark(link: LexborNode, text: str) -> str:
    """A raised link is never an exponent."""
    label = text.strip(f" []{RAISE}{LEVEL}{_BOLD}{_ITALIC}")
    roles = " ".join(attribute(link, name) for name in ("role", "epub:type", "class"))
    if len(label) > 4 or not label.isalnum():
        return ""
    if any(above.tag == "sup" for above in islice(ancestors(link), 2)):
        return f"[{label}]"
    return shifted(f"[{label}]", RAISE) if RAISE in text or re.search("note-?ref", roles) else ""


def _field(node: LexborNode) -> str:
    kind = attribute(node, "type").lower()
    if kind == "checkbox" and next(ancestors(node)).tag in ("li", "p", "td", "label"):
        return "[x] " if "checked" in node.attrs else "[ ] "
    is_typed = kind in ("", "text", "number", "email", "tel", "date", "url")
    return f" {_plain(attribute(node, 'value'))} " if is_typed else ""


def _icon_label(node: LexborNode) -> str:
    """A tick beside a feature is often an icon, with its meaning in a label or a class."""
    if icon := node.css_first("[aria-label], [title]"):
        return _plain(attribute(icon, "aria-label") or attribute(icon, "title"))
    classes = " ".join(map(names, node.css("i, span, svg")))
    signs = [sign for sign, name in _ICONS.items() if name.search(classes)]
    return signs[0] if len(signs) == 1 else ""


def _span(cell: LexborNode, name: str) -> int:
    value = attribute(cell, name).strip()
    return min(max(int(value[:9]), 1), _MOST_SPANNED) if value.isdecimal() else 1
