"""Bytes to text."""

import codecs
import re

import chardet

from cagserver.documents.conversion import Conversion, Unreadable

# What editors and spreadsheets save. Rarer encodings would only win on short texts, by chance.
_ENCODINGS = (
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5", "cp932", "euc-jp", "cp949"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("koi8-r", "iso8859-2", "utf-8", "utf-8-sig", "ascii"),
)
_CERTAIN = 0.8
"""chardet's least confidence in Unicode or a declared encoding. Below it lie its guesses."""
# A terminal's colours, cursor moves and links, which a saved log or transcript keeps.
_TERMINAL_CODE = r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|\([AB0]|[=>78])"
_STRAY_BYTES = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)
}
# Browsers and mail clients read each of these as its superset, and so people use them.
_SUPERSETS = {"ascii": "cp1252", "iso8859-1": "cp1252", "iso8859-9": "cp1254", "tis-620": "cp874"}
_SUPERSETS |= {"gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949"}
_UNKNOWN_TO_PYTHON = {"windows-874": "cp874", "iso-8859-8-i": "cp1255"}


def codec_for(label: str) -> str:
    """What the `charset` of a header means. Raises `LookupError` or `ValueError` if nothing."""
    name = codecs.lookup(_UNKNOWN_TO_PYTHON.get(label, label)).name
    return _SUPERSETS.get(name, name)


def decode(data: bytes) -> Conversion:
    """Has a reason if the encoding is a guess, which no amount of text makes safe."""
    guesses = chardet.detect_all(
        re.sub(_TERMINAL_CODE.encode(), b"", data),  # or it takes the text for binary data
        ignore_threshold=True,
        max_bytes=len(data) + 1,
        include_encodings=_ENCODINGS,
        compat_names=False,
    )
    # Most legacy files are Windows-1252, and a few accents are little evidence to the contrary.
    best = max(guesses, key=lambda each: each["confidence"] * (1 + (each["encoding"] == "cp1252")))
    encoding, is_guess = best["encoding"] or "", bool(data) and best["confidence"] < _CERTAIN
    if is_guess and (text := _mixed(data, encoding)):
        encoding = "a mix of utf-8 and cp1252"
    else:
        try:
            text = data.decode(encoding)
        except (LookupError, UnicodeDecodeError):
            raise Unreadable("not text in a known encoding; save it as UTF-8") from None
    doubt = f"its encoding is guessed as {encoding}; to be sure, save it as UTF-8"
    return Conversion(re.sub(_TERMINAL_CODE, "", text), reason=doubt if is_guess else None)


def _mixed(data: bytes, guess: str) -> str:
    """UTF-8 with Windows-1252 pasted in. Other encodings hold a little UTF-8 by chance."""
    text = data.decode("utf-8-sig", "surrogateescape")
    stray = len(text) - len(text.encode("utf-8", "ignore").decode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - stray
    is_mixed = stray and valid and (guess == "cp1252" or valid > 4 * stray)
    return text.translate(_STRAY_BYTES) if is_mixed else ""
