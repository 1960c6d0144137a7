"""Word documents, as they read with every tracked change accepted."""

import re
from collections.abc import Iterator

from lxml import etree

from cagserver.documents.conversion import PICTURES, Conversion
from cagserver.documents.formats import drawings, native
from cagserver.documents.formats.numbering import INDENT, Numbering
from cagserver.documents.formats.package import Element, Package, attribute, remove, tag_of
from cagserver.documents.formats.raised import levelled, shift_by, shifted
from cagserver.documents.formats.titles import real_title, titled


def convert_word(package: Package, main: str) -> Conversion:
    def parts(*kinds: str) -> list[str]:
        found = (part for kind in kinds for part in package.related(main, f"/{kind}").values())
        return [part for part in found if part in package.names]

    def margins(kind: str) -> list[str]:
        """Once each, though sections repeat them. xberg leaves them out."""
        texts = (drawings.body_text(package.xml(part), "\n") for part in parts(kind))
        return [text for text in dict.fromkeys(texts) if not text.isdigit()]

    styles = [style for part in parts("styles") for style in package.xml(part).iter("{*}style")]
    hidden_styles = {
        attribute(style, "styleId") for style in styles if _is_on(style.find("{*}rPr/{*}vanish"))
    }
    for part in [main, *parts("header", "footer", "footnotes", "endnotes")]:
        remove(package.xml(part), _unseen(package.xml(part), hidden_styles))
        for piece in package.xml(part).iter("{*}t"):
            piece.text = native.composed(piece.text or "")
        _mark_shifted(package.xml(part), styles)
    for part in parts("numbering"):
        Numbering(package.xml(part), styles).write_into(package.xml(main))
    _mark_nested_cells(package.xml(main))
    for part in parts("comments"):
        package.xml(part).clear()
    figures = [drawings.figure_text(package, part) for part in parts("chart", "diagramData")]
    for part in parts("chart", "diagramData"):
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


def _shift(look: Element | None) -> str | None:
    """None if the look does not say."""
    if look is None:
        return None
    if (alignment := look.find("{*}vertAlign")) is not None:
        return shift_by(attribute(alignment, "val"))
    # In half-points. Less than three points only lines text up with something.
    height = look.find("{*}position")
    value = "" if height is None else attribute(height, "val")
    return shift_by(value) if re.fullmatch(r"-?(?:[6-9]|\d\d)", value) else None


def _mark_shifted(root: Element, styles: list[Element]) -> None:
    by_style = {attribute(style, "styleId"): _shift(style.find("{*}rPr")) for style in styles}
    for look in root.iterfind(".//{*}r/{*}rPr"):
        shift, style = _shift(look), look.find("{*}rStyle")
        if shift is None and style is not None:
            shift = by_style.get(attribute(style, "val"))
        for piece in look.getparent().iterfind("{*}t") if shift else ():
            piece.text = shifted(piece.text, shift or "")
    etree.strip_elements(root, "{*}vertAlign")


def _mark_nested_cells(document: Element) -> None:
    """A table inside a cell becomes one line, where only punctuation can keep its rows apart."""
    for cell in document.iterfind(".//{*}tc/{*}tbl/{*}tr/{*}tc"):
        for last in cell.findall(".//{*}t")[-1:]:
            last.text = (last.text or "") + (";" if cell.getnext() is None else ",")


def _is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")


def _has_live_text(paragraph: Element) -> bool:
    return any(tag_of(run.getparent()) not in ("del", "moveFrom") for run in paragraph.iter("{*}r"))


def _unseen(root: Element, hidden_styles: set[str]) -> Iterator[Element]:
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
        else:
            yield owner.getparent() if tag_of(owner) in ("trPr", "tcPr") else change
    for run in root.iter("{*}r"):
        switch = run.find("{*}rPr/{*}vanish")
        if switch is not None:
            if _is_on(switch):
                yield run
        elif hidden_styles:
            styles = [run.find("{*}rPr/{*}rStyle")]
            styles += [p.find("{*}pPr/{*}pStyle") for p in run.iterancestors("{*}p")]
            if hidden_styles & {attribute(style, "val") for style in styles if style is not None}:
                yield run
