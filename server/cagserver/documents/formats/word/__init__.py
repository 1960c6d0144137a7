"""Word documents, as they read with every tracked change accepted."""

from collections.abc import Iterator

from lxml import etree

from cagserver.documents.conversion import PICTURES, Conversion
from cagserver.documents.formats import drawings, native
from cagserver.documents.formats.package import Element, Package, attribute, remove, tag_of
from cagserver.documents.formats.raised import levelled
from cagserver.documents.formats.titles import real_title, titled
from cagserver.documents.formats.word.numbering import INDENT, Numbering
from cagserver.documents.formats.word.runs import Styles, tag_like

_MOST_COLUMNS = 63  # of a table, in Word


def convert_word(package: Package, main: str) -> Conversion:
    def parts(*kinds: str) -> list[str]:
        found = (part for kind in kinds for part in package.related(main, f"/{kind}").values())
        return [part for part in found if part in package.names]

    def margins(kind: str) -> list[str]:
        """Once each, though sections repeat them. xberg leaves them out."""
        texts = (drawings.body_text(package.xml(part), "\n") for part in parts(kind))
        return [text for text in dict.fromkeys(texts) if not text.isdigit()]

    sheets = map(package.xml, parts("styles"))
    styles = Styles([style for sheet in sheets for style in sheet.iter("{*}style")])
    for part in [main, *parts("header", "footer", "footnotes", "endnotes")]:
        remove(package.xml(part), _unseen(package.xml(part)))
        styles.write_into(package.xml(part))
    for numbering in parts("numbering"):
        Numbering(package.xml(numbering), styles).write_into(package.xml(main))
        for part in [main, *parts("styles")]:
            etree.strip_elements(package.xml(part), "{*}numPr")
    _mark_nested_cells(package.xml(main))
    _fill_skipped_cells(package.xml(main))
    figures = [drawings.figure_text(package, part) for part in parts("chart", "diagramData")]
    for part in parts("comments", "chart", "diagramData"):
        package.xml(part).clear()
    losses = []
    if any(True for _ in package.xml(main).iter("{*}blip", "{*}imagedata")):
        losses.append(PICTURES)
    if objects := len(parts("oleObject", "package", "aFChunk")):
        losses.append(f"{objects} embedded file(s) not read; save each beside the document")
    text = levelled(native.to_markdown(package.repacked(), ".docx")).replace(INDENT, "  ")
    whole = Conversion.of([*margins("header"), text, *figures, *margins("footer")], losses)
    return titled(whole, real_title(package.title()) or _title_paragraph(package.xml(main)))


def _title_paragraph(document: Element) -> str:
    styles = document.iterfind("{*}body/{*}p/{*}pPr/{*}pStyle")
    found = next((style for style in styles if attribute(style, "val") == "Title"), None)
    return "" if found is None else drawings.paragraph_text(found.getparent().getparent())


def _mark_nested_cells(document: Element) -> None:
    """A table inside a cell becomes one line, where only punctuation can keep its rows apart."""
    for cell in document.iterfind(".//{*}tc/{*}tbl/{*}tr/{*}tc"):
        for last in cell.findall(".//{*}t")[-1:]:
            last.text = (last.text or "") + (";" if cell.getnext() is None else ",")


def _fill_skipped_cells(document: Element) -> None:
    """A row may begin in a later column, which xberg would not heed."""
    for skipped in document.findall(".//{*}trPr/{*}gridBefore"):
        for _ in range(min(int(attribute(skipped, "val", "0")), _MOST_COLUMNS)):
            skipped.getparent().addnext(cell := etree.Element(tag_like(skipped, "tc")))
            etree.SubElement(cell, tag_like(cell, "p"))


def _has_live_text(paragraph: Element) -> bool:
    return any(tag_of(run.getparent()) not in ("del", "moveFrom") for run in paragraph.iter("{*}r"))


def _unseen(root: Element) -> Iterator[Element]:
    yield from root.iter("{*}commentReference", "{*}rPrChange", "{*}pPrChange")
    yield from root.iter("{*}u", "{*}highlight")  # Markdown has no marks for these
    for fallback in root.iter("{*}Fallback"):
        if fallback.getparent().find("{*}Choice//{*}txbxContent") is not None:
            yield fallback
    for change in root.iter("{*}del", "{*}moveFrom", "{*}cellDel"):
        owner = change.getparent()
        if tag_of(owner) == "rPr":  # a deleted paragraph mark, whose number goes with it
            paragraph = owner.getparent().getparent()
            yield change if _has_live_text(paragraph) else paragraph
        elif tag_of(owner) == "tcPr":  # the cells after it keep their columns
            yield from owner.itersiblings()
        else:
            yield owner.getparent() if tag_of(owner) == "trPr" else change
