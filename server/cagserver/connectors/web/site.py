"""Brings a mirror in step with a web site: crawl it, see that it is up, and keep each page once."""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import aclosing
from dataclasses import replace

from cagserver.connectors.draft import Draft, SyncFailed
from cagserver.connectors.web import policy
from cagserver.connectors.web.client import SiteClient
from cagserver.connectors.web.crawl import ENDLESS, Crawl
from cagserver.connectors.web.guides import Guides
from cagserver.connectors.web.markup import Markup
from cagserver.connectors.web.pages import PageFetcher, WebPage, pages_to_notes
from cagserver.connectors.web.scope import Scope, expected_suffix
from cagserver.remotes import Remote

log = logging.getLogger(__name__)

LONGEST_CRAWL_SECONDS = 6 * 3600
REFUSED_SECONDS = 86_400
"""A page that a working site has refused us for this long has been withdrawn."""
_ROBOTS = "/robots.txt"
_WAY_OUT = "Name a part of the site, exclude some, or lower Crawl-delay in its robots.txt."
_ALIKE = "Its URLs all give the same page, as for a sign-in or during maintenance"


async def sync(remote: Remote, draft: Draft) -> None:
    try:
        async with asyncio.timeout(LONGEST_CRAWL_SECONDS):
            await _sync(remote, draft)
    except TimeoutError:
        hours = LONGEST_CRAWL_SECONDS / 3600
        raise SyncFailed(f"The crawl takes more than {hours:.0f} hours. {_WAY_OUT}") from None


async def _sync(remote: Remote, draft: Draft) -> None:
    scope = Scope(remote)
    async with aclosing(SiteClient(remote, scope, draft)) as client:
        guides = Guides(client, scope, draft)
        await guides.read_robots()
        listed = await guides.listed_pages()
        if client.delay >= 1 and not draft.held:
            log.warning(
                "%s asks for %g s between requests, so it syncs slowly.", remote, client.delay
            )
        crawl = Crawl(PageFetcher(client, scope, draft), guides, scope, draft)
        await crawl.run(listed)
        _require_documents(crawl, scope, draft)
        _refuse_look_alikes(crawl, listed, guides, draft)
        _refuse_notices(crawl, guides, draft)
        if not draft.force:
            await _confirm_changes(crawl)
        filing = _Filing(crawl, scope, draft)
        await filing.file_all()
    robots = guides.robots_fingerprint
    draft.notes = pages_to_notes(filing.pages) | {"guides": guides.notes, "robots": robots}


def _require_documents(crawl: Crawl, scope: Scope, draft: Draft) -> None:
    if crawl.sound_page() is None:
        start = crawl.outcome(scope.start)
        cause = f"No page can be read: {start.reason or 'there is none at this URL'}."
        if start.kind == "failed":
            raise SyncFailed(cause)
        draft.doubt(cause)


def _refuse_look_alikes(crawl: Crawl, listed: list[str], guides: Guides, draft: Draft) -> None:
    before = dict(crawl.held)
    now = {target: crawl.outcome(target) for target in before}
    if len(before) == 1:  # which leaves no other page to compare it with
        before[_ROBOTS] = WebPage("document", fingerprint=draft.notes.get("robots", ""))
        now[_ROBOTS] = WebPage("document", fingerprint=guides.robots_fingerprint)
    # A file server may go on sending the PDFs while the pages are down.
    html = {target: page for target, page in before.items() if page.suffix == ".html"}
    if policy.look_alike(before, now) or policy.look_alike(html, now):
        draft.doubt(f"{_ALIKE}.")
    shown = [each for target in set(listed) if (each := crawl.outcome(target).fingerprint)]
    if not before and len(shown) > 2 and len(set(shown)) == 1:
        draft.doubt(f"{_ALIKE}, or because only JavaScript draws their text.")


def _refuse_notices(crawl: Crawl, guides: Guides, draft: Draft) -> None:
    """For a first sync, or a site of one page, where no earlier pages can show an outage."""
    known = {page.fingerprint for page in crawl.held.values()}

    def is_notice(target: str) -> bool:
        page, body = crawl.pages[target], crawl.bodies.get(target)
        if body is None or page.suffix != ".html" or page.fingerprint in known:
            return False
        markup = Markup(body.read_bytes())
        is_everywhere = page.fingerprint == guides.robots_fingerprint
        return markup.tells_of_outage or (markup.is_short and is_everywhere)

    documents = [target for target, page in crawl.pages.items() if page.kind == "document"]
    if documents and all(map(is_notice, documents)):
        draft.doubt("It shows only a short notice, as during maintenance.")


