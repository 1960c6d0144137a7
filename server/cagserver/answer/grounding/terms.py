"""The words, figures and names by which a claim is compared with a passage."""

import re
from collections import defaultdict
from unicodedata import normalize

import regex
from text_to_num import alpha2digit

from cagserver.retrieval.languages import language_of
from cagserver.retrieval.words import Stems, function_words, words

SPELT_NUMBERS = {"en", "de", "fr", "es", "pt", "it", "nl", "da"}
"""The languages in which they can be read."""
_PIECE = regex.compile(r"[\p{L}\p{M}]+|\d+|[.!?:\n|\"“]")
_LABEL = regex.compile(r"(?<!\p{L}[.'’])\b\p{Lu}\b(?![.'’-]\p{L})")
_ONE_LETTER_WORD = regex.compile(r"(?m)(?:(?<=(?:^|[.!?:|])\W{0,8})\b\p{Lu}|\bI)(?= \p{L})")
_ADDRESS = regex.compile(r"https?://[^\s<>()\[\]]*\w|(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
FILE_NAME = re.compile(r"(?<![\w./:@-])[\w./-]+\.(?:md|txt|pdf|docx|pptx|xlsx|csv|html)\b")
_GROUPING = regex.compile(r"(?<=\d)[.,'’\u00a0\u202f](?=\d{3}(?!\d))")
# `regex` knows digits that are too new for `float`.
_NUMBER = re.compile(r"\d{1,15}(?:[.,]\d{1,15})?")
_AFTERNOON = re.compile(r"\b(\d\d?)(?:[:.]\d\d)? ?p\.?m\b", re.IGNORECASE)
_LATE_HOUR = re.compile(r"\b(1[3-9]|2[0-3])[:.]\d\d\b")
_SCALES = {"cent": 0.01, "cents": 0.01, "pence": 0.01, "k": 1e3, "thousand": 1e3}
_SCALES |= {"million": 1e6, "billion": 1e9, "trillion": 1e12}
_AMOUNT = re.compile(rf"(?ai)\b(\d{{1,9}}(?:\.\d{{1,9}})?)(?: ?({'|'.join(_SCALES)})\b)?")
_PRICE = regex.compile(r"\p{Sc} ?(\d+(?:\.\d+)?)")
_CURRENCY_NAMES = {
    "$": r"dollars?|d[óo]lar(?:es)?|dollari|usd|доллар\w*|美元|ドル",
    "€": r"euros?|eur|евро|欧元|ユーロ",
    "£": r"gbp|英镑",
    "¥": r"yen|jpy|円",
}
_PRICED_IN = {
    sign: regex.compile(rf"(?i)\d ?(?:US-?)?(?:{spelt})(?![a-z])|\b(?=[a-z]{{3}} ?\d)(?:{spelt})")
    for sign, spelt in _CURRENCY_NAMES.items()
}
# Pounds are also a weight, so the word may back a price but claims none.
_MENTIONS = {
    sign: regex.compile(rf"(?i)(?<![a-z])(?:{spelt})(?![a-z])")
    for sign, spelt in (_CURRENCY_NAMES | {"£": r"gbp|英镑|pounds?|pence|sterling"}).items()
}
_SIGN = regex.compile(r"[\p{Sc}%‰≤≥]|[<>](?= ?\p{Sc}?\d)|(?<![\w)])[-−](?=\p{Sc}?\d)")
_PHONE_NUMBER = regex.compile(r"\d[\d ().-]{5,20}\d")
_NEGATION = regex.compile(r"\b(?:not?|never|none|nor|nobody|cannot|without|unless)\b|n['’]t\b")


def terms(text: str, stems: Stems) -> set[str]:
    """The stems of its content words."""
    found = words(text := in_digits(text))
    grammar = function_words(text, found) - labels(text)
    return {stems[word] for word in found if word not in grammar}


def labels(text: str) -> set[str]:
    """Letters that tell things apart, as in Plan A, and would pass for function words."""
    return {letter.casefold() for letter in _LABEL.findall(_ONE_LETTER_WORD.sub("", text))}


def in_digits(text: str, least: int = 2) -> str:
    """With its spelt numbers in digits, from `least` up: "one" is also a pronoun."""
    language = language_of(text)
    return str(alpha2digit(text, language, least)) if language in SPELT_NUMBERS else text


def figures(text: str) -> set[str]:
    """What a source must hold exactly: addresses, and numbers by value, so that 10:00 is 10."""
    numbers = _NUMBER.findall(_GROUPING.sub("", _ADDRESS.sub(" ", text)))
    values = {f"{float(number.replace(',', '.')):.15g}" for number in numbers} - {"0"}
    return values | {address.lower() for address in _ADDRESS.findall(text)}


def figures_held(text: str) -> set[str]:
    """Also the other ways to write them: 17:00 for 5 pm, or 2,000,000 for 2 million."""
    held = figures(in_digits(text, least=0))
    others = [float(hour) + 12 for hour in _AFTERNOON.findall(text)]
    others += [float(hour) - 12 for hour in _LATE_HOUR.findall(text)]
    others += [float(number) * scale for number, scale in _amounts(text) if scale != 1]
    millions = [float(each) for each in held if each.isdigit() and each.endswith("00000")]
    others += [value / scale for value in millions for scale in (1e6, 1e9)]
    joined = " ".join(regex.sub(r"\D", "", digits) for digits in _PHONE_NUMBER.findall(text))
    return held | {f"{value:.15g}" for value in others} | figures(joined)


def signs(text: str) -> set[str]:
    """Those that change what a figure means, and are no words: $, %, < and minus."""
    return {sign.replace("−", "-") for sign in _SIGN.findall(text)}


def changes_figures(claim: str, source: str) -> bool:
    is_rescaled = has_other_currency(claim, source) or has_other_scale(claim, source)
    return is_rescaled or bool(figures(claim) - figures_held(source))


def has_other_currency(claim: str, source: str) -> bool:
    """A source in which none is found may spell one that we cannot read."""
    held = _currencies(source)
    return bool(held) and any(
        not (sign in _MENTIONS and _MENTIONS[sign].search(source))
        for sign in _currencies(claim) - held
    )


def _currencies(text: str) -> set[str]:
    spelt = {sign for sign, name in _PRICED_IN.items() if name.search(text)}
    return spelt | set(regex.findall(r"\p{Sc}", normalize("NFKC", text)))


def has_other_scale(claim: str, source: str) -> bool:
    """$67 for 67 cents, or 5 billion for 5 million.

    A bare number proves nothing otherwise: its scale may be in a table's header, or after a range.
    """
    held: defaultdict[str, set[float]] = defaultdict(set)
    for number, scale in _amounts(source):
        held[number].add(scale)
    prices = _PRICE.findall(claim)
    return any(
        scale != 1 or (number in prices and max(held[number]) < 1)
        for number, scale in _amounts(claim)
        if number in held and not held[number] & {1, scale}
    )


def _amounts(text: str) -> list[tuple[str, float]]:
    return [(number, _SCALES.get(word.lower(), 1)) for number, word in _AMOUNT.findall(text)]


def names(text: str, stems: Stems) -> set[str]:
    """Words with a capital in the middle of an English sentence."""
    if language_of(text) != "en" or text.isupper() or text.istitle():
        return set()
    found, is_first = set(), True
    for piece in _PIECE.findall(text):
        if piece[0].isupper() and not is_first:
            found |= terms(piece, stems) if len(piece) > 1 else set()
        is_first = not piece[0].isalnum()
    return found


def is_negated(text: str) -> bool:
    return bool(_NEGATION.search(text.lower()))
