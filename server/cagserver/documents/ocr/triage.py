"""Tells a picture of text from a photo or a logo, at a fraction of what it costs to read it."""

import cv2
import numpy as np

from cagserver.documents.ocr.engine import Pixels, find_lines
from cagserver.documents.ocr.lines import sides

_AREA = 0.5e6  # pixels
_TILE = 16
_SHORTEST_TEXT = 7  # in heights of a line, which hold about three letters each


def is_mostly_text(pixels: Pixels) -> bool:
    scale = min((_AREA / pixels.size) ** 0.5, 1)
    columns, rows = (max(round(side * scale / _TILE), 1) for side in pixels.shape[::-1])
    small = cv2.resize(pixels, (columns * _TILE, rows * _TILE), interpolation=cv2.INTER_AREA)
    tiles = _tiles(small)
    detailed = np.ptp(tiles, axis=2) > 50
    # Print stands on even paper, and most photos are uneven wherever they have any detail.
    paper = np.percentile(tiles, [15, 85], axis=2)
    is_even = (np.abs(tiles - paper[..., None]) < 10).mean(3).max(0) > 0.45
    if not _is_most(detailed & is_even, detailed, 0.5):
        return False
    boxes, _ = find_lines(small, _AREA)
    if sum(max(each) / max(min(each), 1) for each in map(sides, boxes)) < _SHORTEST_TEXT:
        return False
    text = cv2.fillPoly(np.zeros_like(small), [box.astype(np.int32) for box in boxes], (1,))
    return _is_most(detailed & _tiles(text).any(2), detailed, 0.25)


def _tiles(pixels: Pixels) -> Pixels:
    """As (rows, columns, the pixels of one tile)."""
    rows, columns = (side // _TILE for side in pixels.shape)
    return pixels.reshape(rows, _TILE, columns, _TILE).swapaxes(1, 2).reshape(rows, columns, -1)


def _is_most(tiles: Pixels, detailed: Pixels, share: float) -> bool:
    """Of the detail or, as when a page lies on a patterned desk, a good part of the picture."""
    return bool(tiles.sum() > min(share * detailed.sum(), 0.15 * detailed.size))
