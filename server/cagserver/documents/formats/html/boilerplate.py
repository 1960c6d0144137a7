"""Removes what a site repeats around its pages: menus, widgets and credits.

Names and places only say where to look. There each line is judged by itself,
so a price in a sidebar or a phone number in a footer stays.
"""

import re
from collections.abc import Iterator
from itertools import groupby, islice, zip_longest

from selectolax.lexbor import LexborHTMLParser, LexborNode

from cagserver.documents.formats.html.lines import (
    Kind,
    Line,
    is_data_table,
    lines_of,
    select,
    text_in,
)
from cagserver.documents.formats.html.nodes import (
    DEEPEST,
    ancestors,
    attribute,
    children,
    remove,
    text_of,
)
from cagserver.documents.formats.html.roles import is_sidebar, role_of

# A site's name may be an h1 too, but is then a link.
_OWN_HEADING = "h1:not(a *, :has(a[href]:not([href*='#'])))"
_MENU_CAPTION = re.compile(
    r"\b(?:contents?|topics|categories|tags|archives?|menu|navigation|pages?|sections?|articles"
    r"|posts|related|recent|popular|also|links|more|share|follow|inhalt|themen|sommaire|índice)\b",
    re.I,
)
_OWN_ENTRY = "[aria-current], .current, .active, .selected, a[href^='#']"
"""A menu marks the page that it stands on, or leads to its parts."""
_MOST_LINKS_IN_FACT_BOX = 10


def remove_boilerplate(page: LexborHTMLParser, body: LexborNode, own_names: list[str]) -> bool:
    """`own_names` are the parts of the page's <title>, which need not be read twice.

    Returns whether links went from a sidebar that nothing showed to be a menu.
    """
    content = _content(body)
    heading = (content or body).css_first(f"{_OWN_HEADING}:not(nav *)")
    if not (content or heading):  # a <nav> that is never closed holds the whole page
        heading = body.css_first(_OWN_HEADING)
    article = (content or body).css_first("article")
    margins = _Margins(page, [content, heading, article], own_names)
    if not (heading and margins.says_nothing(_beside(heading, content or body, before=False))):
        margins.search(body, in_text=False)
    if content:
        margins.thin(_beside(content, body, before=True))
        if content.tag != "article":  # its downloads may follow it
            margins.thin(_beside(content, body, before=False))
    # Whatever their names, links above the page's first heading are a menu.
    first = (content or body).css_first(f"h2, {_OWN_HEADING}")
    if heading and first and first.mem_id == heading.mem_id:
        margins.thin(_beside(heading, body, before=True))
    elif content and article and len(content.css("article")) == 1 and _is_most_of(article, content):
        margins.thin(_beside(article, body, before=True))
    return margins.is_in_doubt


def _content(body: LexborNode) -> LexborNode | None:
    """The element that the page calls its main part, if it has just one."""
    for selector in ("[role=main]", "main", "article:has(h1)"):
        found = body.css(selector)
        if len(found) == 1 and text_of(found[0]):
            return found[0]
    return None


def _is_most_of(part: LexborNode, whole: LexborNode) -> bool:
    size = len(part.text(strip=True))
    return not size or 2 * size > len(whole.text(strip=True))


def _beside(node: LexborNode, within: LexborNode, *, before: bool) -> list[LexborNode]:
    """All that stands before it, or all after it, in reading order."""
    found = []
    for level in (node, *ancestors(node)):
        sibling: LexborNode | None = level
        if level.mem_id == within.mem_id:
            break
        while sibling and (sibling := sibling.prev if before else sibling.next):
            found.append(sibling)
    return found[::-1] if before else found


