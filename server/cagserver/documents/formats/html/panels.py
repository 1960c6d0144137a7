"""Removes what is hidden for good. What a click reveals stays, and a tab's label moves onto it."""

import re
from collections.abc import Iterator
from itertools import islice
from urllib.parse import unquote

from selectolax.lexbor import LexborHTMLParser, LexborNode

from cagserver.documents.formats.html.nodes import (
    DEEPEST,
    HEADINGS,
    ancestors,
    attribute,
    children,
    following,
    names,
    previous,
    remove,
    text_of,
)

_POINTERS = (
    *("aria-controls", "data-target", "data-bs-target", "data-tab", "data-tab-target"),
    *("data-tabs-target", "popovertarget", "commandfor"),
)
_SCRIPTED_LINK = "a[href^='#']:is([class], [role], [data-toggle], [data-bs-toggle])"
_CONTROLS = ", ".join([_SCRIPTED_LINK, "[onclick]", *(f"[{name}]" for name in _POINTERS)])
_QUOTED_ID = re.compile(r"""["']#?([\w-]+)["']""")
_TOGGLES = ", ".join(
    [
        *("[aria-expanded]", "[data-toggle]", "[data-bs-toggle]"),
        *(f"[onclick*={word} i]" for word in ("this", "toggle", "show", "open", "expand", "more")),
    ]
)
_TOGGLE_NAME = re.compile(r"accordion|collapsible|toggle|trigger|question|expand-control|faq-q")
_FOLDED_NAME = re.compile(
    r"\btabs?-?(?:pane|content|item|body)|accordion|collaps|(?<![\w-])answer\b|spoiler|carousel-item"
    r"|(?:expand|toggle|dropdown|faq)\w*-(?:content|body|panel|answer)"
)
_BAR_NAME = re.compile(r"\b(?:tabs?|tabbed|tablist|pills)\b")
_PANEL_NAME = re.compile(r"\b(?:tab(?!le)|pane|blocks\b|switcher)")
_LONGEST_LABEL = 80
_MOST_TABS = 100


def remove_hidden(page: LexborHTMLParser, hidden: list[LexborNode], scripts: str) -> None:
    unseen = {node.mem_id for node in hidden}
    tabs = _Tabs(page, unseen)
    tabs.label_all()
    if not hidden:
        return
    targets = {
        target
        for control in page.css(_CONTROLS)
        if control.mem_id not in unseen
        for target in _targets(control)
    }
    if "click" in scripts or page.css_first("[onclick]"):
        targets.update(_QUOTED_ID.findall(scripts))
    remove(
        node
        for node in hidden
        if node.mem_id not in tabs.panels
        and node.id not in targets
        and not _awaits_script(node, page)
        and (tabs.is_left_over(node) or not _unfolds(node))
    )


def _targets(control: LexborNode) -> list[str]:
    """The ids that a click on it may show."""
    link = attribute(control, "href")
    return [
        *(name.lstrip("#") for key in _POINTERS for name in attribute(control, key).split()),
        *([unquote(link.partition("#")[2])] if "#" in link else []),
        *_QUOTED_ID.findall(attribute(control, "onclick") + link),
    ]


def _unfolds(node: LexborNode) -> bool:
    """Whether it looks like a part that a script shows, by itself or by what stands before it."""
    if attribute(node, "role") == "tabpanel" or "x-show" in node.attrs:
        return True
    if _FOLDED_NAME.search(names(node)):
        return True
    if (before := previous(node)) is None:
        return False
    if toggle := before.css_first(_TOGGLES):
        is_for_another = any(attribute(toggle, name) for name in _POINTERS)
        return not is_for_another and len(text_of(before)) <= len(text_of(toggle)) + 3
    return bool(_TOGGLE_NAME.search(names(before))) and len(before.css("p, div")) < 3


def _awaits_script(node: LexborNode, page: LexborHTMLParser) -> bool:
    """React sends late parts hidden, and some sites hide all content until they have started."""
    is_all = node.css_first("main") is not None and len(page.css("main")) == 1
    return is_all or attribute(node, "id").startswith("S:")


def _caption(page: LexborHTMLParser, label: str) -> LexborNode:
    """With a colon, which also keeps it in one passage with what follows."""
    caption = page.create_node("p")
    caption.insert_child(label if label.endswith((":", "：", "?")) else f"{label}:")
    return caption


def _put_label(page: LexborHTMLParser, panel: LexborNode, label: str) -> None:
    if label and panel.first_child is not None:
        panel.first_child.insert_before(_caption(page, label))


