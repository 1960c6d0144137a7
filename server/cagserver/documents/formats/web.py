"""HTML and EPUB, less what a browser would not show."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from urllib.parse import unquote

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from cagserver.documents.conversion import PICTURES, Conversion, Unreadable
from cagserver.documents.formats import native
from cagserver.documents.formats.package import Package, resolve
from cagserver.documents.formats.text import decode

_NEVER_SHOWN = (
    "head, script, style, template, noscript, iframe, video, audio, "
    "input[type=hidden], [hidden]:not([hidden=until-found])"
)
_HIDES = re.compile(r"(?<![\w-])(display\s*:\s*none|visibility\s*:\s*hidden)", re.I)
_SHOWS = re.compile(r"(?<![\w-])(display\s*:\s*(?!none)\w|visibility\s*:\s*visible)", re.I)


def convert_html(
    source: Conversion, *, is_xml: bool = False, stylesheet: Callable[[str], str] = lambda _: ""
) -> Conversion:
    """`source` is the decoded markup. `stylesheet` gives the text behind a link."""
    is_xml = is_xml or source.text.startswith("<?xml")
    page = LexborHTMLParser(_from_xhtml(source.text) if is_xml else source.text)
    title = page.css_first("head > title")
    heading = "" if title is None or page.css_first("h1") else " ".join(title.text().split())
    _remove_unseen(page, stylesheet)
    # An SVG without words or a photograph in it is most often an icon.
    lost = PICTURES if page.css_first("img, canvas, svg :is(text, image, foreignObject)") else None
    page.strip_tags(["svg", "canvas"])
    text = _markdown(page)
    return Conversion.of([text and heading and f"# {heading}", text], [source.reason, lost])


def _remove_unseen(page: LexborHTMLParser, stylesheet: Callable[[str], str]) -> None:
    styles = [
        stylesheet(node.attributes.get("href") or "") if node.tag == "link" else node.text()
        for node in page.css("style:not([media=print]), link[rel=stylesheet]:not([media=print])")
    ]
    unseen = [*page.css(_NEVER_SHOWN), *_styled_away(page, "\n".join(styles))]
    for node in {node.mem_id: node for node in unseen}.values():
        if node.tag not in ("html", "body"):  # hidden only until a script has run
            node.decompose(recursive=False)


def _markdown(page: LexborHTMLParser) -> str:
    for picture in page.css("img"):
        picture.replace_with(f" {picture.attributes.get('alt') or ''} ")
    for table in page.css("table[border]"):  # or xberg may take it for layout, and merge its cells
        del table.attrs["border"]
    for link in page.css("a[href^='data:'], a[href^='javascript:'], a[href^='#']"):
        link.unwrap()
    if page.body is None or not page.body.text().strip():
        return ""
    for option in page.css("option, button, label"):
        option.insert_after(" ")
    markup = native.composed(f"<!doctype html><html>{page.body.html}</html>")
    text = native.to_markdown(markup.encode(), ".html")
    plain = page.body.text(separator=" ")
    if native.letters(plain) - native.letters(text):  # xberg drops what is nested too deep
        return "\n".join(filter(None, map(str.strip, plain.splitlines())))
    return text


def _styled_away(page: LexborHTMLParser, css: str) -> Iterable[LexborNode]:
    """What a rule hides on every screen and no rule shows. In doubt, text stays."""
    hidden = [node for node in page.css("[style]") if _HIDES.search(node.attrs["style"] or "")]
    shown = {
        node.mem_id for node in page.css("[style]") if _SHOWS.search(node.attrs["style"] or "")
    }
    by_rule: list[LexborNode] = []
    open_blocks: list[str] = []
    for text, brace in re.findall(r"([^{}]*)([{}]|\Z)", re.sub(r"/\*.*?\*/", "", css, flags=re.S)):
        if brace == "{":
            open_blocks.append(text.rpartition(";")[2].strip())
        elif open_blocks:
            selector = open_blocks.pop()
            with suppress(SelectolaxError):
                if _SHOWS.search(text):
                    shown.update(node.mem_id for node in page.css(selector))
                elif _HIDES.search(text) and not open_blocks:
                    by_rule += page.css(selector)
    return hidden + [node for node in by_rule if node.mem_id not in shown]


def convert_epub(package: Package) -> Conversion:
    index = package.xml("META-INF/container.xml").find(".//{*}rootfile").get("full-path")
    book = package.xml(index)
    files = {
        item.get("id"): resolve(index, unquote(item.get("href"))) for item in book.iter("{*}item")
    }
    chapters = dict.fromkeys(files[entry.get("idref")] for entry in book.iter("{*}itemref"))
    if "META-INF/encryption.xml" in package.names:
        locked = package.xml("META-INF/encryption.xml").iter("{*}CipherReference")
        if any(unquote(entry.get("URI")) in chapters for entry in locked):
            raise Unreadable("encrypted; use a copy without DRM")
    return Conversion.joined([_chapter(package, name) for name in chapters])


def _chapter(package: Package, name: str) -> Conversion:
    def stylesheet(link: str) -> str:
        part = resolve(name, unquote(link))
        return package.read(part).decode(errors="replace") if part in package.names else ""

    return convert_html(decode(package.read(name)), is_xml=True, stylesheet=stylesheet)


def _from_xhtml(markup: str) -> str:
    """An HTML parser takes `<script/>` for a start tag, and all that follows for its content."""
    return re.sub(r"<(?!br\b)(\w+)(\s[^<>]*)?/>", r"<\1\2></\1>", markup)
