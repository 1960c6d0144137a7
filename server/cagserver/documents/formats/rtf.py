"""RTF, which xberg reads once the marks that it would misread are rewritten."""

import re

from cagserver.documents.conversion import PICTURES, Conversion
from cagserver.documents.formats import native
from cagserver.documents.formats.raised import LEVEL, LOWER, RAISE, levelled
from cagserver.documents.formats.symbol_fonts import SIGNS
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
_SYMBOL_FONT = re.compile(
    rb"\\f(\d+)[^;]{0,99}\\fcharset2\b[^;]{0,99}[ }](Symbol|W[a-z]+dings(?: 2)?)(?:;|\{\\\*)"
)
_SYMBOL_FIELD = re.compile(
    rb'\{\\field\{\\\*\\fldinst SYMBOL (\d{1,3}) \\\\f "([\w ]+)"[^{}]*\}\{\\fldrslt[^{}]*\}\}'
)
_TOKEN = re.compile(
    rb"\\u(?P<unicode>-?\d{1,5}) ?(?:\\'\w\w|\?)?|\\'(?P<byte>[0-9a-fA-F]{2})"
    rb"|\\(?P<word>[a-z]+-?\d*) ?|\\.|[{}]|(?P<text>[^\\{}\r\n]+)"
)


def convert_rtf(data: bytes) -> Conversion:
    data = _without_raw_bytes(data)
    data = _MISREAD.sub(lambda word: _IN_ITS_PLACE.get(word[0], word[0]), data)
    # The file spells each list item's label, which xberg would count wrongly. It becomes text.
    data, labelled = _LABEL.subn(rb"\g<look>{\g<label>}", data)
    if labelled:
        data = re.sub(rb"(?<!\\)\\(?:ls|ilvl)\d+(?=[\\{} \r\n])", rb"\\ltrch", data)
    data = _with_signs(data)
    losses = [PICTURES if re.search(rb"(?<!\\)\\pict\b", data) else None]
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


def _with_signs(data: bytes) -> bytes:
    """What a symbol font draws, as Unicode. A font lasts until the next, or its group's end."""

    def signs_of(name: bytes) -> dict[int, str]:
        return SIGNS.get(name.decode().lower(), {})

    def sign(signs: dict[int, str], code: int, otherwise: bytes) -> bytes:
        return _escaped(signs.get(code, "")) or otherwise

    def shown(token: re.Match[bytes]) -> bytes:
        if token[0] == b"{":
            open_fonts.append(open_fonts[-1])
        elif token[0] == b"}" and len(open_fonts) > 1:
            open_fonts.pop()
        elif re.fullmatch(rb"f\d+|plain|pict|fldinst", token["word"] or b""):
            is_definition = token.start() in definitions
            open_fonts[-1] = {} if is_definition else fonts.get(token["word"][1:], {})
        elif signs := open_fonts[-1]:
            if token["text"]:
                return b"".join(sign(signs, code, bytes([code])) for code in token[0])
            if token["byte"] or token["unicode"]:
                code = int(token["byte"], 16) if token["byte"] else int(token["unicode"]) % 2**16
                return sign(signs, code, token[0])
        return token[0]

    data = _SYMBOL_FIELD.sub(lambda field: sign(signs_of(field[2]), int(field[1]), field[0]), data)
    definitions = {font.start(): font for font in _SYMBOL_FONT.finditer(data)}
    fonts = {font[1]: signs_of(font[2]) for font in definitions.values()}
    open_fonts: list[dict[int, str]] = [{}]
    return _TOKEN.sub(shown, data) if fonts else data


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
    return rb"{\uc1\u%d?}" % (ord(mark) - 2**16 * (mark >= "\u8000")) if mark else b""
