"""The words of a PDF's page, from PDFium's characters and their places.

Points here are the page's own, with y negated so that it grows downward.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from ctypes import addressof, c_double, create_string_buffer
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, Literal, NamedTuple

import pypdfium2
from pypdfium2 import raw

from cagserver.documents.conversion import well_formed
from cagserver.documents.formats.pdf.clusters import Clusters, cluster_of
from cagserver.documents.layout.bidi import RIGHT_TO_LEFT
from cagserver.documents.layout.page import Word, turned
from cagserver.documents.layout.prose import UNSPACED

_BOLD = re.compile(rb"bold|black|heavy|demi|cmbx|sfbx|-medi$", re.IGNORECASE)
_ACCENTS = dict(
    zip("´`¨ˆ˜¸ˇ˚˘˝", "\u0301\u0300\u0308\u0302\u0303\u0327\u030c\u030a\u0306\u030b", strict=True)
)
_UNSEEN = frozenset("\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\ufeff")
_MOST_WORDS_IN_TIGHT_CELL = 3
_LINE_END_HYPHENS = "\x02\ufffe"

_Opening = Literal["", "space", "gap", "jump", "line"]
"""What comes before a glyph: a space that was drawn, or what PDFium took for a space within a run
of text, for one between runs, or for a new line."""


@dataclass(frozen=True, slots=True)
class _Style:
    size: float
    turn: int
    is_bold: bool
    cluster: int


class _Glyph(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    style: _Style
    opening: _Opening


def words_of(page: pypdfium2.PdfPage) -> list[Word]:
    """Each `turn` is from the page's own x axis."""
    with closing(page.get_textpage()) as text:
        glyphs = list(_glyphs(text.raw, page))
    openings = Counter(glyph.opening for glyph in glyphs)
    # Where spaces are drawn, a gap without one is no space, however narrow it is.
    draws_spaces = openings["gap"] <= 0.1 * openings["space"]
    # PDFium reorders right-to-left text and its spaces, so there only the places can be trusted.
    has_right_to_left = bool(RIGHT_TO_LEFT.search("".join(glyph.text for glyph in glyphs)))
    runs = _split(glyphs, 0.14 if has_right_to_left else 0.6)
    words = [_word(run, order, draws_spaces, has_right_to_left) for order, run in enumerate(runs)]
    _forget_lone_jumps(words)
    _join_drop_caps(words)
    _turn_vertical_writing(words)
    return list(_once(word for word in words if word.text))


def _once(words: Iterable[Word]) -> Iterator[Word]:
    """A shadow, or bold without a bold font, is the same word drawn again."""
    places: defaultdict[tuple[str, int], list[Word]] = defaultdict(list)
    for word in words:
        row, slack = round(word.baseline / 4), 0.1 * word.size
        near = (other for y in (row - 1, row, row + 1) for other in places[word.text, y])
        if all(math.dist((o.left, o.baseline), (word.left, word.baseline)) > slack for o in near):
            places[word.text, row].append(word)
            yield word


def _glyphs(text: Any, page: pypdfium2.PdfPage) -> Iterator[_Glyph]:
    box, x, y = raw.FS_RECTF(), c_double(), c_double()
    bounds, clusters = page.get_bbox(), Clusters(page)
    run, style = 0, _Style(0, 0, False, 0)
    opening: _Opening = ""
    for index in range(raw.FPDFText_CountChars(text)):
        character = chr(min(raw.FPDFText_GetUnicode(text, index), 0x10FFFF))
        if character.isspace():
            is_drawn = character not in "\r\n" and not raw.FPDFText_IsGenerated(text, index)
            opening = "space" if is_drawn else opening or ("gap" if character == " " else "line")
            continue
        raw.FPDFText_GetLooseCharBox(text, index, box)
        is_off_page = box.right < bounds[0] or box.left > bounds[2]
        if is_off_page or box.top < bounds[1] or box.bottom > bounds[3] or character in _UNSEEN:
            continue
        pointer = raw.FPDFText_GetTextObject(text, index)
        if run != (run := addressof(pointer.contents) if pointer else 0):
            style = _style(text, index, box, cluster_of(pointer))
            opening = "jump" if opening == "gap" else opening
        if style.cluster and clusters.is_repeat(style.cluster, run, character):
            continue
        raw.FPDFText_GetCharOrigin(text, index, x, y)
        if style.turn:
            left, baseline = turned(x.value, -y.value, style.turn)
            corners = ((a, -b) for a in (box.left, box.right) for b in (box.top, box.bottom))
            right = max(turned(*corner, style.turn)[0] for corner in corners)
        else:
            left, right, baseline = x.value, box.right, -y.value
            if style.cluster:
                right = max(right, clusters.right_edges.get(style.cluster, right))
        if math.isfinite(left + right + baseline + style.size):
            character = "-" if character in _LINE_END_HYPHENS else character
            glyph = _Glyph(character, left, max(left, right), baseline, style, opening)
            yield _by_its_shape(glyph, text, index) if "0" <= character <= "9" else glyph
            opening = ""


