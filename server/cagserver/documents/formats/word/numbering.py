"""Writes Word's automatic numbers into the text, so that "clause 4.2" can be found and cited.

xberg drops the numbers of headings and restarts each list after any other paragraph.
"""

import re

from cagserver.documents.formats.numerals import spell
from cagserver.documents.formats.package import Element, attribute
from cagserver.documents.formats.word.runs import Styles, new_run, value

INDENT = "\u2063"  # stands for one level of a list, as xberg would trim spaces


class Numbering:
    def __init__(self, definitions: Element, styles: Styles) -> None:
        self._lists = {attribute(e, "numId"): e for e in definitions.iterfind("{*}num")}
        self._outlines = {
            attribute(e, "abstractNumId"): e for e in definitions.iterfind("{*}abstractNum")
        }
        self._by_list_style = {value(e, "styleLink"): key for key, e in self._outlines.items()}
        self._styles = styles
        self._counts: dict[str, dict[int, int]] = {}  # by outline, then by level
        self._restarted: set[tuple[str, int]] = set()

    def write_into(self, document: Element) -> None:
        for paragraph in document.iter("{*}p"):
            if label := self._next_label(paragraph):
                paragraph.find("{*}pPr").addnext(new_run(paragraph, f"{label} "))

    def _next_label(self, paragraph: Element) -> str:
        list_id = self._styles.of_paragraph(paragraph, "pPr/numPr/numId")
        if list_id not in self._lists:
            return ""
        instance = self._lists[list_id]
        outline = value(instance, "abstractNumId")
        if style := value(self._outlines.get(outline, instance), "numStyleLink"):
            outline = self._by_list_style.get(style, outline)  # which alone has the levels
        levels = {
            int(attribute(level, "ilvl")): level
            for owner in (self._outlines.get(outline, instance), instance)
            for level in owner.iter("{*}lvl")
        }
        depth = int(self._styles.of_paragraph(paragraph, "pPr/numPr/ilvl") or 0)
        if depth not in levels:
            return ""
        counts = {d: n for d, n in self._counts.get(outline, {}).items() if d <= depth}
        for above in levels.keys() & range(depth + 1):
            counts.setdefault(above, int(value(levels[above], "start", "1")) - (above == depth))
        counts[depth] += 1
        for override in instance.iterfind("{*}lvlOverride"):
            start = value(override, "startOverride")
            is_ours = start and attribute(override, "ilvl") == str(depth)
            if is_ours and (list_id, depth) not in self._restarted:
                self._restarted.add((list_id, depth))
                counts[depth] = int(start)
        self._counts[outline] = counts
        if value(levels[depth], "numFmt") == "bullet":
            return INDENT * depth + "-"
        legal = levels[depth].find("{*}isLgl") is not None
        numbers = {
            f"%{d + 1}": spell(count, "decimal" if legal else value(levels[d], "numFmt"))
            for d, count in counts.items()
            if d in levels
        }
        template = value(levels[depth], "lvlText")
        return re.sub(r"%\d", lambda slot: numbers.get(slot[0], ""), template).strip()
