"""PowerPoint. xberg splits words between runs, shows hidden slides and misplaces notes."""

from collections import Counter
from collections.abc import Iterator

from cagserver.documents.conversion import Conversion, listed, pictures_on
from cagserver.documents.formats import drawings
from cagserver.documents.formats.numerals import spell
from cagserver.documents.formats.package import Element, Package, attribute, remove, tag_of
from cagserver.documents.formats.titles import titled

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
        text = "\n\n".join(filter(None, _blocks(package, part)))
        if slide.find(".//{*}blip") is not None:
            pictures.append(number)
        if slide.find(".//{*}oleObj") is not None:
            embedded.append(number)
        pages.append("\n\n".join([text, *_notes(package, part)]))
    losses = [pictures_on("slide", pictures)]
    if embedded:
        losses.append(f"the embedded object on {listed('slide', embedded)} was not read")
    return titled(Conversion.of_pages(pages, losses), package.title())


def _role(shape: Element) -> str:
    placeholder = shape.find("{*}nvSpPr/{*}nvPr/{*}ph")
    return "" if placeholder is None else placeholder.get("type", "body")


def _is_title(shape: Element) -> bool:
    return _role(shape) in ("title", "ctrTitle")


def _blocks(package: Package, part: str) -> Iterator[str]:
    related = package.related(part)
    shapes = package.xml(part).iter("{*}sp", "{*}tbl", "{*}chart", "{*}relIds")
    for shape in sorted(shapes, key=_is_title, reverse=True):
        if tag_of(shape) == "tbl":
            yield drawings.table_text(shape)
        elif tag_of(shape) != "sp":
            yield drawings.figure_text(
                package, related[attribute(shape, "id") or attribute(shape, "dm")]
            )
        elif _is_title(shape):
            title = drawings.body_text(shape)
            yield title and f"## {title}"
        elif _role(shape) != "sldNum":
            yield "\n".join(_lines(shape))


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
