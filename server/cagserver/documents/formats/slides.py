"""PowerPoint. xberg splits words between runs, shows hidden slides and misplaces notes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from cagserver.documents.conversion import Conversion, listed, pictures_on
from cagserver.documents.formats import drawings
from cagserver.documents.formats.boxes import Place, arranged
from cagserver.documents.formats.markdown import linked
from cagserver.documents.formats.numerals import spell
from cagserver.documents.formats.package import Element, Package, attribute, remove, tag_of
from cagserver.documents.formats.titles import titled

# A waterfall, a funnel or a tree map, whose data is not stored as other charts' is.
_NEW_CHART = ".//{http://schemas.microsoft.com/office/drawing/2014/chartex}chart"
_MARGINS = ("dt", "ftr")
_STYLES = {
    "alphaLc": "lowerLetter",
    "alphaUc": "upperLetter",
    "romanLc": "lowerRoman",
    "romanUc": "upperRoman",
}


def convert_slides(package: Package, main: str) -> Conversion:
    parts = package.related(main)
    pages, pictures, embedded = [], [], []
    for number, entry in enumerate(package.xml(main).iterfind("{*}sldIdLst/{*}sldId"), 1):
        part = next(parts[value] for key, value in entry.items() if key.endswith("}id"))
        slide = package.xml(part)
        if slide.get("show") in ("0", "false"):
            pages.append("")
            continue
        remove(slide, drawings.unseen(slide))
        _write_links(package, part)
        text = _slide_text(package, part)
        if slide.find(".//{*}blip") is not None:
            pictures.append(number)
        if slide.find(".//{*}oleObj") is not None or slide.find(_NEW_CHART) is not None:
            embedded.append(number)
        pages.append("\n\n".join([text, *_notes(package, part)]))
    losses = [pictures_on("slide", pictures)]
    if embedded:
        losses.append(f"the embedded object on {listed('slide', embedded)} was not read")
    return titled(Conversion.of_pages(pages, losses), package.title())


def _write_links(package: Package, part: str) -> None:
    addresses = {link.get("Id"): link.get("Target") for link in package.relationships(part)}

    def address_of(text: Element) -> str | None:
        link = text.getparent().find("{*}rPr/{*}hlinkClick")
        return None if link is None else addresses.get(attribute(link, "id"))

    for paragraph in package.xml(part).iter("{*}p"):
        for address, group in groupby(paragraph.iterfind("{*}r/{*}t"), address_of):
            texts = list(group)
            words = "".join(text.text or "" for text in texts)
            if linked(words, address) != words:
                texts[0].text = f"[{texts[0].text or ''}"
                texts[-1].text = f"{texts[-1].text or ''}]({address})"


def _placeholder(shape: Element) -> Element | None:
    return shape.find("*/{*}nvPr/{*}ph")


def _role(shape: Element) -> str:
    placeholder = _placeholder(shape)
    return "" if placeholder is None else placeholder.get("type", "body")


def _slide_text(package: Package, part: str) -> str:
    slide, related = package.xml(part), package.related(part)
    layouts = list(package.related(part, "/slideLayout").values())
    masters = [m for each in layouts for m in package.related(each, "/slideMaster").values()]
    patterns = [package.xml(each) for each in layouts + masters if each in package.names]
    titles: list[str] = []
    margins: list[str] = []

    def boxes(group: Element) -> Iterator[tuple[str, Place | None]]:
        for shape in group:
            if _role(shape) in ("title", "ctrTitle"):
                titles.extend(f"## {title}" for title in [drawings.body_text(shape)] if title)
            elif _role(shape) in _MARGINS:
                margins.append("\n".join(_lines(shape)))
            elif tag_of(shape) == "sp":
                if _role(shape) != "sldNum":
                    yield "\n".join(_lines(shape)), _place(shape, patterns)
            elif tag_of(shape) == "graphicFrame":
                yield "\n\n".join(_figures(package, related, shape)), _place(shape, patterns)
            elif tag_of(shape) == "grpSp":
                yield arranged(list(boxes(shape))), _place(shape, patterns)
            else:
                yield from boxes(shape)

    body = arranged(list(boxes(slide)))
    return "\n\n".join(filter(None, [*titles, body, *margins]))


def _place(shape: Element, patterns: list[Element]) -> Place | None:
    """A placeholder that nobody has moved stands where its layout, or else the master, has it."""
    shapes = [shape]
    if (own := _placeholder(shape)) is not None and patterns:
        index = own.get("idx", "0")
        marks = [mark for mark in patterns[0].iter("{*}ph") if mark.get("idx", "0") == index]
        marks += patterns[-1].iterfind(".//{*}ph[@type='body']")
        shapes += [mark.getparent().getparent().getparent() for mark in marks]
    for each in shapes:
        for frame in (*each.iterfind("{*}xfrm"), *each.iterfind("*/{*}xfrm")):
            with suppress(AttributeError, TypeError, ValueError):  # it is not stated in full
                corner, size = frame.find("{*}off"), frame.find("{*}ext")
                values = corner.get("x"), corner.get("y"), size.get("cx"), size.get("cy")
                return Place(*map(int, values))
    return None


def _figures(package: Package, related: dict[str, str], frame: Element) -> Iterator[str]:
    yield from map(drawings.table_text, frame.iter("{*}tbl"))
    for figure in frame.iter("{*}chart", "{*}relIds"):
        part = related[attribute(figure, "id") or attribute(figure, "dm")]
        yield drawings.figure_text(package, part)


def _lines(shape: Element) -> Iterator[str]:
    counts: Counter[int] = Counter()
    for paragraph in shape.iter("{*}p"):
        if not (text := drawings.paragraph_text(paragraph)):
            continue
        properties = paragraph.find("{*}pPr")
        level = 0 if properties is None else min(int(properties.get("lvl", 0)), 8)
        counts = Counter({depth: count for depth, count in counts.items() if depth <= level})
        numbering = paragraph.find("{*}pPr/{*}buAutoNum")
        counts[level] = 0 if numbering is None else counts[level] + 1
        if numbering is not None:
            text = f"{_label(numbering, counts[level])} {text}"
        elif paragraph.find("{*}pPr/{*}buNone") is None and (
            _role(shape) == "body" or paragraph.find("{*}pPr/{*}buChar") is not None
        ):
            text = f"- {text}"
        yield "  " * level + text


def _label(numbering: Element, count: int) -> str:
    """Its type is a name such as alphaLcParenBoth."""
    kind = numbering.get("type", "")
    number = spell(int(numbering.get("startAt", 1)) + count - 1, _STYLES.get(kind[:7], "decimal"))
    if kind.endswith("ParenBoth"):
        return f"({number})"
    return f"{number})" if kind.endswith("ParenR") else f"{number}."


def _notes(package: Package, part: str) -> Iterator[str]:
    for notes in package.related(part, "/notesSlide").values():
        for shape in package.xml(notes).iter("{*}sp"):
            if _role(shape) == "body" and (text := drawings.body_text(shape, "\n")):
                yield f"Notes: {text}"
