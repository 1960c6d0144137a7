"""What the crawl needs of a page: its links, and whether it is the same as another."""

import codecs
import contextlib
import hashlib
import re
import time
from collections.abc import Mapping

from lxml import etree

from cagserver.documents.conversion import Unreadable
from cagserver.documents.formats.encodings import codec_for, decode

_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_LINKS = {"a": "href", "area": "href", "frame": "src", "iframe": "src"}
_UNSEEN = ("script", "style", "template")
_REFRESH = re.compile(r"""\s*\d(?:\.\d*)?\s*[;,]\s*(?:url\s*=\s*)?['"]?([^'"]+)""", re.I)
_OUTAGE = re.compile(
    r"\b(?:(?:under|undergoing|down for|scheduled) maintenance|maintenance mode|be right back"
    r"|back (?:soon|shortly)|temporarily unavailable"
    r"|wartungsarbeiten|en maintenance|en mantenimiento)\b",
    re.I,
)
_CHUNK_BYTES = 1 << 16
_MOST_CPU_SECONDS = 20
_SHORT_TEXT = 500
"""A longer page with a password field only has a sign-in box, beside what it is there to say."""


def self_describing(body: bytes, charset: str | None) -> bytes:
    """A saved page has no header, so one that names its encoding there becomes UTF-8 with a BOM."""
    if not charset or body.startswith(_BOMS):
        return body
    # Servers often name a legacy encoding by default, and legacy text is next to never valid UTF-8.
    for label in [charset] if body.isascii() else ["utf-8", charset]:
        with contextlib.suppress(LookupError, ValueError):
            return body.decode(codec_for(label)).encode("utf-8-sig")
    return body


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Markup:
    """lxml calls `start`, `end`, `data` and `close`. It builds no tree, so any depth is read."""

    def __init__(self, body: bytes) -> None:
        self.links: list[str] = []
        self.base = self.canonical = self._refresh = ""
        self._has_password_field = False
        self._text: list[str] = []
        self._title: list[str] = []
        self._unseen_depth = 0
        self._is_in_title = self._is_in_noscript = False
        parser = etree.HTMLParser(target=self, encoding="utf-8", huge_tree=True)  # type: ignore[arg-type]
        is_whole = feed(parser, _in_utf8(body))
        self.title = " ".join("".join(self._title).split())
        text = " ".join("".join(self._text).split())
        self.fingerprint = fingerprint(text.encode() if is_whole else body)
        """Of its words alone, as tokens in its markup may differ on each request."""
        self.is_short = len(text) < _SHORT_TEXT
        self.is_sign_in = self.is_short and self._has_password_field
        self.tells_of_outage = self.is_short and bool(_OUTAGE.search(f"{self.title} {text}"))
        self.redirect = self._refresh if self.is_short else ""

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        relations = attributes.get("rel", "").lower().split()
        if tag in _LINKS and (link := attributes.get(_LINKS[tag])):
            if not ("nofollow" in relations and "?" in link):  # an action, as "edit" or "sort"
                self.links.append(link)
        elif tag in _UNSEEN:
            self._unseen_depth += 1
        elif tag == "noscript":
            self._is_in_noscript = True
        elif tag == "title":
            self._is_in_title = not self._title
        elif tag == "base":
            self.base = self.base or attributes.get("href", "")
        elif tag == "link" and "canonical" in relations:
            self.canonical = attributes.get("href", "")
        elif tag == "input":
            self._has_password_field |= attributes.get("type", "").lower() == "password"
        elif tag == "meta" and attributes.get("http-equiv", "").lower() == "refresh":
            match = _REFRESH.match(attributes.get("content", ""))
            self._refresh = match[1] if match and not self._is_in_noscript else ""

    def end(self, tag: str) -> None:
        self._unseen_depth -= tag in _UNSEEN
        self._is_in_noscript &= tag != "noscript"
        self._is_in_title = False

    def data(self, text: str) -> None:
        if not self._unseen_depth:
            self._text.append(text)
        if self._is_in_title:
            self._title.append(text)

    def close(self) -> None:
        pass


def feed(parser: etree.HTMLParser | etree.XMLParser, body: bytes) -> bool:
    """False if it gave up. Stray end tags deep in a page take libxml2 quadratic time."""
    deadline = time.thread_time() + _MOST_CPU_SECONDS
    try:
        for start in range(0, len(body), _CHUNK_BYTES):
            parser.feed(body[start : start + _CHUNK_BYTES])
            if time.thread_time() > deadline:
                return False
        parser.close()
    except etree.LxmlError:
        return False
    return True


def _in_utf8(body: bytes) -> bytes:
    with contextlib.suppress(UnicodeError):
        return body.decode("utf-8-sig").encode()
    with contextlib.suppress(Unreadable):
        return decode(body).text.encode(errors="replace")
    return body