async def _confirm_changes(crawl: Crawl) -> None:
    """Two more requests, when a document is about to be replaced or deleted."""
    changed = [
        target
        for target, held in crawl.held.items()
        if (page := crawl.pages[target]).fingerprint != held.fingerprint
        and page.kind != "failed"
        and target in crawl.requested
    ]
    if changed:
        for target in dict.fromkeys([changed[0], crawl.sound_page() or changed[0]]):
            await crawl.confirm(target)


class _Filing:
    """Gives the draft each document, and the reason for all else."""

    def __init__(self, crawl: Crawl, scope: Scope, draft: Draft) -> None:
        self._crawl, self._scope, self._draft = crawl, scope, draft
        self.pages = dict(crawl.pages)
        """As the next crawl is to know them."""
        self._taken: set[str] = set()

    async def file_all(self) -> None:
        crawl, groups = self._crawl, defaultdict(list)
        for target, page in crawl.pages.items():
            if page.kind == "document":
                groups[page.fingerprint].append(target)
        originals = {self._original(group): group for group in groups.values()}
        kept = [t for t in crawl.held if t in originals or self._keep_if_out_of_reach(t)]
        # A document keeps its name, whatever else has come to want it.
        self._taken = {crawl.held[target].path.casefold() for target in kept}
        paths = {target: await self._file_document(target) for target in originals}
        for original, group in originals.items():
            reason = f"the same as {self._draft.job.prefix}{paths[original]}"
            for target in group:
                name = self._scope.file_name(target, crawl.pages[target].suffix)
                if target != original:
                    self._draft.omit(name, "ignored", reason)
        # Or a failure would keep the file of a page that is gone, whose name it happens to want.
        self._taken |= {path.casefold() for path in self._draft.held}
        for target, page in crawl.pages.items():
            if page.kind != "document" and not self.pages[target].path:
                self._name_omission(target, page)

    def _original(self, group: list[str]) -> str:
        """Of URLs with the same words. One that is alone is kept, whatever it calls canonical."""
        canonical = {self._crawl.pages[target].canonical for target in group}
        held = self._crawl.held
        return min(group, key=lambda t: (t not in canonical, t not in held, "?" in t, len(t), t))

    def _keep_if_out_of_reach(self, target: str) -> bool:
        held, now = self._crawl.held[target], self._crawl.outcome(target)
        if now.kind == "refused":
            since = held.refused_since or time.time()
            if self._draft.force or time.time() - since > REFUSED_SECONDS:
                return False
            held = replace(held, refused_since=since)
        elif now.kind != "failed":
            return False
        self._draft.fail(held.path, now.reason)
        self.pages[target] = held
        return True

    async def _file_document(self, target: str) -> str:
        crawl, draft, held = self._crawl, self._draft, self._crawl.held.get(target)
        if not (held or target in crawl.bodies):
            await crawl.fetch_body(target)
        page, body = crawl.pages[target], crawl.bodies.get(target)
        path = held.path if held and held.suffix == page.suffix else self._name(target)
        self._taken.add(path.casefold())
        self.pages[target] = replace(page, path=path)
        if not draft.has_room(path, body.stat().st_size if body else draft.held[path].size):
            del self.pages[target]  # or the next crawl would take it for unchanged
        elif body:
            draft.add(path, body, url=self._scope.url(target))
        else:
            draft.keep(path, self._scope.url(target))
        return path

    def _name_omission(self, target: str, page: WebPage) -> None:
        if page.kind == "failed":
            self._draft.fail(self._name(target), page.reason)
        elif page.kind == "moved" and self._crawl.outcome(target) is ENDLESS:
            self._draft.omit(self._name(target), "ignored", ENDLESS.reason)
        elif page.kind == "oversized":
            self._draft.omit(self._name(target), "failed", page.reason)
        elif page.reason:
            self._draft.omit(self._name(target), "ignored", page.reason)

    def _name(self, target: str) -> str:
        if (held := self._crawl.held.get(target)) and self._crawl.pages[target].kind != "document":
            return held.path
        suffix = self._crawl.pages[target].suffix or expected_suffix(target)
        return self._scope.file_name(target, suffix, self._taken)
