"""OpenDocument text, presentations and spreadsheets."""

import re
from collections.abc import Iterator

from lxml import etree

from cagserver.documents.conversion import (
    ENCRYPTED,
    PICTURES,
    Conversion,
    Unreadable,
    pictures_on,
)
from cagserver.documents.formats.boxes import Place, around, arranged
from cagserver.documents.formats.markdown import (
    check_size,
    first_shown,
    formula_address,
    linked,
    sparse_table,
    struck,
)
from cagserver.documents.formats.outline import Outline
from cagserver.documents.formats.package import Element, Package, attribute, remove, tag_of
from cagserver.documents.formats.raised import levelled, shift_by, shifted
from cagserver.documents.formats.symbol_fonts import SIGNS, in_font
from cagserver.documents.formats.titles import titled

_COLLAPSED = ("collapse", "filter")
_DRAWINGS = ("frame", "custom-shape", "g")
_POINTS = {"cm": 72 / 2.54, "mm": 72 / 25.4, "in": 72, "pt": 1, "pc": 12, "px": 0.75}
_LENGTH = re.compile(rf"(-?\d{{0,9}}\.?\d{{1,20}})({'|'.join(_POINTS)})")


def convert_opendocument(package: Package) -> Conversion:
    if b"encryption-data" in package.read("META-INF/manifest.xml"):
        raise Unreadable(ENCRYPTED)
    return titled(_content(package), package.title())


def _content(package: Package) -> Conversion:
    parts = [package.xml(name) for name in ("styles.xml", "content.xml") if name in package.names]
    body = package.xml("content.xml").find("{*}body")[0]
    writer = _Writer(parts)
    remove(body, writer.unseen(body))
    objects = sum(1 for _ in body.iter("{*}object", "{*}object-ole"))
    losses = [f"{objects} embedded chart(s) or object(s) not read"] if objects else []
    if tag_of(body) in ("spreadsheet", "text") and _has_pictures(body):
        losses.append(PICTURES)
    if tag_of(body) == "spreadsheet":
        return Conversion.of(map(writer.sheet, body.iterfind("{*}table")), losses)
    if tag_of(body) == "text":
        margins = (m for part in parts for m in part.iter("{*}header", "{*}footer"))
        texts = [text for text in dict.fromkeys(map(writer.text, margins)) if not text.isdigit()]
        return Conversion.of([writer.text(body), *texts], losses)
    slides = body.findall("{*}page")
    pictured = [number for number, slide in enumerate(slides, 1) if _has_pictures(slide)]
    return Conversion.of_pages(map(writer.slide, slides), [*losses, pictures_on("slide", pictured)])


def _has_pictures(element: Element) -> bool:
    """An image that follows a table or an object in its frame is only a preview of that."""
    return any(image.getprevious() is None for image in element.iter("{*}image"))


def _place(shape: Element) -> Place | None:
    if tag_of(shape) == "g":
        places = list(filter(None, map(_place, shape)))
        return around(places) if places else None
    found = [_LENGTH.fullmatch(attribute(shape, name)) for name in ("x", "y", "width", "height")]
    lengths = [float(each[1]) * _POINTS[each[2]] for each in found if each]
    return Place(*lengths) if all(found) else None


def _repeats(element: Element, axis: str) -> int:
    return int(attribute(element, f"number-{axis}-repeated", "1"))


def _own(table: Element, tag: str) -> Iterator[Element]:
    """A table's rows or columns, in groups or not, without those of the tables inside it."""
    return (e for e in table.iter(f"{{*}}{tag}") if next(e.iterancestors("{*}table")) is table)


def _collapsed(table: Element, axis: str) -> set[int]:
    """The hidden rows or columns."""
    hidden: set[int] = set()
    end = 0
    for line in _own(table, f"table-{axis}"):
        start, end = end, end + _repeats(line, f"{axis}s")
        if attribute(line, "visibility") in _COLLAPSED:
            check_size(end)
            hidden.update(range(start, end))
    return hidden


def _shown(cell: Element, axis: str, repeats: range, hidden: set[int]) -> list[int]:
    span = int(attribute(cell, f"number-{axis}-spanned", "1"))
    return [at for start in repeats for at in first_shown(range(start, start + span), hidden)]


def _text_property(styles: list[Element], name: str) -> dict[str, str]:
    """By the name of each style that sets it, or whose parent does."""
    own = {
        attribute(style, "name"): value
        for style in styles
        for look in style.iterfind("{*}text-properties")
        if (value := attribute(look, name))
    }
    parents = {attribute(style, "name"): attribute(style, "parent-style-name") for style in styles}
    return {style: own[parent] for style, parent in parents.items() if parent in own} | own


def _nearest(by_style: dict[str, str], element: Element) -> str:
    """By the first of its span, its paragraph and its cell that says."""
    styles = (attribute(each, "style-name") for each in (element, *element.iterancestors()))
    return next((by_style[style] for style in styles if style in by_style), "") if by_style else ""


