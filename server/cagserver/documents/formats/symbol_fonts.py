"""Fonts that draw signs in the place of letters, so that 5 µg is stored as 5 mg, and ✓ as ü."""

import string


def _signs(stored: str, shown: str) -> dict[int, str]:
    """A font's letters may also be stored in the private use area."""
    pairs = zip(map(ord, stored), shown, strict=True)
    return {start + code: sign for code, sign in pairs for start in (0, 0xF000)}


_AS_STORED = string.digits + " %()+,-./<=>°±"
SIGNS = {
    "symbol": _signs(
        string.ascii_letters + "£®³´·¸¹»¥¬«ÞÖåÒÓÔâãä" + _AS_STORED,
        "αβχδεφγηιϕκλµνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ≤→≥×-÷≠≈∞←↔⇒√∑®©™®©™" + _AS_STORED,
    ),
    "wingdings": _signs("oq¨àèûüýþJL§Ø", "☐☐☐→→✗✓☒☑☺☹--"),
    "wingdings 2": _signs("OPRST£", "✗✓☑☒☒☐"),
    "webdings": _signs("ar", "✓✗"),
}


def in_font(text: str, font: str | None) -> str:
    signs = SIGNS.get((font or "").lower())
    return text.translate(signs) if signs else text
