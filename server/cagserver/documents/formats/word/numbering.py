"""Writes Word's automatic numbers into the text, so that "clause 4.2" can be found and cited.

xberg drops the numbers of headings and restarts each list after any other paragraph.
"""

import re

from lxml import etree

from cagserver.documents.formats.numerals import spell
from cagserver.documents.formats.package import Element, attribute

INDENT = "\u2063"  # stands for one level of a list, as xberg would trim spaces


def _value(element: Element, path: str, default: str = "") -> str:
    found = element.find("/".join(f"{{*}}{step}" for step in path.split("/")))
    return default if found is None else attribute(found, "val", default)


class Numbering:
    def __init__(self, definitions: Element, styles: list[Element]) -> None:
        self._lists = {attribute(e, "numId"): e for e in definitions.iterfind("{*}num")}
        self._outlines = {
            attribute(e, "abstractNumId"): e for e in definitions.iterfind("{*}abstractNum")
        }
        self._styles = {attribute(style, "styleId"): style for style in styles}
        self._counts: dict[str, dict[int, int]] = {}  # by outline, then by level
        self._restarted: set[tuple[str, int]] = set()

    def write_into(self, document: Element) -> None:
        for paragraph in document.iter("{*}p"):
            if label := self._next_label(paragraph):
                space = paragraph.tag.removesuffix("p")
                run = etree.Element(f"{space}r")
                keep_space = {"{http://www.w3.org/XML/1998/namespace}space": "preserve"}
                etree.SubElement(run, f"{space}t", keep_space).text = f"{label} "
                paragraph.find(f"{space}pPr").addnext(run)
        for owner in (document, *self._styles.values()):
            etree.strip_elements(owner, "{*}numPr")

    def _inherited(self, paragraph: Element, path: str) -> str:
        value, style = _value(paragraph, path), self._styles.get(_value(paragraph, "pPr/pStyle"))
        for _ in self._styles:  # bounded, as styles may be based on each other
            if value or style is None:
                break
            value, style = _value(style, path), self._styles.get(_value(style, "basedOn"))
        return value

    def _next_label(self, paragraph: Element) -> str:
        list_id = self._inherited(paragraph, "pPr/numPr/numId")
        if list_id not in self._lists:
            return ""
        instance = self._lists[list_id]
        outline = _value(instance, "abstractNumId")
        levels = {
            int(attribute(level, "ilvl")): level
            for owner in (self._outlines.get(outline, instance), instance)
            for level in owner.iter("{*}lvl")
        }
        depth = int(self._inherited(paragraph, "pPr/numPr/ilvl") or 0)
        if depth not in levels:
            return ""
        counts = {d: n for d, n in self._counts.get(outline, {}).items() if d <= depth}
        for above in levels.keys() & range(depth + 1):
            counts.setdefault(above, int(_value(levels[above], "start", "1")) - (above == depth))
        counts[depth] += 1
        for override in instance.iterfind("{*}lvlOverride"):
            start = _value(override, "startOverride")
            is_ours = start and attribute(override, "ilvl") == str(depth)
            if is_ours and (list_id, depth) not in self._restarted:
                self._restarted.add((list_id, depth))
                counts[depth] = int(start)
        self._counts[outline] = counts
        if _value(levels[depth], "numFmt") == "bullet":
            return INDENT * depth + "-"
        legal = levels[depth].find("{*}isLgl") is not None
        numbers = {
            f"%{d + 1}": spell(count, "decimal" if legal else _value(levels[d], "numFmt"))
            for d, count in counts.items()
            if d in levels
        }
        template = _value(levels[depth], "lvlText")
        return re.sub(r"%\d", lambda slot: numbers.get(slot[0], ""), template).strip()
