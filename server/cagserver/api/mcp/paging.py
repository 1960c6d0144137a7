"""Cursors for long lists and long texts. They hold all their state, so any server can go on."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Sequence

from cagserver.app.queries import LoadedDocument
from cagserver.documents.corpus import Document
from cagserver.errors import BadRequest

DOCUMENTS_A_PAGE = 100
_AFTER = "after:"
_IN_TEXT = re.compile(r"([0-9]{1,12})-([0-9a-f]{8})")
_NOT_OURS = "This is not a cursor that was given for this. Leave it out to start again."


def page_of_list(
    by_path: Sequence[LoadedDocument], cursor: str | None
) -> tuple[Sequence[LoadedDocument], str | None]:
    """The cursor names a path and not a position, so a reload skips and repeats no document."""
    if cursor and not cursor.startswith(_AFTER):
        raise BadRequest(_NOT_OURS)
    last_seen = (cursor or "").removeprefix(_AFTER)
    first = bisect_right(by_path, last_seen, key=lambda each: each.document.path)
    page = by_path[first : first + DOCUMENTS_A_PAGE]
    return page, _AFTER + page[-1].document.path if first + len(page) < len(by_path) else None


def part_of_text(
    document: Document, start: int, most: int, cursor: str
) -> tuple[int, int, str | None]:
    """Its start and end, and the next cursor. That holds for one version of the document, so
    nobody joins the parts of two."""
    text, version = document.text, hashlib.sha256(document.digest.encode()).hexdigest()[:8]
    if cursor:
        if not (parsed := _IN_TEXT.fullmatch(cursor)):
            raise BadRequest(_NOT_OURS)
        if parsed[2] != version:
            raise BadRequest(
                "The document has changed since that cursor was given, or the cursor is for "
                "another one. Leave it out to read again."
            )
        start = int(parsed[1])
    if start > len(text):
        raise BadRequest(f"start is past the end. The document has {len(text)} characters.")
    end = start + most
    if end >= len(text):
        return start, len(text), None
    # Half a row or half a number would read as a whole one.
    for gap in "\n。 ":
        if (place := text.rfind(gap, start + most // 2, end)) >= 0:
            end = place + 1
            break
    return start, end, f"{end}-{version}"
