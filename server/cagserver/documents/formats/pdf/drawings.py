"""The lines and pictures on a PDF's page."""

from collections.abc import Iterator
from ctypes import c_float, c_int, c_uint
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import pypdfium2
from pypdfium2 import PdfMatrix, raw

from cagserver.documents.layout.page import turned

Box = tuple[float, float, float, float]
"""Left, bottom, right and top, in the page's own coordinates."""

_THICKEST_LINE = 3.0
_MOST_SEGMENTS = 50_000  # on a page. Beyond this it is a map or a plan, and holds no table


@dataclass
class Drawings:
    lines: list[Box] = field(default_factory=list)
    pictures: list[Box] = field(default_factory=list)
    segments: int = 0


def drawings_of(page: pypdfium2.PdfPage) -> Drawings:
    found = Drawings()
    objects = (raw.FPDFPage_GetObject(page, n) for n in range(raw.FPDFPage_CountObjects(page)))
    _collect(objects, PdfMatrix(), found)
    return found


def upright(box: Box, turn: int) -> tuple[float, float, float, float]:
    """Left, top, right and bottom, as the main text is read."""
    xs, ys = zip(turned(box[0], -box[1], turn), turned(box[2], -box[3], turn), strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _collect(objects: Iterator[Any], outer: PdfMatrix, found: Drawings) -> None:
    for item in objects:
        kind = raw.FPDFPageObj_GetType(item)
        if kind == raw.FPDF_PAGEOBJ_TEXT:
            continue
        raw.FPDFPageObj_GetMatrix(item, own := raw.FS_MATRIX())
        matrix = PdfMatrix.from_raw(own).multiply(outer)
        if kind == raw.FPDF_PAGEOBJ_FORM:
            count = raw.FPDFFormObj_CountObjects(item)
            _collect((raw.FPDFFormObj_GetObject(item, n) for n in range(count)), matrix, found)
        elif kind == raw.FPDF_PAGEOBJ_IMAGE:
            box = matrix.on_rect(0, 0, 1, 1)
            (found.lines if _is_thin(box) else found.pictures).append(box)
        elif kind == raw.FPDF_PAGEOBJ_PATH:
            found.segments += raw.FPDFPath_CountSegments(item)
            if found.segments <= _MOST_SEGMENTS:
                found.lines += _lines(item, matrix)


def _is_thin(box: Box) -> bool:
    shorter, longer = sorted((box[2] - box[0], box[3] - box[1]))
    return shorter <= _THICKEST_LINE < longer


def _lines(path: Any, matrix: PdfMatrix) -> Iterator[Box]:
    """A line is either stroked, or a thin shape that is filled."""
    fill, is_stroked = c_int(), c_int()
    raw.FPDFPath_GetDrawMode(path, fill, is_stroked)
    colour = [c_uint() for _ in "rgba"]
    read = raw.FPDFPageObj_GetStrokeColor if is_stroked.value else raw.FPDFPageObj_GetFillColor
    if not (fill.value or is_stroked.value) or (read(path, *colour) and not colour[3].value):
        return
    for points in _outlines(path, matrix):
        for part in pairwise(points) if is_stroked.value else [points]:
            xs, ys = zip(*part, strict=True)
            if _is_thin(box := (min(xs), min(ys), max(xs), max(ys))):
                yield box


def _outlines(path: Any, matrix: PdfMatrix) -> list[list[tuple[float, float]]]:
    outlines: list[list[tuple[float, float]]] = []
    x, y = c_float(), c_float()
    for number in range(raw.FPDFPath_CountSegments(path)):
        segment = raw.FPDFPath_GetPathSegment(path, number)
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        if not outlines or raw.FPDFPathSegment_GetType(segment) != raw.FPDF_SEGMENT_LINETO:
            outlines.append([])
        outlines[-1].append(matrix.on_point(x.value, y.value))
        if raw.FPDFPathSegment_GetClose(segment):
            outlines[-1].append(outlines[-1][0])
    return [points for points in outlines if len(points) > 1]
