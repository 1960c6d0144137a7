"""RTF, which xberg reads once the marks that it would misread are rewritten."""

import re

from cagserver.documents.conversion import PICTURES, Conversion
from cagserver.documents.formats import native
from cagserver.documents.formats.raised import LEVEL, LOWER, RAISE, levelled
from cagserver.documents.formats.titles import titled

_LABEL = re.compile(
    rb"\{\\listtext(?:\\pard)?(?P<label>[^{}]*)\}(?P<look>(?:\\(?!u-?\d|par\b)[a-z]+-?\d*|\s)*)"
)
_SHIFT = re.compile(
    rb"[{}]|\\[\\{}]|\\(?P<word>super|sub|nosupersub|plain|up|dn|par|cell)(?![a-z])"
    rb"(?P<height>\d{1,4})? ?"
)
_RAW_BYTES = re.compile(rb"(?<!\\)\\bin(\d{1,9}) ?")
_SHIFTS = {b"super": RAISE, b"up": RAISE, b"sub": LOWER, b"dn": LOWER}
_MISREAD = re.compile(
    rb"\\[\\~_]|\\(?:deleted|striked|page|sect|column|e[mn]space|qmspace)(?![a-z])"
)
_IN_ITS_PLACE = {
    rb"\deleted": rb"\v",  # xberg keeps deleted text, but drops hidden text
    rb"\striked": rb"\strike",
    rb"\~": rb"\'20",  # a space and a hyphen at which no line breaks
    rb"\_": rb"\'2d",
    **dict.fromkeys((rb"\page", rb"\sect", rb"\column"), rb"\par"),
    **dict.fromkeys((rb"\emspace", rb"\enspace", rb"\qmspace"), rb"\tab"),
}
_SYMBOL_FONT = re.compile(rb"\{\\f(\d+)[^;]{0,99}\\fcharset2\b[^;]{0,99}\bSymbol;")
_SYMBOLS = "signs in the Symbol font, such as µ, are lost or read as letters; save it as .docx"


def convert_rtf(data: bytes) -> Conversion:
    data = _without_raw_bytes(data)
    data = _MISREAD.sub(lambda word: _IN_ITS_PLACE.get(word[0], word[0]), data)
    # The file spells each list item's label, which xberg would count wrongly. It becomes text.
    data, labelled = _LABEL.subn(rb"\g<look>{\g<label>}", data)
    if labelled:
        data = re.sub(rb"(?<!\\)\\(?:ls|ilvl)\d+(?=[\\{} \r\n])", rb"\\ltrch", data)
    losses = [
        PICTURES if re.search(rb"(?<!\\)\\pict\b", data) else None,
        _SYMBOLS if _has_symbols(data) else None,
    ]
    # xberg puts a space after a group, even inside a number, unless an empty one follows.
    data = re.sub(rb"(?<!\\)\}(?=[\r\n]*+[^{} \0])", b"}{}", _with_shifts_marked(data))
    text = levelled(native.to_markdown(data, ".rtf"))
    return titled(Conversion.of([text], losses), _stated_title(data))


def _without_raw_bytes(data: bytes) -> bytes:
    """A picture's bytes may spell anything, braces included."""
    pieces, position = [], 0
    while raw := _RAW_BYTES.search(data, position):
        pieces.append(data[position : raw.start()])
        position = raw.end() + int(raw[1])
    return b"".join([*pieces, data[position:]])


def _has_symbols(data: bytes) -> bool:
    """As a field or as text. A list's bullet does not count."""
    looks = rb"(?:\\(?!f\d|plain)[a-z]++-?\d*+|\s){0,40}+"
    fonts = _SYMBOL_FONT.findall(data)[:1]
    in_font = (rb"\\f%s\b%s(?:(?!Symbol;)[A-Za-z]|\\'(?!b7|3f))" % (font, looks) for font in fonts)
    return any(
        re.search(each, data) for each in (rb'SYMBOL (?!183)\d+ [^{}]{0,9}"Symbol"', *in_font)
    )


def _stated_title(data: bytes) -> str:
    title = re.search(rb"\{\\title (\S[^{}]*)\}", data)
    code_page = b"".join(re.findall(rb"\\ansicpg\d+", data[:200]))
    return native.to_markdown(rb"{\rtf1%s %s}" % (code_page, title[1]), ".rtf") if title else ""


def _with_shifts_marked(data: bytes) -> bytes:
    """A shift lasts until it is switched off or its group ends."""
    shifts = [""]

    def marked(token: re.Match[bytes]) -> bytes:
        before = shifts[-1]
        if token[0] == b"{":
            shifts.append(before)
        elif token[0] == b"}" and len(shifts) > 1:
            shifts.pop()
        elif word := token["word"]:
            is_level = word in (b"up", b"dn") and int(token["height"] or 6) < 6
            shifts[-1] = "" if is_level else _SHIFTS.get(word, "")
        if shifts[-1] == before:
            return token[0]
        return _escaped(before and LEVEL) + token[0] + _escaped(shifts[-1])

    return _SHIFT.sub(marked, data)


def _escaped(mark: str) -> bytes:
    return rb"{\uc1\u%d?}" % (ord(mark) - 2**16) if mark else b""
