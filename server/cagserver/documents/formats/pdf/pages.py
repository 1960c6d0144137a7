"""One page of a PDF: its words and lines, and whether it takes OCR to read it."""

import re
from collections import Counter
from dataclasses import dataclass
from statistics import median

import pypdfium2
from PIL.Image import Image

from cagserver.documents.formats.pdf.annotations import add_annotations
from cagserver.documents.formats.pdf.drawings import Drawings, drawings_of, upright
from cagserver.documents.formats.pdf.words import words_of
from cagserver.documents.layout.page import Page, Rule
from cagserver.documents.ocr.scans import MOST_PIXELS

_UNMAPPED = re.compile(r"[\0-\x1f\ue000-\uf8ff\ufffd]")
_STAMP_LENGTH = 200  # a scan with less text has a stamp or a page number, not a layer from OCR
_SCANNED_SHARE = 0.3  # of the page, under pictures
_LARGEST_ICON = 100  # points
_OUTLINED_SEGMENTS = 1000  # more than a page without text has, unless they are letters
_DPI = 200


@dataclass
class PdfPage:
    printed: Page
    needs_ocr: bool
    has_pictures: bool
    is_garbled: bool
    """Its fonts do not say which letters they draw."""


def read_page(page: pypdfium2.PdfPage) -> PdfPage:
    words, drawings = words_of(page), drawings_of(page)
    text = "".join(word.text for word in words)
    is_garbled = len(_UNMAPPED.findall(text)) > len(text) / 4
    if is_garbled:
        words, text = [], ""
    turns: Counter[int] = Counter()
    for word in words:
        turns[word.turn] += len(word.text) if word.turn % 90 == 0 else 0
    turn = max((page.get_rotation(), 0, 90, 180, 270), key=lambda each: turns[each])
    add_annotations(page, words, turn, median([word.size for word in words] or [10]))
    for word in words:
        word.turn = (word.turn - turn) % 360
    _, top, _, bottom = upright(page.get_bbox(), turn)
    printed = Page(top, bottom, words)
    for left, top, right, bottom in (upright(line, turn) for line in drawings.lines):
        if right - left > bottom - top:
            printed.horizontals.append(Rule((top + bottom) / 2, left, right))
        else:
            printed.verticals.append(Rule((left + right) / 2, top, bottom))
    letters = _letters_off_margins(printed)
    needs_ocr = is_garbled or _is_scan(page, drawings, letters, bool(text))
    is_layered = letters >= _STAMP_LENGTH and _pictured_share(page, drawings) > 0.9
    return PdfPage(printed, needs_ocr, bool(drawings.pictures) and not is_layered, is_garbled)


def picture_of(page: pypdfium2.PdfPage) -> Image:
    width, height = page.get_size()
    scale = min(_DPI / 72, (MOST_PIXELS / (width * height)) ** 0.5)
    picture: Image = page.render(scale, grayscale=True).to_pil()
    return picture


def _letters_off_margins(page: Page) -> int:
    """A signing service or an archive may print long lines around a scan."""
    margin = 0.1 * (page.bottom - page.top)
    inner = (
        word for word in page.words if page.top + margin < word.baseline < page.bottom - margin
    )
    return sum(len(word.text) for word in inner if not word.turn)


def _is_scan(page: pypdfium2.PdfPage, drawings: Drawings, letters: int, has_text: bool) -> bool:
    if letters >= _STAMP_LENGTH:
        return False
    if not has_text and drawings.pictures:
        return True
    is_outlined = drawings.segments - 5 * len(drawings.lines) > _OUTLINED_SEGMENTS + 100 * letters
    return is_outlined or _pictured_share(page, drawings) > _SCANNED_SHARE


def _pictured_share(page: pypdfium2.PdfPage, drawings: Drawings) -> float:
    """Icons do not count, however many there are. A scan may be stored in strips."""
    sizes = [(right - left, top - bottom) for left, bottom, right, top in drawings.pictures]
    width, height = page.get_size()
    return float(sum(w * h for w, h in sizes if max(w, h) > _LARGEST_ICON) / (width * height or 1))
