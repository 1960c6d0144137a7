"""A picture of a page to its words and ruled lines, whichever way up it lies."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median

import cv2
import numpy as np

from cagserver.documents.layout.page import Page, Rule, Word
from cagserver.documents.ocr.engine import LINE_HEIGHT, Corners, Pixels, find_lines, read_line
from cagserver.documents.ocr.lines import Line, cut_out, line_at, sides
from cagserver.documents.ocr.scans import Scan

_AREA, _AREA_FOR_SMALL_PRINT = 1.4e6, 4e6  # pixels in which lines are looked for
_LOWEST_LINE = 13  # pixels, at which the network still parts lines
_POINTS_PER_PIXEL = 72 / 200
_LINES_PER_STEP = 6
_SPECK = 2.5  # the length of a line that may be only a stain, a tick or a logo
_SHORTEST_ILLEGIBLE = 30  # rows of things in a photo may pass for a few short lines
_ILLEGIBLE = "[illegible]"


def recognize(pixels: Pixels, pause: Callable[[], object]) -> Scan:
    """`pause` is called between steps."""
    boxes, scale = find_lines(pixels, _AREA)
    height = median([min(sides(box)) for box in boxes] or [0])
    if scale < 1 and scale * height < _LOWEST_LINE and (boxes or pixels.size > 3 * _AREA):
        pause()
        boxes, _ = find_lines(pixels, _AREA_FOR_SMALL_PRINT)
    if not boxes:
        return Scan("empty")
    pixels, boxes = _turned(pixels, boxes, _slope(boxes))
    if _is_upside_down(pixels, boxes):
        pixels, boxes = _turned(pixels, boxes, 180)
    lines = []
    for number, box in enumerate(boxes):
        if number % _LINES_PER_STEP == 0:
            pause()
        lines.append(line_at(pixels, box))
    return _scan(pixels, boxes, lines)


def _scan(pixels: Pixels, boxes: Sequence[Corners], lines: Sequence[Line]) -> Scan:
    found = [
        (b, line)
        for b, line in zip(boxes, lines, strict=True)
        if line.is_legible or line.length > _SPECK
    ]
    total = sum(line.length for _, line in found)
    trusted = [line for _, line in found if line.is_legible]
    if sum(line.length for line in trusted) < 0.7 * total:
        # Among so much that is foreign, what looks legible may only resemble Latin letters.
        trusted = [line for line in trusted if _is_beyond_doubt(line)]
        if sum(line.length for line in trusted) < 0.2 * total:
            return Scan("illegible" if total > _SHORTEST_ILLEGIBLE else "empty")
    if not trusted:
        return Scan("empty")
    em = median(line.words[0].size for line in trusted for _ in line.words)
    rows = []
    for box, line in found:
        if any(line is each for each in trusted):
            rows.append(_in_common_size(line.words, em))
        else:
            (left, _), (right, _) = box.min(0), box.max(0)
            baseline = float(box[:, 1].mean()) + 0.3 * em
            rows.append([Word(_ILLEGIBLE, float(left), float(right), baseline, em)])
    words = [word for row in _row_by_row(rows, em) for word in row]
    for order, word in enumerate(words):
        word.order = order
        word.left, word.right, word.baseline, word.size = _points(
            word.left, word.right, word.baseline, word.size
        )
    across = list(_rules(pixels, em))
    down = list(_rules(np.ascontiguousarray(pixels.T), em))
    page = Page(0, len(pixels) * _POINTS_PER_PIXEL, words, across, down)
    return Scan("read" if len(trusted) == len(found) else "partly", page)


def _is_beyond_doubt(line: Line) -> bool:
    is_plain = line.text.isascii() and len(line.words) > 2 and not line.text.isupper()
    return is_plain and line.confidence > 0.97 and line.unread < 0.02


def _points(*pixels: float) -> list[float]:
    return [round(float(each) * _POINTS_PER_PIXEL, 2) for each in pixels]


def _in_common_size(words: list[Word], em: float) -> list[Word]:
    """Sizes are measured roughly, so only a marked difference counts."""
    size = max(word.size for word in words)
    if 0.68 * em < size < 1.3 * em or sum(len(word.text) for word in words) < 4:
        for word in words:
            word.size *= em / size
    return words


def _row_by_row(lines: list[list[Word]], em: float) -> list[list[Word]]:
    """A scan has no order of drawing, and this one suggests neither columns nor tall cells."""
    rows: list[list[list[Word]]] = []
    for line in sorted(lines, key=lambda words: words[0].baseline):
        if rows and line[0].baseline - rows[-1][0][0].baseline < 0.45 * em:
            rows[-1].append(line)
        else:
            rows.append([line])
    return [line for row in rows for line in sorted(row, key=lambda words: words[0].left)]


def _rules(pixels: Pixels, em: float) -> Iterator[Rule]:
    """The horizontal ones."""
    ink = cv2.adaptiveThreshold(
        pixels, 1, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY_INV, 31, 25
    )
    long = cv2.morphologyEx(ink, cv2.MORPH_OPEN, np.ones((1, int(2.2 * em) + 1), np.uint8))
    for left, top, width, height, area in cv2.connectedComponentsWithStats(long)[2][1:]:
        if area / width < 0.25 * em:
            yield Rule(*_points(top + height / 2, left, left + width))


def _slope(boxes: Sequence[Corners]) -> float:
    """Of the text, in degrees clockwise, but for which end is which."""
    angles, weights = [], []
    for box in boxes:
        width, height = sides(box)
        if max(width, height) > 2.5 * min(width, height):
            x, y = box[1 if width > height else 3] - box[0]
            angles.append((np.degrees(np.arctan2(y, x)) + 45) % 180 - 45)
            weights.append(max(width, height) ** 2)
    if not angles:
        return 0
    return float(np.quantile(angles, 0.5, weights=weights, method="inverted_cdf"))


def _turned(
    pixels: Pixels, boxes: Sequence[Corners], degrees: float
) -> tuple[Pixels, list[Corners]]:
    """Anticlockwise, on a canvas that holds it all."""
    height, width = pixels.shape
    matrix = cv2.getRotationMatrix2D((0, 0), degrees, 1)
    frame = np.array([(0, 0), (width, 0), (0, height), (width, height)]) @ matrix[:, :2].T
    matrix[:, 2] = -frame.min(0)
    size = np.ptp(frame, axis=0).round().astype(int).tolist()
    pixels = cv2.warpAffine(
        pixels, matrix, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    moved = [box @ matrix[:, :2].T + matrix[:, 2] for box in boxes]
    return pixels, [np.roll(box, -box.sum(1).argmin(), axis=0) for box in moved]


def _is_upside_down(pixels: Pixels, boxes: Sequence[Corners]) -> bool:
    """By which way up the engine is surer of the longest lines."""
    longest = sorted(boxes, key=lambda box: sides(box)[0])[-4:]
    samples = [cut_out(pixels, box)[:, : 8 * LINE_HEIGHT] for box in longest]

    def legibility(lines: Sequence[Pixels]) -> float:
        return sum(len(found.places) * found.confidence**4 for found in map(read_line, lines))

    flipped = [cv2.rotate(sample, cv2.ROTATE_180) for sample in samples]
    return legibility(flipped) > 1.1 * legibility(samples)
