"""What an element's tag, role and names say that it is for."""

import re
from typing import Literal

from selectolax.lexbor import LexborNode

from cagserver.documents.formats.html.lines import FACT, OUTWARD, WORD
from cagserver.documents.formats.html.nodes import (
    ancestors,
    attribute,
    link_share,
    names,
)

_CONTROLS = "button, input, [role=button]"
_NAVIGATION_ROLES = ("navigation", "menu", "menubar", "toolbar", "doc-toc")
_NAVIGATION_NAME = re.compile(
    r"\b(?:\w{0,6}nav|navbar|navigation|toc|table-of-contents|pagination|pager"
    r"|prev-next|indextable|genindex|modindex)\b"
)
_MARGIN_NAME = re.compile(
    r"masthead|top-?bar|\b(?:relatives|related-articles|recent-articles|article-share)\b"
    r"|\b(?:share|sharing|social)(?:-(?:buttons|links|icons|share|bar)\b|(?![\w-]))"
    r"|(?<![\w-])(?:(?:site|page|main|global|doc|docs)-)?footer(?![\w-])"
)
_SIDEBAR_NAME = re.compile(r"side-?bar")
_SHORTCUT_NAME = re.compile(
    r"\b(?:(?:back|return|scroll)-to-top|edit-(?:link|page|this|on)|view-this-page"
    r"|copy-?(?:btn|button|code)|clipboard|theme-(?:toggle|switch\w*))\b"
)
_WIDGET_NAME = re.compile(
    r"\b(?:article-votes|comment-(?:overview|sorter|form)|(?:search|keyboard)-(?:modal|dialog)"
    r"|cookies?-?(?:banner|consent|bar|law)|consent-banner|onetrust)\b"
)
_FORM_NAME = re.compile(r"\b(?:search|feedback|helpful|article-subscribe)\b")
_LONGEST_WIDGET = 60  # words


def role_of(node: LexborNode, in_text: bool) -> Literal["widget", "menu", "margin", ""]:
    if not node.attrs and node.tag not in ("nav", "search", "aside", "footer"):
        return ""
    name, role = names(node), attribute(node, "role")
    is_shortcut = _SHORTCUT_NAME.search(name) and link_share(node) == 1
    if (is_shortcut or _WIDGET_NAME.search(name)) and _is_widget(node):
        return "widget"
    if "search" in (node.tag, role) and _is_widget(node):
        return "menu"
    if node.tag == "nav" or role in _NAVIGATION_ROLES or "breadcrumb" in name:
        leads_nowhere = node.css_first("li, summary") and not node.css_first(f"a, {_CONTROLS}")
        return "" if leads_nowhere or _lists_other_sites(node) else "menu"
    if _NAVIGATION_NAME.search(name) and not _lists_other_sites(node):
        return "menu" if link_share(node) >= 0.9 else "margin"
    # "Header" may be a card's, and "menu" the canteen's. A site's are known by their place.
    is_margin = (
        role in ("banner", "contentinfo")
        or (node.tag == "footer" and not _is_citation(node))
        or _MARGIN_NAME.search(name)
        or (_FORM_NAME.search(name) and node.css_first(_CONTROLS) and _is_widget(node))
    )
    is_aside = _SIDEBAR_NAME.search(name) or (node.tag == "aside" and not in_text)
    return "margin" if is_margin or (is_aside and not _lists_other_sites(node)) else ""


def is_sidebar(node: LexborNode) -> bool:
    return node.tag == "aside" or bool(_SIDEBAR_NAME.search(names(node)))


def _lists_other_sites(node: LexborNode) -> bool:
    """Such as suppliers or tools. A site's menu leads to its own pages."""
    if node.css_first(f"a[href]:not({OUTWARD})"):
        return False
    return len({attribute(link, "href").split("/")[2] for link in node.css(OUTWARD)}) > 1


def _is_citation(footer: LexborNode) -> bool:
    return next(ancestors(footer)).tag in ("blockquote", "figure")


def _is_widget(node: LexborNode) -> bool:
    """It is there to be operated, and says little."""
    text = node.text(separator=" ")
    is_operated = link_share(node) == 1 or node.css_first(_CONTROLS)
    says_much = len(WORD.findall(text)) > _LONGEST_WIDGET or node.css_first("pre, code, h1")
    return bool(is_operated) and not (says_much or FACT.search(text))