def _by_its_shape(digit: _Glyph, text: Any, index: int) -> _Glyph:
    """A font may have raised digits of its own, which are stored as plain ones."""
    left, right, bottom, top = (c_double() for _ in range(4))
    raw.FPDFText_GetCharBox(text, index, left, right, bottom, top)
    style, rise = digit.style, bottom.value + digit.baseline
    if style.turn or rise < 0.22 * style.size or top.value - bottom.value > 0.55 * style.size:
        return digit
    smaller = replace(style, size=0.7 * style.size)
    return digit._replace(baseline=digit.baseline - 0.35 * style.size, style=smaller)


def _style(text: Any, index: int, box: Any, cluster: int) -> _Style:
    matrix, name = raw.FS_MATRIX(), create_string_buffer(128)
    raw.FPDFText_GetMatrix(text, index, matrix)
    raw.FPDFText_GetFontInfo(text, index, name, len(name), None)
    nominal = raw.FPDFText_GetFontSize(text, index)
    size = abs(nominal) * math.hypot(matrix.c, matrix.d)
    shorter, longer = sorted((box.right - box.left, box.top - box.bottom))
    if not shorter / 3 < size < 8 * longer + 20:  # a bitmap font has a scale of its own
        size = longer
    degrees = math.degrees(math.atan2(matrix.b, matrix.a)) + 180 * (nominal < 0)
    square = round(degrees / 90) * 90
    turn = square if abs(degrees - square) < 10 else round(degrees)
    return _Style(max(size, 0.1), turn % 360, bool(_BOLD.search(name.value)), cluster)


def _split(glyphs: list[_Glyph], widest_gap: float) -> Iterator[list[_Glyph]]:
    word = glyphs[:1]
    left, right = (word[0].left, word[0].right) if word else (0, 0)
    for glyph in glyphs[1:]:
        first, size = word[0], glyph.style.size
        is_near = glyph.left < right + widest_gap * size and glyph.right > left - widest_gap * size
        is_alike = (
            abs(glyph.baseline - first.baseline) < 0.08 * size
            and abs(size - first.style.size) < 0.08 * size
            and glyph.style.turn == first.style.turn
        )
        has_accent = word[-1].text in _ACCENTS and glyph.left < right - 0.2 * size
        # PDFium may take kerning for a new line, and the rest of a cluster's width for a space.
        is_doubtful = glyph.opening and (
            glyph.opening == "line" or word[-1].style.cluster or UNSPACED.match(glyph.text)
        )
        is_touching = is_doubtful and glyph.opening != "space" and glyph.left < right + 0.14 * size
        is_apart = glyph.opening and not is_touching
        if is_near and ((is_alike and not is_apart) or has_accent or _is_mark(glyph.text)):
            word.append(glyph)
            left, right = min(left, glyph.left), max(right, glyph.right)
        else:
            yield word
            word, left, right = [glyph], glyph.left, glyph.right
    if word:
        yield word


def _is_mark(text: str) -> bool:
    return unicodedata.category(text[0]) == "Mn"


