"""Tables whose columns show only in how the text lines up."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from cagserver.documents.layout.bands import Band, Gutter, Interval, covered
from cagserver.documents.layout.page import Rule
from cagserver.documents.layout.prose import ends_sentence, is_full
from cagserver.documents.layout.spans import MARKER, Span, is_numeric, joined, lines_of
from cagserver.documents.layout.table import Row, Table, plain, with_one_header

_CLAUSE_NUMBER = re.compile(r"\d{1,2}(?:\.\d{1,2})*\.?")


def table_at(gutter: Gutter, bands: Sequence[Band], horizontals: Sequence[Rule]) -> Table | None:
    for part in _parts(bands[gutter.start : gutter.end]):
        wide = [n for n, band in enumerate(part) if len(covered(band.items)) > 1]
        if len(wide) < 2:
            continue
        start, end = wide[0], wide[-1] + 1
        columns = _columns([line for band in part[start:end] for line in lines_of(band.spans)])
        usual = max(b.top - a.bottom for a, b in pairwise(part[start:end])) + 0.2 * part[start].size
        while end < len(part) and _belongs(part[end], part[end - 1], columns, usual):
            end += 1
        while start and _belongs(part[start - 1], part[start], columns[1:], 0.6 * part[start].size):
            start -= 1
        if _is_table(part[start:end], columns):
            return _table(part[start:end], columns, horizontals)
    return None


def _parts(bands: Sequence[Band]) -> Iterator[list[Band]]:
    """Parted at headings, sentences, ruled tables and wide gaps."""
    wide = [band for band in bands if len(band.items) > 1] or bands
    size = median(band.size for band in wide)
    usual = median([b.top - a.bottom for a, b in pairwise(bands)] or [0])
    second = min((c[1][0] for band in wide if len(c := covered(band.items)) > 1), default=0)
    part: list[Band] = []
    for band in bands:
        first, is_single = band.items[0], len(band.items) == 1
        is_break = len(band.spans) < len(band.items) or (
            is_single
            and (
                band.size > 1.2 * size
                or (first.left < second < first.right and ends_sentence(first.text))
            )
        )
        gap = band.top - part[-1].bottom if part else 0
        if is_break or gap > max(2 * usual, usual + (1.2 if is_single else 2) * size):
            yield part
            part = []
        if not is_break:
            part.append(band)
    yield part


def _touched(span: Span, columns: Sequence[Interval]) -> list[int]:
    return [x for x, (left, right) in enumerate(columns) if left < span.right and span.left < right]


def _nearest(span: Span, columns: Sequence[Interval]) -> int:
    distances = [max(left - span.right, span.left - right, 0) for left, right in columns]
    return distances.index(min(distances))


def _columns(lines: Sequence[Sequence[Span]]) -> list[Interval]:
    """The fullest rows come first, so that a cell across two columns does not make them one."""
    columns: list[Interval] = []
    for line in sorted(lines, key=len, reverse=True):
        for span in line:
            match _touched(span, columns):
                case []:
                    columns = sorted([*columns, (span.left, span.right)])
                case [x]:
                    columns[x] = min(columns[x][0], span.left), max(columns[x][1], span.right)
    places = [[(_touched(span, columns), span) for span in line] for line in lines]
    whole = columns[:1]
    for x in range(1, len(columns)):
        if _are_one_column(places, x):
            whole[-1] = whole[-1][0], columns[x][1]
        else:
            whole.append(columns[x])
    return whole


def _are_one_column(lines: Sequence[Sequence[tuple[list[int], Span]]], x: int) -> bool:
    """Whether column `x` and the one before it are."""
    before, here = (
        {y: span for y, line in enumerate(lines) for touched, span in line if touched == [column]}
        for column in (x - 1, x)
    )
    across = sum(x - 1 in touched and x in touched for line in lines for touched, _ in line)
    if across and across >= len(before.keys() & here.keys()):
        return True
    if {span.text for span in before.values()} <= set("$€£¥"):
        return True
    # A name set to the left, over numbers set to the right.
    return set(before) == {0} and 0 not in here


def _belongs(band: Band, neighbour: Band, columns: Sequence[Interval], gap: float) -> bool:
    """Whether a line of one cell, at a table's end, is part of it."""
    distance = max(band.top - neighbour.bottom, neighbour.top - band.bottom)
    is_alike = abs(band.size - neighbour.size) < 0.15 * band.size
    if distance > gap or not is_alike or not columns:
        return False
    left, right = columns[_nearest(band.spans[0], columns)]
    return all(left - band.size < s.left and s.right < right + 2 * band.size for s in band.spans)