class _Margins:
    def __init__(
        self, page: LexborHTMLParser, centres: list[LexborNode | None], own_names: list[str]
    ) -> None:
        # What wraps the content is often named for what stands beside it: "has-sidebar".
        self._wrappers = {
            wrapper.mem_id for node in filter(None, centres) for wrapper in (node, *ancestors(node))
        }
        self._own_names = own_names
        self._empty_menu = page.create_node("nav")
        self.is_in_doubt = False

    def says_nothing(self, nodes: list[LexborNode]) -> bool:
        """Then its links are what the page is for, however they are marked up."""
        return all(
            line.kind != Kind.STATEMENT for line in lines_of(nodes, self._own_names, in_menu=False)
        )

    def search(
        self, parent: LexborNode, *, in_text: bool, in_margin: bool = False, depth: int = 0
    ) -> None:
        """Finds the widgets and margins below `parent`, by their tags, roles and names."""
        for node in children(parent) if depth < DEEPEST else ():
            role = "" if node.mem_id in self._wrappers else role_of(node, in_text)
            if role == "widget":
                remove([node])
            elif role == "menu":
                self._thin_menu(node)
            elif node.tag not in ("p", "li", "pre") and not is_data_table(node):
                is_text = node.tag in ("article", "main") or attribute(node, "role") == "main"
                within = in_margin or bool(role)
                self.search(node, in_text=in_text or is_text, in_margin=within, depth=depth + 1)
                if role and not in_margin:  # the outermost is thinned with all that is in it
                    self.thin([node])

    def _thin_menu(self, node: LexborNode) -> None:
        """Only statements stay, each with the line that introduces it."""
        lines = list(lines_of([node], self._own_names, in_menu=True))
        if all(line.kind != Kind.STATEMENT for line in lines):
            # The empty menu stays, so that a caption above it is known for what it is.
            node.replace_with(self._empty_menu)
            return
        for line, below in zip_longest(lines, lines[1:]):
            introduces = line.kind != Kind.LINKS and below and below.kind == Kind.STATEMENT
            if line.kind == Kind.NOISE or not (line.kind == Kind.STATEMENT or introduces):
                remove(line.nodes)

    def thin(self, nodes: list[LexborNode]) -> None:
        """Removes links that stand alone, the captions above them, and credits."""
        lines = lines_of(nodes, self._own_names, in_menu=False)
        above_links = above_text = False
        for line in reversed(list(self._with_values(lines))):
            if line.kind == Kind.LINKS or (line.kind == Kind.CAPTION and above_links):
                remove(line.nodes)
                above_links, above_text = True, False
            elif line.kind == Kind.NOISE or (line.kind == Kind.BUTTON and not above_text):
                remove(line.nodes)
            else:
                above_links, above_text = False, True

    def _with_values(self, lines: Iterator[Line]) -> Iterator[Line]:
        above = None
        for kind, group in groupby(lines, lambda line: line.kind):
            run = list(group)
            if kind == Kind.LINKS:
                run = self._judged(run, above)
            yield from run
            above = run[-1]

    def _judged(self, run: list[Line], above: Line | None) -> list[Line]:
        """Links after a colon, or under a label such as "Owner", complete a statement."""
        links = [link for line in run for node in line.nodes for link in select(node, "a[href]")]
        if not links:
            return run
        label = text_in(above.nodes) if above else ""
        is_label = above is not None and above.kind in (Kind.PHRASE, Kind.CAPTION)
        is_menu = attribute(links[-1], "href").startswith("#") or (
            is_label and _MENU_CAPTION.search(label)
        )
        sidebar = None if is_menu else self._sidebar_of(links[0])
        is_fact_box = sidebar and len(sidebar.css("a[href]")) <= _MOST_LINKS_IN_FACT_BOX
        if label.endswith((":", "：")) or (is_label and (len(links) == 1 or is_fact_box)):
            return [line._replace(kind=Kind.STATEMENT) for line in run]
        if sidebar and len(links) > 1 and not sidebar.css_first(_OWN_ENTRY):
            self.is_in_doubt = True
        return run

    def _sidebar_of(self, link: LexborNode) -> LexborNode | None:
        around = (n for n in islice(ancestors(link), DEEPEST) if n.mem_id not in self._wrappers)
        return [None, *filter(is_sidebar, around)][-1]
