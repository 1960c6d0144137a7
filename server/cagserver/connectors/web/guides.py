"""What a site tells crawlers: robots.txt (RFC 9309) and its sitemaps."""

import contextlib
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from lxml import etree
from protego import Protego

from cagserver.connectors.draft import Draft, SyncFailed
from cagserver.connectors.web.client import AGENT, SiteClient, Unreachable
from cagserver.connectors.web.markup import Markup, feed
from cagserver.connectors.web.scope import Scope

_MOST_BYTES = 50 << 20
"""The sitemap protocol's own limit, once unzipped."""
_ROBOTS_BYTES = 512 << 10
_MOST_SITEMAPS = 500
_MOST_SITEMAP_BYTES = 200 << 20
"""In all. The help pages may be a small part of a vast site, and their links then find them."""
_MOST_REDIRECTS = 5
_LONGEST_DELAY = 3600


class Guides:
    def __init__(self, client: SiteClient, scope: Scope, draft: Draft) -> None:
        self._client, self._scope, self._draft = client, scope, draft
        self._earlier: dict[str, Any] = draft.notes.get("guides", {})
        self.notes: dict[str, Any] = {}
        """By target: what was made of each, and the conditions to ask for it again with."""
        self._robots = Protego.parse("")
        self._sitemap_bytes = 0
        self.robots_fingerprint = ""
        """As of a page. If the pages all have it, the site answers every URL alike."""

    def allow(self, target: str) -> bool:
        return self._robots.can_fetch(self._scope.url(target), AGENT)

    async def read_robots(self) -> None:
        """If there is none, all is allowed. If it cannot be had, nothing is."""
        try:
            text = await self._read("/robots.txt", _robots_text) or ""
        except Unreachable as error:
            raise SyncFailed(f"The first request, for robots.txt, failed: {error}.") from None
        self._robots = Protego.parse(text)
        self.robots_fingerprint = Markup(text.encode()).fingerprint
        self._client.delay = min(_LONGEST_DELAY, self._robots.crawl_delay(AGENT) or 0)

    async def listed_pages(self) -> list[str]:
        scope = self._scope
        named = [scope.sitemap, *(scope.target(scope.url("/"), u) for u in self._robots.sitemaps)]
        usual = [f"{scope.folder}sitemap.xml", "/sitemap.xml"]
        waiting, pages = deque(filter(None, [*named, *usual])), []
        seen: set[str] = set()
        while waiting and len(seen) < _MOST_SITEMAPS and self._sitemap_bytes < _MOST_SITEMAP_BYTES:
            if (target := waiting.popleft()) in seen or not self.allow(target):
                continue
            seen.add(target)
            try:
                sitemap = await self._read(target, self._sitemap)
            except Unreachable as error:
                if target in self._earlier or target in named or target not in usual:
                    self._draft.faults.append(f"Cannot get the sitemap {target}: {error}.")
                continue
            if sitemap:
                waiting += sitemap["sitemaps"]
                pages += sitemap["pages"]
        return pages

    async def _read(self, target: str, parse: Callable[[bytes], Any]) -> Any:
        """None if the site has no such file."""
        for _ in range(_MOST_REDIRECTS + 1):
            earlier = self._earlier.get(target)
            if earlier:
                self.notes[target] = earlier
            conditions = earlier["conditions"] if earlier else {}
            response = await self._client.get(target, conditions, _MOST_BYTES)
            if response.status == 304 and earlier:
                return earlier["content"]
            self.notes.pop(target, None)
            if response.body is not None:
                content = parse(response.body)
                self.notes[target] = {"conditions": response.conditions, "content": content}
                return content
            to = response.location and self._scope.target(
                self._scope.url(target), response.location
            )
            if not to:
                break
            target = to
        return None

    def _sitemap(self, body: bytes) -> dict[str, list[str]]:
        """Whatever can be read of it. The links find what a damaged one leaves out."""
        scope = self._scope
        if body.startswith(b"\x1f\x8b"):
            with contextlib.suppress(zlib.error):
                body = zlib.decompressobj(wbits=31).decompress(body, _MOST_BYTES)
        self._sitemap_bytes += len(body)
        found: dict[str, list[str]] = {"sitemaps": [], "pages": []}
        for is_sitemap, url in _locations(body.removeprefix(b"\xef\xbb\xbf").strip()):
            target = scope.target(scope.url("/"), url)
            if target and (is_sitemap or scope.contains(target)):
                found["sitemaps" if is_sitemap else "pages"].append(target)
        return found


def _robots_text(body: bytes) -> str:
    return body[:_ROBOTS_BYTES].decode("utf-8-sig", errors="replace")


def _locations(body: bytes) -> Iterator[tuple[bool, str]]:
    """Each URL, and whether it is that of a further sitemap."""
    if body.startswith((b"http://", b"https://")):
        lines = re.finditer(rb"https?://\S+", body)
        return ((False, line[0].decode(errors="replace")) for line in lines)
    locations = _Locations()
    feed(etree.XMLParser(target=locations, recover=True, resolve_entities="internal"), body)  # type: ignore[arg-type]
    return iter(locations.found)


class _Locations:
    """lxml calls these. A tree would take thirty times the memory of the sitemap."""

    def __init__(self) -> None:
        self.found: list[tuple[bool, str]] = []
        self._path: list[str] = []
        self._text: list[str] = []

    def start(self, tag: str, attributes: object) -> None:
        self._path.append(tag.rpartition("}")[2])
        self._text = []

    def data(self, text: str) -> None:
        self._text.append(text)

    def end(self, tag: str) -> None:
        if self._path[1:] in (["url", "loc"], ["sitemap", "loc"]) and self._text:
            self.found.append((self._path[1] == "sitemap", "".join(self._text).strip()))
        del self._path[-1:]

    def close(self) -> None:
        pass
