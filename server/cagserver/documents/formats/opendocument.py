"""OpenDocument text, presentations and spreadsheets."""

from collections.abc import Iterator

from lxml import etree

from cagserver.documents.conversion import (
    ENCRYPTED,
    PICTURES,
    Conversion,
    Unreadable,
    pictures_on,
)
from cagserver.documents.formats.markdown import check_size, sparse_table, struck
from cagserver.documents.formats.outline import Outline
from cagserver.documents.formats.package import Element, Package, attribute, remove, tag_of
from cagserver.documents.formats.raised import levelled, shift_by, shifted
from cagserver.documents.formats.titles import titled

_COLLAPSED = ("collapse", "filter")
_DRAWINGS = ("frame", "custom-shape", "g")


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
        sheets = ((attribute(s, "name"), writer.table(s)) for s in body.iterfind("{*}table"))
        return Conversion.of((f"## {name}\n\n{text}" for name, text in sheets if text), losses)
    if tag_of(body) == "text":
        margins = (m for part in parts for m in part.iter("{*}header", "{*}footer"))
        texts = [text for text in dict.fromkeys(map(writer.text, margins)) if not text.isdigit()]
        return Conversion.of([writer.text(body), *texts], losses)
    slides = body.findall("{*}page")
    pictured = [number for number, slide in enumerate(slides, 1) if _has_pictures(slide)]
    return Conversion.of_pages(map(writer.text, slides), [*losses, pictures_on("slide", pictured)])


def _has_pictures(element: Element) -> bool:
    """An image that follows a table or an object in its frame is only a preview of that."""
    return any(image.getprevious() is None for image in element.iter("{*}image"))


def _repeats(element: Element, axis: str) -> int:
    return int(attribute(element, f"number-{axis}-repeated", "1"))


def _own(table: Element, tag: str) -> Iterator[Element]:
    """A table's rows or columns, in groups or not, without those of the tables inside it."""
    return (e for e in table.iter(f"{{*}}{tag}") if next(e.iterancestors("{*}table")) is table)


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
                return self.table(element)
            case "frame" if attribute(element, "class") == "title":
                title = " ".join(self.text(element).split())
                return title and f"## {title}"
            case "notes":
                notes = self.text(element)
                return notes and f"Notes: {notes}"
        return self.text(element)

    def _inline(self, element: Element) -> str:
        is_struck = self._is_struck(element)
        pieces = [struck(element.text or "", is_struck)]
        for child in element:
            match tag_of(child):
                case "s" | "tab":
                    pieces.append(" ")
                case "line-break":
                    pieces.append("\n")
                case "note":
                    pieces.append(f" ({self.text(child)})")
                case "a" if "://" in attribute(child, "href"):
                    pieces.append(f"[{self._inline(child)}]({attribute(child, 'href')})")
                case tag if tag in _DRAWINGS or child.find("{*}p") is not None:
                    pieces.append(f"\n{self.text(child)}\n")
                case _:
                    position = self._positions.get(attribute(child, "style-name"), "")
                    pieces.append(shifted(self._inline(child), shift_by(position)))
            pieces.append(struck(child.tail or "", is_struck))
        return "".join(pieces)

    def _is_struck(self, element: Element) -> bool:
        """By the nearest of its span, its paragraph and its cell that says."""
        styles = (attribute(each, "style-name") for each in (element, *element.iterancestors()))
        said = (self._strikes[style] for style in styles if style in self._strikes)
        return bool(self._strikes) and next(said, "none") != "none"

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

    def table(self, table: Element) -> str:
        hidden_columns: set[int] = set()
        x = y = 0
        for column in _own(table, "table-column"):
            start, x = x, x + _repeats(column, "columns")
            if attribute(column, "visibility") in _COLLAPSED:
                check_size(x)
                hidden_columns.update(range(start, x))
        cells: dict[tuple[int, int], str] = {}
        for row in _own(table, "table-row"):
            top, y, x = y, y + _repeats(row, "rows"), 0
            for cell in () if attribute(row, "visibility") in _COLLAPSED else row:
                left, x = x, x + _repeats(cell, "columns")
                if tag_of(cell) == "table-cell" and (text := self.text(cell)):
                    check_size(len(cells) + (y - top) * (x - left))
                    columns = set(range(left, x)) - hidden_columns
                    cells |= {(r, c): text for r in range(top, y) for c in columns}
        return sparse_table(cells)
