"""Text, tables, charts and SmartArt in DrawingML, which slides and Word documents share."""

from collections.abc import Iterator

from cagserver.documents.formats.markdown import sparse_table, struck, table
from cagserver.documents.formats.number_format import displayed
from cagserver.documents.formats.package import Element, Package, remove, tag_of
from cagserver.documents.formats.raised import levelled, shift_by, shifted
from cagserver.documents.formats.symbol_fonts import in_font


def unseen(drawing: Element) -> Iterator[Element]:
    yield from drawing.iter("{*}Fallback")
    for properties in drawing.iter("{*}cNvPr"):
        if properties.get("hidden") in ("1", "true"):
            yield properties.getparent().getparent()


def paragraph_text(paragraph: Element) -> str:
    """Without the paragraphs of a text box in it."""
    inner = paragraph.iter("{*}t", "{*}br", "{*}tab")
    parts = (part for part in inner if next(part.iterancestors("{*}p")) is paragraph)
    text = "".join(_run_text(part) if tag_of(part) == "t" else " " for part in parts)
    return levelled(text).strip()


def _run_text(element: Element) -> str:
    text: str = element.text or ""
    look = element.getparent().find("{*}rPr")
    if look is None or not text.strip():
        return text
    for font in look.iterfind("{*}latin"):
        text = in_font(text, font.get("typeface"))
    for font in look.iterfind("{*}sym"):  # which leaves ordinary letters alone
        text = "".join(in_font(c, font.get("typeface")) if c >= "\uf000" else c for c in text)
    if look.get("strike", "noStrike") != "noStrike" or look.find("{*}strike") is not None:
        return struck(text)
    return shifted(text, shift_by(look.get("baseline", "0")))


def body_text(body: Element, separator: str = " ") -> str:
    return separator.join(filter(None, map(paragraph_text, body.iter("{*}p"))))


def table_text(element: Element) -> str:
    def covered(cell: Element) -> bool:
        return bool({cell.get("hMerge"), cell.get("vMerge")} & {"1", "true"})

    return table(
        ["" if covered(cell) else body_text(cell) for cell in row.iter("{*}tc")]
        for row in element.iter("{*}tr")
    )


def figure_text(package: Package, part: str) -> str:
    """A chart's titles and its data as a table, or the labels of a diagram."""
    root = package.xml(part)
    remove(root, root.iter("{*}extLst"))  # which hold the series that a filter hides
    cells = {}
    for column, series in enumerate(root.iter("{*}ser"), 1):
        cells[0, 0] = "Category"
        cells[0, column] = series.findtext("{*}tx//{*}v") or f"Series {column}"
        for source, x in (("cat", 0), ("xVal", 0), ("val", column), ("yVal", column)):
            # Categories may come in levels, such as quarters and then their years.
            levels = series.findall(f"{{*}}{source}//{{*}}lvl") or series.findall(f"{{*}}{source}")
            for depth, level in enumerate(levels):
                for index, text in _points(level):
                    cells.setdefault((index + 1, x - depth), text)
    return "\n\n".join(filter(None, [body_text(root, "\n"), sparse_table(cells)]))


def _points(source: Element) -> Iterator[tuple[int, str]]:
    code = source.findtext(".//{*}formatCode")
    for point in source.iter("{*}pt"):
        text = point.findtext("{*}v") or ""
        try:
            yield int(point.get("idx")), displayed(float(text), code) if code else text
        except ValueError:  # such as #N/A
            yield int(point.get("idx")), text
