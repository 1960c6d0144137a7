"""Where a crawl stops, and when a site that answers is nonetheless down. No I/O."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from cagserver.connectors.web.pages import WebPage
from cagserver.connectors.web.scope import suffix_in
from cagserver.documents.filetypes import suffixes

FARTHEST = 48
"""The most that a run of links between generated pages may cost. Such pages have no end."""
_DATE = re.compile(r"(?<!\d)(19|20)\d\d[-/_]\d\d?(?!\d)|\b(year|month|week|day|date)=", re.I)
_ASSETS = suffixes(
    "png jpg jpeg gif webp svg ico bmp avif css woff woff2 ttf otf eot "
    "mp3 mp4 m4a mov avi webm wav ogg zip gz tgz bz2 xz 7z rar tar exe msi dmg pkg deb apk iso"
)
# Generators publish these beside the pages, with the same words again.
_REPEATS = re.compile(r"/(llms(-full)?|robots)\.txt$|/_sources/.+\.txt$")


def is_worth_asking(target: str) -> bool:
    return suffix_in(target) not in _ASSETS and not _REPEATS.search(target)


def cost_after(
    cost: int, source: str, link: str, page: WebPage, *, is_repeat: bool, is_unlisted: bool
) -> int:
    """That of a link on a page which was reached at `cost`. Any ordinary link starts afresh.

    `is_repeat`: another page has the same words. `is_unlisted`: a sitemap leaves the page out.
    """
    if page.kind == "moved":
        return cost + (FARTHEST // 6 if cost else 1)
    if is_repeat:  # as when every path gives one page, whose relative links then lead ever deeper
        return cost + FARTHEST // 2
    if is_unlisted or (_DATE.search(source) and _DATE.search(link)):
        return cost + FARTHEST // 12
    return cost + 1 if "?" in source and "?" in link else 0


def agree(first: WebPage, second: WebPage, held: WebPage | None) -> bool:
    """Whether two answers for one URL, within one crawl, show the site in one state."""
    if first.kind != second.kind or first.fingerprint == second.fingerprint:
        return first.kind == second.kind
    if held and held.fingerprint in (first.fingerprint, second.fingerprint):
        return False
    # Its words differ on every request, as when it shows the time.
    return re.sub(r"\d", "", first.title) == re.sub(r"\d", "", second.title)


def look_alike(before: Mapping[str, WebPage], now: Mapping[str, WebPage]) -> bool:
    """Whether most pages have turned into one, as for a sign-in or during maintenance.

    Such a page may quote the URL or the time, and so titles are compared too.
    """

    def have_merged(marks: Iterable[tuple[str, str]]) -> bool:
        merged = defaultdict(list)
        for old, new in marks:
            if new and new != old:
                merged[new].append(old)
        return any(len(set(olds)) > 1 and 2 * len(olds) > len(before) for olds in merged.values())

    pairs = [(page, now[target]) for target, page in before.items() if target in now]
    return have_merged((old.fingerprint, new.fingerprint) for old, new in pairs) or have_merged(
        (old.title, new.title) for old, new in pairs
    )
