"""The numbers of OpenDocument's headings and list items, which the file does not spell out."""

from collections import defaultdict

from cagserver.documents.formats.numerals import LETTER_STYLES, spell
from cagserver.documents.formats.package import Element, attribute


class Outline:
    """Must be asked in reading order."""

    def __init__(self, parts: list[Element]) -> None:
        self._levels: defaultdict[str, dict[int, Element]] = defaultdict(dict)
        self._of_headings = "Outline"
        for part in parts:
            for style in part.iter("{*}outline-style"):
                self._of_headings = attribute(style, "name")
            for level in part.iter("{*}list-level-style-number", "{*}outline-level-style"):
                depth = int(attribute(level, "level", "1"))
                self._levels[attribute(level.getparent(), "name")][depth] = level
        self._counts: dict[str, dict[int, int]] = {}  # by style, then by depth

    def begin(self, outermost_list: Element) -> None:
        continues = attribute(outermost_list, "continue-numbering") == "true"
        if not (continues or attribute(outermost_list, "continue-list")):
            self._counts.pop(attribute(outermost_list, "style-name"), None)

    def heading_label(self, heading: Element) -> str:
        if attribute(heading, "is-list-header") == "true":
            return ""
        depth = int(attribute(heading, "outline-level", "1"))
        return self._next_label(self._of_headings, depth, heading)

    def item_label(self, item: Element) -> str:
        """Empty for a bullet."""
        lists = list(item.iterancestors("{*}list"))
        return self._next_label(attribute(lists[-1], "style-name"), len(lists), item)

    def _next_label(self, style: str, depth: int, element: Element) -> str:
        levels = self._levels[style]
        counts = {d: count for d, count in self._counts.get(style, {}).items() if d <= depth}
        self._counts[style] = counts
        if depth not in levels or not attribute(levels[depth], "num-format"):
            return ""
        for above in levels.keys() & range(depth + 1):
            first = int(attribute(levels[above], "start-value", "1"))
            counts.setdefault(above, first - (above == depth))
        counts[depth] = int(attribute(element, "start-value") or counts[depth] + 1)
        shown = int(attribute(levels[depth], "display-levels", "1"))
        numbers = ".".join(
            spell(counts[d], LETTER_STYLES.get(attribute(levels[d], "num-format"), "decimal"))
            for d in sorted(counts)
            if d > depth - shown
        )
        prefix, suffix = (attribute(levels[depth], f"num-{end}") for end in ("prefix", "suffix"))
        return f"{prefix}{numbers}{suffix}".strip()