def _word(glyphs: list[_Glyph], order: int, draws_spaces: bool, is_reordered: bool) -> Word:
    text, first = "".join(glyph.text for glyph in glyphs), glyphs[0]
    if is_reordered and RIGHT_TO_LEFT.search(text):
        text = _as_shown(glyphs)
    elif is_reordered:
        text = _with_accents(sorted(glyphs, key=lambda glyph: glyph.left))
    elif not text.isascii():
        text = _with_accents(glyphs)
    letters = [glyph for glyph in glyphs if not _is_mark(glyph.text)] or glyphs
    is_cell = first.opening == "jump" and draws_spaces and not text[:1].islower()
    return Word(
        text if text.isascii() else well_formed(text),
        min(glyph.left for glyph in letters),
        max(glyph.right for glyph in letters),
        letters[-1].baseline,
        first.style.size,
        order,
        "cell" if is_cell else "space" if first.opening else "",
        first.style.is_bold,
        first.style.turn,
    )


def _with_accents(glyphs: list[_Glyph]) -> str:
    """TeX draws an accent, and then the letter under it."""
    texts = [glyph.text for glyph in glyphs]
    for number, (accent, letter) in enumerate(pairwise(glyphs)):
        if accent.text in _ACCENTS and letter.left < accent.right - 0.2 * letter.style.size:
            texts[number : number + 2] = letter.text.replace("ı", "i"), _ACCENTS[accent.text]
    return "".join(texts)


def _as_shown(glyphs: list[_Glyph]) -> str:
    """By their places, as the order that PDFium gives them depends on how they were drawn."""
    clusters: list[tuple[float, float, str]] = []
    marks = [glyph for glyph in glyphs if _is_mark(glyph.text) and not glyph.style.cluster]
    letters = (glyph for glyph in glyphs if glyph not in marks)
    for left, group in groupby(letters, lambda glyph: glyph.left):
        parts = list(group)
        text = "".join(part.text for part in parts)
        # PDFium reverses the letters of a ligature, unless it has split the ligature itself.
        if not parts[0].style.cluster and text != "الله":
            text = text[::-1]
        text = "".join(sorted(text, key=_is_mark))
        text = re.sub("^([اأإآ])ل$", r"ل\1", text)
        clusters.append((left, max(part.right for part in parts), text))
    clusters.sort()
    texts = [text for _, _, text in clusters]
    for mark in marks if clusters else ():
        middle = (mark.left + mark.right) / 2
        distances = [max(left - middle, middle - right) for left, right, _ in clusters]
        texts[distances.index(min(distances))] += mark.text
    return "".join(text[::-1] for text in texts)


def _forget_lone_jumps(words: list[Word]) -> None:
    """A table has several within a line or two, each after a few words. Prose has some too."""
    jumps, count = [], 0
    for before, word in pairwise(words):
        count += 1
        is_level = abs(word.baseline - before.baseline) < 0.2 * word.size
        if word.opening == "cell" and is_level and count <= _MOST_WORDS_IN_TIGHT_CELL:
            jumps.append(word)
        if word.opening == "cell" or not is_level:
            word.opening, count = word.opening and "space", 0
    for three in zip(jumps, jumps[1:], jumps[2:], strict=False):
        if abs(three[0].baseline - three[2].baseline) < 3.5 * three[0].size:
            for word in three:
                word.opening = "cell"


def _join_drop_caps(words: list[Word]) -> None:
    for capital, rest in pairwise(words):
        is_large = (
            len(capital.text) == 1 and capital.text.isupper() and capital.size > 2 * rest.size
        )
        is_beside = -rest.size < rest.left - capital.right < rest.size
        if is_large and is_beside and rest.size < capital.baseline - rest.baseline < capital.size:
            capital.text, rest.text = "", capital.text + rest.text


def _turn_vertical_writing(words: list[Word]) -> None:
    """Upright characters, each below the last, are a line that is turned clockwise."""
    upright = [word for word in words if not word.turn]
    is_stacked = [
        abs(word.left - above.left) < 1.2 * word.size
        and -word.size < word.baseline - above.baseline < 2 * word.size
        for above, word in pairwise(upright)
    ]
    single = sum(len(word.text) == 1 and bool(UNSPACED.match(word.text)) for word in upright)
    if min(single, sum(is_stacked)) < max(0.6 * len(words), 4):
        return
    line = upright[0]
    for word, goes_on in zip(upright, [False, *is_stacked], strict=True):
        if goes_on:
            line.text, line.right, word.text = line.text + word.text, word.baseline, ""
        else:
            line, word.turn = word, 270
            line.left, line.right, line.baseline = (
                word.baseline - word.size,
                word.baseline,
                -word.left,
            )
