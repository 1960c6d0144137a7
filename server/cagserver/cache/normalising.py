"""Folds the differences between two spellings of a question that cannot change its answer."""

import re
import unicodedata

# Longer texts are pasted rather than typed, so they repeat exactly or not at all.
_LONGEST_FOLDED = 4000
_LITERAL = re.compile(r"""(```.*?(?:```|\Z)|`[^`]*`|"[^"]*"|“[^”]*”|(?<!\w)'[^']*'(?!\w))""", re.S)
_LOOKS_LIKE_CODE = re.compile(r"[{}=|<>\\]|\w[(\[]|\n[ \t]+\S|;\s*\n|\n.*\s--?\w")
_WORD_END = r"(?=[\s,'’]|[.?!:](?:\s|$)|$)"
_ORDINARY_CAPITAL = re.compile(rf"(?:(?:^[¿¡]?|(?<=[.?!] ))[^\W\d_]+|(?<= )I){_WORD_END}")
"""A sentence's first word, or the pronoun."""
_ODD_SPACING = re.compile(r"\s\s+|[^\S ]")
_TWO_LETTER_UNIT = re.compile(r"[KMGTP][bBm]")


def normalise(question: str) -> str:
    """Fold Unicode form, spacing and ordinary capitals. Code and quotations stay as they are."""
    if len(question) > _LONGEST_FOLDED:
        return question
    # NFC, not NFKC, which would turn x² into x2.
    parts = _LITERAL.split(unicodedata.normalize("NFC", question).replace("\r\n", "\n").strip())
    prose = parts[::2]
    if not any(map(_LOOKS_LIKE_CODE.search, prose)):
        prose = [_ODD_SPACING.sub(" ", part) for part in prose]
        words = prose[0].split()
        if len(parts) == 1 and len(words) > 2 and all(word[0].isupper() for word in words):
            prose = [" ".join(map(_uncapitalise, words))]  # Title Case tells nothing
    parts[::2] = [_ORDINARY_CAPITAL.sub(lambda it: _uncapitalise(it[0]), part) for part in prose]
    return "".join(parts)


def _uncapitalise(word: str) -> str:
    bare = word.strip("¿¡.,?!:")
    is_symbol = (len(bare) == 1 and bare not in "AI") or _TWO_LETTER_UNIT.fullmatch(bare)
    return word if is_symbol or bare[1:] != bare[1:].lower() else word.lower()
