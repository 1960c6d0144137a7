"""Word's styles, and each run of text as it is shown with them."""

import re

from lxml import etree

from cagserver.documents.formats import native
from cagserver.documents.formats.package import Element, attribute, remove, tag_of
from cagserver.documents.formats.raised import shift_by, shifted
from cagserver.documents.formats.symbol_fonts import in_font


class Styles:
    def __init__(self, styles: list[Element]) -> None:
        by_id = {attribute(style, "styleId"): style for style in styles}
        self._chains = {name: [style] for name, style in by_id.items()}
        for chain in self._chains.values():
            # Styles may be based on each other.
            while (base := by_id.get(value(chain[-1], "basedOn"))) not in (None, *chain):
                chain.append(base)
        self._looks = {
            name: {tag: each for style in chain[::-1] for tag, each in _own_look(style).items()}
            for name, chain in self._chains.items()
        }

    def of_paragraph(self, paragraph: Element, path: str) -> str:
        """Its own value, or else that of its style."""
        owners = (paragraph, *self._chains.get(value(paragraph, "pPr/pStyle"), ()))
        return next(filter(None, (value(owner, path) for owner in owners)), "")

    def write_into(self, root: Element) -> None:
        """Leaves in each run only what a reader sees, in a form that xberg does not misread."""
        hidden = []
        for run in list(root.iter("{*}r")):
            look = self._looks.get(value(run, "rPr/rStyle"), {}) | _own_look(run)
            shift = _shift(look)  # a paragraph that is raised as a whole is no mark
            paragraph = next(run.iterancestors("{*}p"), run)
            look = self._looks.get(value(paragraph, "pPr/pStyle"), {}) | look
            if _is_on(look.get("vanish")):
                hidden.append(run)
                continue
            font = attribute(look["rFonts"], "ascii") if "rFonts" in look else ""
            for piece in list(run):
                _spell(piece, font, shift)
            _set_strike(run, _is_on(look.get("strike")) or _is_on(look.get("dstrike")))
        remove(root, hidden)
        etree.strip_elements(root, "{*}vertAlign")


def value(element: Element, path: str, default: str = "") -> str:
    found = element.find("{*}" + path.replace("/", "/{*}"))
    return default if found is None else attribute(found, "val", default)


def new_run(beside: Element, text: str) -> Element:
    run = etree.Element(tag_like(beside, "r"))
    keep_space = {"{http://www.w3.org/XML/1998/namespace}space": "preserve"}
    etree.SubElement(run, tag_like(beside, "t"), keep_space).text = text
    return run


def _own_look(owner: Element) -> dict[str, Element]:
    return {tag_of(each): each for each in owner.iterfind("{*}rPr/*")}


def _is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")


def _shift(look: dict[str, Element]) -> str:
    if "vertAlign" in look:
        return shift_by(attribute(look["vertAlign"], "val"))
    # In half-points. Less than three points only lines text up with something.
    height = attribute(look["position"], "val") if "position" in look else ""
    return shift_by(height) if re.fullmatch(r"-?(?:[6-9]|\d\d)", height) else ""


def _set_strike(run: Element, is_struck: bool) -> None:
    for own in run.findall("{*}rPr/{*}strike"):
        own.getparent().remove(own)
    if is_struck:
        if run.find("{*}rPr") is None:
            run.insert(0, etree.Element(tag_like(run, "rPr")))
        etree.SubElement(run.find("{*}rPr"), tag_like(run, "strike"))


def _spell(piece: Element, font: str, shift: str) -> None:
    match tag_of(piece):
        case "t":
            text = piece.text or ""
        case "noBreakHyphen":
            text = "‑"
        case "sym":
            font, text = attribute(piece, "font"), chr(int(attribute(piece, "char", "20"), 16))
        case "br" | "cr" | "ptab" if _parts_text(piece):
            piece.tag = tag_like(piece, "br")
            piece.attrib.clear()
            return
        case "fldChar" if shown := _form_value(piece):
            piece.getparent().addprevious(new_run(piece, shown))
            return
        case _:
            return
    piece.tag = tag_like(piece, "t")
    piece.text = shifted(native.composed(in_font(text, font)), shift)


def _form_value(field: Element) -> str:
    """A check box and a drop-down list store their state, and no text."""
    if (box := field.find("{*}ffData/{*}checkBox")) is not None:
        state = [*box.iterfind("{*}checked"), box.find("{*}default")][0]
        return "☒" if _is_on(state) else "☐"
    entries = field.iterfind("{*}ffData/{*}ddList/{*}listEntry")
    chosen = value(field, "ffData/ddList/result") or value(field, "ffData/ddList/default", "0")
    return next((attribute(each, "val") for n, each in enumerate(entries) if str(n) == chosen), "")


def _parts_text(piece: Element) -> bool:
    """xberg joins the numbers on either side of any break but a plain one."""
    if tag_of(piece) == "br" and not piece.attrib:
        return False
    order = list(next(piece.iterancestors("{*}p"), piece).iter("{*}t", piece.tag))
    return piece not in (order[0], order[-1])


def tag_like(element: Element, name: str) -> str:
    return str(element.tag).removesuffix(tag_of(element)) + name
