"""Word documents and RTF, as they read with every tracked change accepted."""

import re
from collections.abc import Iterator

from cagserver.documents.conversion import PICTURES, Conversion
from cagserver.documents.formats import drawings, native
from cagserver.documents.formats.numbering import INDENT, Numbering
from cagserver.documents.formats.package import Element, Package, attribute, remove, tag_of

_RTF_LABEL = re.compile(
    rb"\{\\listtext(?:\\pard)?(?P<label>[^{}]*)\}(?P<look>(?:\\(?!u-?\d|par\b)[a-z]+-?\d*|\s)*)"
)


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
    return Conversion.of(
        [
            *margins("header"),
            native.to_markdown(package.repacked(), ".docx").replace(INDENT, "  "),
            *figures,
            *margins("footer"),
        ],
        losses,
    )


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


def convert_rtf(data: bytes) -> Conversion:
    # xberg keeps deleted text but drops hidden text, so one is passed off as the other.
    data = re.sub(rb"\\\\|\\deleted(?![a-z])", lambda word: word[0].replace(b"deleted", b"v"), data)
    data = re.sub(rb"(?<!\\)\\super (?=\d)", rb"\g<0>^", data)  # or 10 cubed would read 103
    # The file spells each list item's label, which xberg would count wrongly. It becomes text.
    data, labelled = _RTF_LABEL.subn(rb"\g<look>{\g<label>}", data)
    if labelled:
        data = re.sub(rb"(?<!\\)\\(?:ls|ilvl)\d+(?=[\\{} \r\n])", rb"\\ltrch", data)
    lost = PICTURES if re.search(rb"(?<!\\)\\pict\b", data) else None
    return Conversion(native.to_markdown(data, ".rtf"), reason=lost)