def _is_table(bands: Sequence[Band], columns: Sequence[Interval]) -> bool:
    spans = [span for band in bands for span in band.spans]
    cells = _by_column(spans, columns)
    # The markers of a list line up too.
    named = [
        column
        for column, is_outer in zip(cells, _outer(spans[0], len(cells)), strict=True)
        if not (
            is_outer
            and sum(_is_marker(span.text) for span in column) > 0.6 * len(column)
            and _is_marker(column[0].text)
        )
    ]
    if len(named) < 2 or sum(len(_touched(span, columns)) > 1 for span in spans) > len(bands) / 2:
        return False
    wide = [covered(band.items) for band in bands]
    gaps = [max(b[0] - a[1] for a, b in pairwise(each)) for each in wide if len(each) > 1]
    # In justified text, the wide spaces of two or three lines may happen to line up.
    return (
        len(gaps) > 3
        or max(gaps) > 1.5 * bands[0].size
        or all(is_numeric(s.text) for s in named[-1][1:])
    )


def _outer(span: Span, count: int) -> list[bool]:
    """Which columns could hold markers: all but the one in which a line ends."""
    return [x != (0 if span.is_right_to_left else count - 1) for x in range(count)]


def _is_marker(text: str) -> bool:
    return bool(MARKER.fullmatch(text) or _CLAUSE_NUMBER.fullmatch(text))


def _table(bands: Sequence[Band], columns: list[Interval], horizontals: Sequence[Rule]) -> Table:
    left, right = columns[0][0], columns[-1][1]
    rules = [
        r.at for r in horizontals if min(r.end, right) - max(r.start, left) > (right - left) / 2
    ]
    ruled = [any(a.bottom <= y <= b.top for y in rules) for a, b in pairwise(bands)]
    gaps = [b.top - a.bottom for a, b in pairwise(bands)]
    tight = min(gaps) + 0.2 * bands[0].size
    has_padding = sum(gap > tight for gap in gaps) > 1 and tight < bands[0].size
    is_drawn_by_row = max(s.order for s in bands[0].spans) < min(s.order for s in bands[-1].spans)
    rows: list[Row] = []
    for band, gap, is_ruled in zip(bands, [0, *gaps], [True, *ruled], strict=True):
        cells = _cells(band.spans, columns)
        if (
            not is_ruled
            and gap <= tight
            and (
                (is_drawn_by_row and _is_drawn_within(rows[-1], band))
                or _wraps(rows[-1], cells, columns, has_padding)
            )
        ):
            rows[-1] = [upper + lower for upper, lower in zip(rows[-1], cells, strict=True)]
        else:
            rows.append(cells)
    reaches = [(x[0], x[-1]) for cell in rows[0] for span in cell if (x := _touched(span, columns))]
    return Table(columns, with_one_header(rows, reaches), bands[0].top, bands[-1].bottom)


def _cells(spans: Sequence[Span], columns: Sequence[Interval]) -> Row:
    """Cells may be as close as words are. They are parted if that leaves no column empty."""
    if len(spans) > 1 and any(len(_touched(span, columns)) > 1 for span in spans):
        words = [replace(s, words=[w], left=w.left, right=w.right) for s in spans for w in s.words]
        places = [_touched(word, columns) for word in words]
        if all(len(x) == 1 for x in places) and len({x[0] for x in places}) == len(columns):
            spans = words
    return _by_column(spans, columns)


def _by_column(spans: Sequence[Span], columns: Sequence[Interval]) -> Row:
    cells: Row = [[] for _ in columns]
    for span in spans:
        cells[_nearest(span, columns)].append(span)
    return cells


def _is_drawn_within(row: Row, band: Band) -> bool:
    last_begun = max(min(span.order for span in cell) for cell in row if cell)
    return min(span.order for span in band.spans) < last_begun


def _wraps(row: Row, cells: Row, columns: Sequence[Interval], has_padding: bool) -> bool:
    """Whether a line holds more of the cells of the row above it."""
    if all(cells) and not has_padding:
        return False
    pairs = [(x, row[x], cell) for x, cell in enumerate(cells) if cell]
    if any(
        upper and is_numeric(plain(upper)) and is_numeric(plain(cell)) for _, upper, cell in pairs
    ):
        return False
    first = -1 if pairs[0][2][0].is_right_to_left else 0
    is_lower = [plain(each[first])[:1].islower() for each in (row, cells)]
    if cells[first] and is_lower != [False, True]:
        return has_padding and len(pairs) < sum(map(bool, row))
    return has_padding or all(
        upper
        and not is_numeric(plain(upper))
        and is_full(joined(lines_of(upper)[-1]), lower[0], *columns[x])
        and (len(plain(upper).split()) > 2 or plain(lower)[0].islower() or len(plain(upper)) > 12)
        for x, upper, lower in pairs
    )