class _Writer:
    """The files hold each value as it is displayed, so writing them out takes only a tree walk.

    xberg reads raw values instead, drops spaces, and repeats text boxes.
    """

    def __init__(self, parts: list[Element]) -> None:
        styles = [style for part in parts for style in part.iter("{*}style")]
        self._hidden = {
            attribute(style, "name")
            for style in styles
            for properties in style
            if attribute(properties, "display") in ("none", "false")
            or attribute(properties, "visibility") == "hidden"
        }
        displays = _text_property(styles, "display")
        self._hidden |= {style for style, display in displays.items() if display == "none"}
        fonts = _text_property(styles, "font-name")
        self._fonts = fonts if SIGNS.keys() & map(str.lower, fonts.values()) else {}  # for speed
        self._strikes = _text_property(styles, "text-line-through-style")
        self._positions = _text_property(styles, "text-position")
        self._outline = Outline(parts)

    def unseen(self, body: Element) -> Iterator[Element]:
        yield from body.iter("{*}annotation", "{*}tracked-changes", "{*}note-citation")
        # Few programs save an item's number, so we count. A slide's is only a placeholder.
        yield from body.iter("{*}number", "{*}page-number")
        for element in list(body.iter(etree.Element)):
            if attribute(element, "style-name") in self._hidden or (
                attribute(element, "display") == "none" or attribute(element, "is-hidden") == "true"
            ):
                if tag_of(element) in ("page", "table-cell"):  # those after it keep their places
                    del element[:]
                else:
                    yield element

    def text(self, element: Element) -> str:
        return "\n\n".join(filter(None, (self._block(child) for child in element)))

    def slide(self, page: Element) -> str:
        """Or a group of shapes on it."""
        titles, boxes, margins = [], [], []
        for shape in page:
            role = attribute(shape, "class")
            text = self.slide(shape) if tag_of(shape) == "g" else self._block(shape)
            if role == "title":
                titles.append(text)
            elif role in ("header", "footer", "date-time") or tag_of(shape) == "notes":
                margins.append(text)
            else:
                boxes.append((text, _place(shape)))
        return "\n\n".join(filter(None, [*titles, arranged(boxes), *margins]))

    def _block(self, element: Element) -> str:
        match tag_of(element):
            case "p":
                return levelled(self._inline(element)).strip()
            case "h":
                in_list = tag_of(element.getparent()) in ("list-item", "list-header")
                label = "" if in_list else self._outline.heading_label(element)
                level = min(int(attribute(element, "outline-level", "1")), 6)
                title = levelled(self._inline(element)).strip()
                return title and " ".join(filter(None, ["#" * level, label, title]))
            case "list":
                return self._list(element)
            case "table":
                return self._table(element)
            case "frame" if attribute(element, "class") == "title":
                title = " ".join(self.text(element).split())
                return title and f"## {title}"
            case "notes":
                notes = self.text(element)
                return notes and f"Notes: {notes}"
        return self.text(element)

    def _inline(self, element: Element) -> str:
        is_struck = _nearest(self._strikes, element) not in ("", "none")
        font = _nearest(self._fonts, element)
        pieces = [struck(in_font(element.text or "", font), is_struck)]
        for child in element:
            match tag_of(child):
                case "s" | "tab":
                    pieces.append(" ")
                case "line-break":
                    pieces.append("\n")
                case "note":
                    pieces.append(f" ({self.text(child)})")
                case "a":
                    pieces.append(linked(self._inline(child), attribute(child, "href")))
                case tag if tag in _DRAWINGS or child.find("{*}p") is not None:
                    pieces.append(f"\n{self.text(child)}\n")
                case _:
                    position = self._positions.get(attribute(child, "style-name"), "")
                    pieces.append(shifted(self._inline(child), shift_by(position)))
            pieces.append(struck(in_font(child.tail or "", font), is_struck))
        return "".join(pieces)

    def _list(self, element: Element) -> str:
        if next(element.iterancestors("{*}list"), None) is None:
            self._outline.begin(element)
        return "\n".join(filter(None, map(self._item, element)))

    def _item(self, item: Element) -> str:
        # A list that resumes at a deeper level opens with items that only hold it.
        if tag_of(item) != "list-item" or not len(item) or tag_of(item[0]) == "list":
            return self.text(item)
        label, text = self._outline.item_label(item), self.text(item)
        if text and tag_of(item[0]) == "h":
            return text.replace("# ", f"# {label} ", 1) if label else text
        return text and f"{label or '-'} " + text.replace("\n\n", "\n").replace("\n", "\n  ")

    def sheet(self, table: Element) -> str:
        boxes = map(self.text, table.iterfind("{*}shapes"))
        text = "\n\n".join(filter(None, [self._table(table), *boxes]))
        return text and f"## {attribute(table, 'name')}\n\n{text}"

    def _table(self, table: Element) -> str:
        hidden_rows, hidden_columns = _collapsed(table, "row"), _collapsed(table, "column")
        cells: dict[tuple[int, int], str] = {}
        y = 0
        for row in _own(table, "table-row"):
            top, y, x = y, y + _repeats(row, "rows"), 0
            for cell in row:
                left, x = x, x + _repeats(cell, "columns")
                if tag_of(cell) == "table-cell" and (text := self.text(cell)):
                    if cell.find(".//{*}a") is None:
                        text = linked(text, formula_address(attribute(cell, "formula")))
                    check_size(len(cells) + (y - top) * (x - left))
                    rows = _shown(cell, "rows", range(top, y), hidden_rows)
                    columns = _shown(cell, "columns", range(left, x), hidden_columns)
                    cells |= {(r, c): text for r in rows for c in columns}
        return sparse_table(cells)