class _Tabs:
    def __init__(self, page: LexborHTMLParser, unseen: set[int]) -> None:
        self._page = page
        self._unseen = unseen
        self._by_id: dict[str, list[LexborNode]] = {}
        for node in page.css("[id]"):
            self._by_id.setdefault(node.id or "", []).append(node)
        self._by_label = {
            attribute(panel, "aria-labelledby"): panel for panel in page.css("[role=tabpanel]")
        }
        self._groups: set[int] = set()
        self.panels: set[int] = set()

    def is_left_over(self, node: LexborNode) -> bool:
        """Whether it stands among panels, with no tab of its own."""
        return node.parent is not None and node.parent.mem_id in self._groups

    def label_all(self) -> None:
        page = self._page
        for bar in page.css(":is([role=tablist], [class*=tab i], [class*=pills], [id*=tab i])"):
            is_bar = attribute(bar, "role") == "tablist" or _BAR_NAME.search(names(bar))
            if is_bar and not any(islice(ancestors(bar), DEEPEST, DEEPEST + 1)):
                opening = next((child for child in bar.iter() if child.is_element_node), bar)
                self._label(opening if opening.tag == "ul" else bar)
        # These labels stand before their panels already.
        for label in page.css("input[type=radio] + label:has(+ div)"):
            if _BAR_NAME.search(f"{names(label)} {names(next(ancestors(label)))}"):
                label.replace_with(_caption(page, text_of(label)))
        # A script makes tabs of these.
        for panel in page.css("div:is([data-label], [data-title], [role=tabpanel][aria-label])"):
            is_panel = attribute(panel, "role") == "tabpanel" or _PANEL_NAME.search(names(panel))
            if is_panel and panel.mem_id not in self.panels:
                labels = (
                    attribute(panel, key) for key in ("data-label", "data-title", "aria-label")
                )
                _put_label(page, panel, next(filter(None, labels), ""))

    def _label(self, bar: LexborNode) -> None:
        tabs = _tabs_in(bar)
        panels = [panel for tab in tabs if (panel := self._panel_of(tab))]
        if len({panel.mem_id for panel in panels}) != len(tabs):
            panels = next((row for row in _rows_after(bar) if _are_panels(row, len(tabs))), [])
        if not panels or any(panel.mem_id in self.panels for panel in panels):
            return
        # Some pages hide all their tabs until a script has run.
        has_shown_tab = any(tab.mem_id not in self._unseen for tab in tabs)
        for tab, panel in zip(tabs, panels, strict=True):
            self._groups.add(next(ancestors(panel)).mem_id)
            if has_shown_tab and tab.mem_id in self._unseen:
                continue
            self.panels.add(panel.mem_id)
            if panel.first_child is not None:
                _put_label(self._page, panel, text_of(tab))
                remove([tab])

    def _panel_of(self, tab: LexborNode) -> LexborNode | None:
        for control in tab.css("*"):
            for target in filter(None, _targets(control)):
                # A pasted group of tabs repeats its ids. Then only their order tells.
                found = self._by_id.get(target, [])
                if len(found) == 1 and found[0].tag in ("div", "section", "article", "li", "pre"):
                    return found[0]
            if control.id and control.id in self._by_label and len(self._by_id[control.id]) == 1:
                return self._by_label[control.id]
        return None


def _tabs_in(bar: LexborNode) -> list[LexborNode]:
    """Its children, if they are all labels, and none leads to another page."""
    leaves_page = "a[href]:not([href*='#'], [href^=javascript], [role=tab])"
    if bar.css_first(f"table, pre, li li, [role=tabpanel], .tab-pane, {leaves_page}"):
        return []
    # The list of tabs may have a wrapper inside it.
    tabs = bar.css("[role=tab]") if attribute(bar, "role") == "tablist" else []
    if len(tabs) <= len(children(bar)):
        tabs = children(bar)
    tabs = [tab for tab in tabs[:_MOST_TABS] if text_of(tab)]
    are_labels = all(
        len(text_of(tab)) <= _LONGEST_LABEL and (tab.css_first("[role=tab]") or not tab.css("p"))
        for tab in tabs
    )
    return tabs if len(tabs) > 1 and are_labels else []


def _rows_after(bar: LexborNode) -> Iterator[list[LexborNode]]:
    """Where panels may stand: beside the bar or its wrapper, or in a wrapper of their own."""
    for node in [bar, *islice(ancestors(bar), 2)]:
        if row := list(islice(following(node), _MOST_TABS)):
            yield [panel for panel in row if attribute(panel, "role") == "tabpanel"]
            for _ in range(3):
                yield row
                row = children(row[0]) if row else []
            return


def _are_panels(row: list[LexborNode], count: int) -> bool:
    if not row or len(row) != count:
        return False
    in_wrapper = _PANEL_NAME.search(names(next(ancestors(row[0]))))
    return all(
        attribute(node, "role") == "tabpanel"
        or _PANEL_NAME.search(names(node))
        or (in_wrapper and node.tag not in ("p", *HEADINGS))
        for node in row
    )
