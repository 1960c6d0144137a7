"""HTML: what a reader sees, or can see with a click."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from selectolax.lexbor import LexborHTMLParser

from cagserver.documents.conversion import PICTURES, Conversion, Unreadable
from cagserver.documents.filetypes import ONLY_LINKS
from cagserver.documents.formats.html.boilerplate import remove_boilerplate
from cagserver.documents.formats.html.head import Head
from cagserver.documents.formats.html.nodes import ancestors, attribute, remove
from cagserver.documents.formats.html.panels import remove_hidden
from cagserver.documents.formats.html.styles import Styles
from cagserver.documents.formats.html.writer import write
from cagserver.documents.formats.markdown_blocks import blocks
from cagserver.documents.formats.titles import real_title, without_marks

_NEVER_SHOWN = ", ".join(
    [
        *("head", "title", "script", "style", "template", "noscript", "iframe", "video", "audio"),
        *("noframes", "datalist", "rp", "annotation-xml"),
        ".katex-mathml + .katex-html",  # the drawn twin of a formula
    ]
)
_LINE_NUMBERS = ".linenos, pre .lineno, .line-numbers-wrapper, .rouge-gutter, .lnt, .chroma .ln"
_SIDEBAR_LINKS = (
    "a list of links in its sidebar is left out as a menu; to keep it, put a label and a colon "
    "above it, and to end this note, put it in a <nav>"
)
_LONGEST_REDIRECT = 400
_MOST_ELEMENTS = 1_000_000


def convert_html(
    source: Conversion,
    *,
    is_xml: bool = False,
    of_site: bool = True,
    stylesheet: Callable[[str], str] = lambda _: "",
) -> Conversion:
    """`source` is the decoded markup. `stylesheet` gives the text behind a link.

    A mail or a book is not `of_site`: it has no menus, and its footer is its own.
    """
    page = _parsed(source.text, is_xml)
    head, styles = Head.of(page), Styles(page, _css(page, stylesheet))
    scripts = "\n".join(script.text() for script in page.css("script:not([type*=json])"))
    for name in page.css(":is(td, li) svg > title"):
        next(ancestors(name)).attrs["aria-label"] = name.text()
    remove(page.css(_NEVER_SHOWN))
    remove(node for node in page.css(_LINE_NUMBERS) if not re.search(r"[^\d\s]", node.text()))
    remove_hidden(page, styles.hidden(), scripts)
    if (body := page.body) is None:
        return Conversion()
    # An SVG without words or a photograph in it is most often an icon.
    drawings = page.css_first("canvas, svg :is(text, image, foreignObject)")
    remove(page.css("svg *, canvas"))
    has_text = bool(body.text().strip())
    lost_links = of_site and remove_boilerplate(page, body, head.title_parts)
    text, anchors = write(body, styles)
    lost = PICTURES if drawings or body.css_first("img") else None
    is_menu = has_text and not (text or lost)
    if of_site and (is_menu or (head.redirects and len(text) < _LONGEST_REDIRECT)):
        return Conversion(reason=ONLY_LINKS)
    losses = [source.reason, lost, _SIDEBAR_LINKS if lost_links else None]
    result = replace(Conversion.of([text], losses), url=head.url, anchors=anchors)
    return _under_title(result, head)


def _parsed(markup: str, is_xml: bool) -> LexborHTMLParser:
    elements = markup.count("<") - markup.count("</")
    if elements > _MOST_ELEMENTS:
        raise Unreadable(f"has {elements:,} elements, over {_MOST_ELEMENTS:,}; split it")
    if is_xml or markup.startswith("<?xml"):
        markup = _from_xhtml(markup)
    return LexborHTMLParser(unicodedata.normalize("NFC", markup))


def _css(page: LexborHTMLParser, stylesheet: Callable[[str], str]) -> str:
    return "\n".join(
        stylesheet(attribute(node, "href")) if node.tag == "link" else node.text()
        for node in page.css("style:not([media=print]), link[rel=stylesheet]:not([media=print])")
    )


def _under_title(page: Conversion, head: Head) -> Conversion:
    """A page that has no h1 gets its title as one, so that each of its passages names it."""
    found = list(islice((block for block in blocks(page.text) if block.level in (1, 2)), 10))
    headings = [without_marks(page.text[start + level : end]) for start, end, level in found]
    page = replace(page, title=head.title(headings))
    # The last part may be a fact, as in "Rates - 2026".
    *others, last = head.title_parts
    title = page.title if others and last == head.site_name else real_title(head.whole_title)
    opens_with_it = found and found[0].start == 0 and headings[0] == title
    if any(block.level == 1 for block in found) or opens_with_it or not (page.text and title):
        return page
    heading = f"# {title}\n\n"
    anchors = [(start + len(heading), fragment) for start, fragment in page.anchors]
    return replace(page, text=heading + page.text, anchors=anchors)


def _from_xhtml(markup: str) -> str:
    """An HTML parser takes `<script/>` for a start tag, and all that follows for its content."""
    return re.sub(r"<(?!br\b)(\w+)(\s[^<>]*)?/>", r"<\1\2></\1>", markup)
