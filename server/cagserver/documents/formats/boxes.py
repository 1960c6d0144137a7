"""A slide's boxes in the order of their places. Files keep them in the order of their making."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from cagserver.documents.formats.markdown import table
from cagserver.documents.layout.bidi import is_right_to_left

_MOST_BOXES = 200  # a map or a plan, whose labels have no order to find
_PADDING = 0.15
"""The share of the smallest box by which each may reach into its neighbour."""


class Place(NamedTuple):
    left: float
    top: float
    width: float
    height: float


class _Box(NamedTuple):
    text: str
    place: Place
    order: int


_Boxes = list[_Box]


def arranged(texts: Sequence[tuple[str, Place | None]]) -> str:
    """Where places tell nothing, as with boxes that lie on each other, the given order stays."""
    texts = [(text, place) for text, place in texts if text]
    boxes = [_Box(text, place, order) for order, (text, place) in enumerate(texts) if place]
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
    rows, columns = _rows(boxes), _columns(boxes)
    if len(rows) == len(columns) == 1:
        yield from (box.text for box in sorted(boxes, key=lambda box: box.order))
    elif len(rows) == 1:
        yield from _in_turn(columns)
    else:
        grids = list(_grids(rows))
        while grids:
            grid = grids.pop(0)
            if grids and _heads_a_column(grid, grids[0]):
                yield from _in_turn(_columns(grid[0] + grids.pop(0)[0]))
            else:
                yield from _grid_blocks(grid)


def _in_turn(parts: list[_Boxes]) -> Iterator[str]:
    return (block for part in parts for block in _blocks(part))


def _heads_a_column(upper: list[_Boxes], lower: list[_Boxes]) -> bool:
    """Where one of the columns begins higher than the others."""
    is_lone = len(upper) == len(lower) == len(upper[0]) == 1
    return is_lone and 1 < len(_columns(lower[0])) == len(_columns(upper[0] + lower[0]))


def _grids(rows: list[_Boxes]) -> Iterator[list[_Boxes]]:
    """Runs of rows that have the same columns. Any other row is a run of its own."""
    start = 0
    while start < len(rows):
        end, boxes, count = start + 1, rows[start], len(_columns(rows[start]))
        for number, row in enumerate(rows[end:] if count > 1 else [], end):
            boxes, own = boxes + row, len(_columns(row))
            if len(_columns(boxes)) != (count := max(count, own)):
                break
            # A lone box is a cell only between others. Below them, it is a remark on them all.
            end = number + 1 if own > 1 else end
        yield from _sets_of_cards(rows[start:end])
        start = end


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


def _grid_blocks(rows: list[_Boxes]) -> Iterator[str]:
    """A table shows what stands beside a box and what stands above it, but it holds no lists."""
    columns = _columns([box for row in rows for box in row])
    if len(rows) == 1 or not _are_labels(rows[0]) or not all(map(_is_aligned, columns)):
        yield from _in_turn(rows)
    elif not _are_labels(columns[0]):
        yield from _in_turn(columns)
    else:
        cells = [[[box for box in row if box in column] for column in columns] for row in rows]
        yield table([" ".join(_blocks(cell)) if cell else "" for cell in row] for row in cells)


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
