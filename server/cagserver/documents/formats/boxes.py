"""The order in which a slide's boxes are read.

A file keeps them in the order of their making. That tells which belong together, as a label and its
value are made in turn, while their places tell which come first.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise, starmap
from typing import NamedTuple

from cagserver.documents.formats.markdown import table
from cagserver.documents.layout.bidi import is_right_to_left

_MOST_BOXES = 100  # a map or a plan, whose labels have no order to find
_PADDING = 0.15
"""The share of the smallest box by which each may reach into its neighbour."""


class Place(NamedTuple):
    left: float
    top: float
    width: float
    height: float


class _Box(NamedTuple):
    order: int
    text: str
    place: Place


_Boxes = list[_Box]


def arranged(texts: Sequence[tuple[str, Place | None]]) -> str:
    """Where places tell nothing, as with boxes that lie on each other, the given order stays."""
    texts = [(text, place) for text, place in texts if text]
    boxes = [_Box(order, text, place) for order, (text, place) in enumerate(texts) if place]
    whole = "\n\n".join(text for text, _ in texts)
    if not 1 < len(boxes) == len(texts) <= _MOST_BOXES:
        return whole
    if is_right_to_left(whole):
        boxes = [box._replace(place=_mirrored(box.place)) for box in boxes]
    return "\n\n".join(_blocks(boxes))


def around(places: Sequence[Place]) -> Place:
    left, top = min(each.left for each in places), min(each.top for each in places)
    right = max(each.left + each.width for each in places)
    return Place(left, top, right - left, max(each.top + each.height for each in places) - top)


def _mirrored(place: Place) -> Place:
    return place._replace(left=-place.left - place.width)


def _blocks(boxes: _Boxes) -> Iterator[str]:
    """`boxes` are in the order of their making."""
    rows, columns = _rows(boxes), _columns(boxes)
    if _is_table(rows, columns):
        across = {box: x for x, column in enumerate(columns) for box in column}
        for cards in _sets_of_cards(rows):
            yield table([box.text for box in sorted(row, key=across.__getitem__)] for row in cards)
    elif cuts := _cuts(columns, len(rows) == 1) + _cuts(rows, len(columns) == 1):
        cut = next((cut for cut in cuts if _precedes(*cut)), cuts[0])  # which moves nothing
        yield from (block for side in cut for block in _blocks(side))
    else:
        yield from (box.text for box in boxes)


def _cuts(parts: list[_Boxes], is_only_way: bool) -> list[tuple[_Boxes, _Boxes]]:
    """Into two sides. None parts boxes that were made in turn, unless it takes off a single one."""
    cuts = []
    for gap in range(1, len(parts)):
        first, second = _joined(parts[:gap]), _joined(parts[gap:])
        is_single = 1 in (len(first), len(second))
        if _precedes(first, second) or _precedes(second, first) or (is_single and is_only_way):
            cuts.append((first, second))
    # A remark is taken off before the grid beside it is cut.
    return sorted(cuts, key=lambda cut: min(map(len, cut)))


def _joined(parts: list[_Boxes]) -> _Boxes:
    return sorted(chain(*parts))


def _precedes(first: _Boxes, second: _Boxes) -> bool:
    return max(first).order < min(second).order


def _is_table(rows: list[_Boxes], columns: list[_Boxes]) -> bool:
    """A table shows both what stands beside a box and what stands above it."""
    is_full = all(len(row) == len(columns) > 1 for row in rows) and all(
        len(column) == len(rows) > 1 and _is_aligned(column) for column in columns
    )
    if not is_full or not (_are_labels(rows[0]) or _are_labels(columns[0])):
        return False
    has_halves = any(min(map(len, cut)) > len(columns) for cut in _cuts(rows, False))
    if has_halves and not _precedes(rows[0], rows[1]) and len(_sets_of_cards(rows)) == 1:
        return False  # lines of cards that only the order of their making tells apart
    # It cannot show a list, so lists that were made after their labels stay as they are.
    labelled = columns if _are_labels(rows[0]) else rows
    return _are_labels(_joined(rows)) or not all(
        starmap(_precedes, pairwise(sorted(labelled, key=min)))
    )


def _sets_of_cards(rows: list[_Boxes]) -> list[list[_Boxes]]:
    """Cards on several lines repeat their rows, such as a name and a price, after a wider gap."""
    places = [around([box.place for box in row]) for row in rows]
    gaps = [max(0, lower.top - upper.top - upper.height) for upper, lower in pairwise(places)]
    for size in range(2, len(rows) // 2 + 1):
        inner = [gap for number, gap in enumerate(gaps, 1) if number % size]
        least = 1.5 * max(inner) + _PADDING * min(place.height for place in places)
        if not len(rows) % size and min(gaps[size - 1 :: size]) > least:
            return [rows[first : first + size] for first in range(0, len(rows), size)]
    return [rows]


def _are_labels(boxes: _Boxes) -> bool:
    return not any("\n" in box.text for box in boxes)


def _is_aligned(column: _Boxes) -> bool:
    """On the left, in the middle or on the right. Boxes that are strewn about make no grid."""
    leeway = _PADDING * min(box.place.width for box in column)
    edges = ([box.place.left + at * box.place.width for box in column] for at in (0, 0.5, 1))
    return any(max(each) - min(each) <= leeway for each in edges)


def _rows(boxes: _Boxes) -> list[_Boxes]:
    return _parted(boxes, lambda place: (place.top, place.height))


def _columns(boxes: _Boxes) -> list[_Boxes]:
    return _parted(boxes, lambda place: (place.left, place.width))


def _parted(boxes: _Boxes, extent: Callable[[Place], tuple[float, float]]) -> list[_Boxes]:
    """At each gap that runs through them all."""
    extents = [(*extent(box.place), box) for box in boxes]
    padding = _PADDING * min(size for _, size, _ in extents)
    inner = [(start + padding, start + size - padding, box) for start, size, box in extents]
    parts: list[_Boxes] = []
    reach = -float("inf")
    for start, end, box in sorted(inner):
        if start > reach or not parts:
            parts.append([])
        parts[-1].append(box)
        reach = max(reach, end)
    return parts
