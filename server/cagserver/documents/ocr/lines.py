"""One line of a scan: its words with their places, and whether the engine could read it."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
import regex

from cagserver.documents.layout.page import Word
from cagserver.documents.layout.prose import UNSPACED
from cagserver.documents.ocr.engine import LINE_HEIGHT, Characters, Corners, Pixels, read_line

_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹"
# The engine has some of the letters of Greek and Vietnamese, and leaves out the others.
_HALF_KNOWN = regex.compile(r"\p{Greek}{3}|[ơưƠƯ]")
_BETWEEN_WORDS = regex.compile(r"[\p{Latin}:]\p{Latin}")
_LEAST_CONFIDENCE = 0.8
_MOST_UNREAD = 0.1

_Letter = tuple[str, float]
"""With the x of its middle."""


@dataclass
class Line:
    words: list[Word]
    length: float
    """In heights of the line, which hold about three letters each."""
    confidence: float
    unread: float
    """The share of its ink that no character accounts for."""

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @property
    def is_legible(self) -> bool:
        """The engine skips a letter that it does not know, and stays sure of those that remain."""
        is_sure = self.confidence >= _LEAST_CONFIDENCE and self.unread <= _MOST_UNREAD
        return bool(self.words) and is_sure and not _HALF_KNOWN.search(self.text)


def sides(corners: Corners) -> list[float]:
    """Its width and its height."""
    return [float(np.linalg.norm(corners[n] - corners[0])) for n in (1, 3)]


def cut_out(pixels: Pixels, corners: Corners) -> Pixels:
    width, height = (max(side, 1) for side in sides(corners))
    target = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
    matrix = cv2.getPerspectiveTransform(corners.astype(np.float32), target)
    size = round(width), round(height)
    line = cv2.warpPerspective(
        pixels, matrix, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    length = min(max(round(LINE_HEIGHT * width / height), 8), 200 * LINE_HEIGHT)
    smoothing = cv2.INTER_AREA if height > LINE_HEIGHT else cv2.INTER_CUBIC
    return cv2.resize(line, (length, LINE_HEIGHT), interpolation=smoothing)


def line_at(pixels: Pixels, corners: Corners) -> Line:
    picture = cut_out(pixels, corners)
    found, blots = read_line(picture), _blots(picture)
    if len(blots):
        baseline = float(np.median(blots[:, 3]))
        em = (baseline - float(np.percentile(blots[:, 1], 10))) / 0.72  # a capital's height
    else:
        baseline, em = 0.75 * LINE_HEIGHT, 0
    em = min(max(em, 0.5 * LINE_HEIGHT), 1.1 * LINE_HEIGHT)
    words = _words(found, blots, baseline, em)
    scale = sides(corners)[0] / picture.shape[1]
    left, top = float(corners[[0, 3], 0].mean()), float(corners[:2, 1].mean())
    for word in words:
        word.left, word.right = left + scale * word.left, left + scale * word.right
        word.baseline, word.size = top + scale * word.baseline, scale * word.size
    length = picture.shape[1] / LINE_HEIGHT
    return Line(words, length, found.confidence, _unread(found, blots, em))


def _blots(line: Pixels) -> Pixels:
    """Left, top, right and bottom of each patch of ink that is the size of a letter."""
    _, ink = cv2.threshold(line, 0, 1, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)
    if np.concatenate([ink[0], ink[-1]]).mean() > 0.5:  # light on dark
        ink = 1 - ink
    left, top, width, height, _ = cv2.connectedComponentsWithStats(ink)[2][1:].T
    is_letter = (height > 0.2 * LINE_HEIGHT) & (height < LINE_HEIGHT)
    is_of_this_line = (top < 0.6 * LINE_HEIGHT) & (top + height > 0.35 * LINE_HEIGHT)
    boxes = np.stack([left, top, left + width, top + height], 1)
    return np.compress(is_letter & is_of_this_line, boxes, axis=0)


def _unread(found: Characters, blots: Pixels, em: float) -> float:
    if not (found.places and len(blots)):
        return float(len(blots) > 0)
    inked = np.concatenate([np.arange(left, right) for left, _, right, _ in blots])
    distances = np.abs(inked[:, None] - np.array(found.places)).min(1)
    return float((distances > (0.85 if UNSPACED.search(found.text) else 0.6) * em).mean())


def _words(found: Characters, blots: Pixels, baseline: float, em: float) -> list[Word]:
    words: list[Word] = []
    pitch, last = float(np.median(np.diff(found.places))) if len(found.places) > 4 else 0, -np.inf
    for letters in _split(found, blots, em):
        # A typewriter's space is as wide as its letters, and is no gap between cells.
        is_near, last = letters[0][1] - last < 2.5 * pitch, letters[-1][1]
        end = len("".join(letter for letter, _ in letters).rstrip(".,;:)"))
        start = _start_of_raised(letters[:end], blots, em)
        raised = letters[start:end]
        for part in filter(None, [letters[:start], raised, letters[end:]] if raised else [letters]):
            text = "".join(letter for letter, _ in part)
            half = (0.5 if UNSPACED.match(text) else 0.3) * em
            word = Word(text, part[0][1] - half, part[-1][1] + half, baseline, em, len(words))
            if part[0] is letters[0]:
                word.opening = "stretched" if is_near and not UNSPACED.match(text) else "space"
            else:
                word.left = words[-1].right
            if part is raised:
                word.text = unicodedata.normalize("NFKC", text)
                word.baseline, word.size = baseline - 0.35 * em, 0.65 * em
            words.append(word)
    return words


def _split(found: Characters, blots: Pixels, em: float) -> Iterator[list[_Letter]]:
    """At its spaces, and at those that the engine has missed."""
    ordered = blots[blots[:, 0].argsort()]
    starts, ends = np.maximum.accumulate(ordered[:-1, 2]), ordered[1:, 0]
    usual = np.median(ends - starts) if len(ends) else 0
    spaces = ((starts + ends) / 2)[ends - starts > max(0.27 * em, 3 * usual)]
    places = iter(found.places)
    for text in found.text.split():
        word: list[_Letter] = []
        for number, (letter, x) in enumerate(zip(text, places, strict=False), 1):
            if word:
                before, earlier = word[-1]
                is_far = x - earlier > (2 if UNSPACED.search(before + letter) else 1.6) * em
                # A narrow last letter may be placed beyond the middle of the space after it.
                may_part = number < len(text) and _BETWEEN_WORDS.fullmatch(before + letter)
                if is_far or (may_part and ((earlier < spaces) & (spaces < x)).any()):
                    yield word
                    word = []
            word.append((letter, x))
        yield word


def _start_of_raised(word: list[_Letter], blots: Pixels, em: float) -> int:
    """Where the digits at its end begin that are small and high beside the letter before them."""
    start = len(word)
    while start and word[start - 1][0] in _RAISED:
        start -= 1
    if start < len(word) or not len(blots):
        return start
    centres = blots[:, [0, 2]].mean(1)
    for start in range(max(len(word) - 2, 1), len(word)):
        if "".join(letter for letter, _ in word[start:]).isdigit():
            before = [x for letter, x in word[:start] if letter.isalnum()][-1:]
            found = [np.abs(centres - x).argmin() for x in (*before, *(x for _, x in word[start:]))]
            if before and len(set(found)) == len(found):
                (*_, baseline), *digits = blots[found]
                if all(bottom < baseline - 0.22 * em for *_, bottom in digits):
                    return start
    return len(word)
