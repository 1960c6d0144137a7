"""Shows a value through a spreadsheet's number format (ECMA-376 part 1, 18.8.31), in English."""

import calendar
import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|aaaa?|.', re.I | re.A
)
_TIME_PART = re.compile(r"y+|m+|d+|h+|s+|\[(h+|m+|s+)\]", re.I | re.A)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+\.?\d*)\]")
_COMPARE = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "=": operator.eq, "<>": operator.ne,
}  # fmt: skip
_JAPANESE_WEEKDAYS = {"aaa": "ddd", "aaaa": "dddd"}
_OTHER_CALENDARS = {"g", "e", "e-", "b"}  # an era, its year, and the Buddhist year
_DIGITS = ("0", "#", "?")
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)

Tokens = tuple[str, ...]


def displayed(value: str | float, code: str) -> str:
    sections = _sections(code)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        if len(sections) < 4 and "@" not in sections[-1]:
            return value
        return "".join(value if token == "@" else _literal(token) for token in sections[-1])
    number = Decimal(f"{value:.15g}")  # a spreadsheet's precision, which hides binary noise
    if not number.is_finite():
        return str(value)
    tokens, signed = _choose(sections, number)
    first = next(
        (token for token in tokens if token in _DIGITS or _TIME_PART.fullmatch(token)), "0"
    )
    try:
        if first not in _DIGITS:
            return _moment(number, tokens).strip()
        text = _number(abs(number), tokens).strip()
    except ArithmeticError:  # too large for a date, or for so many decimals
        return f"{number:f}"
    if not signed and number < 0:  # a colour that stands for the sign does not survive as text
        signed = text == displayed(-value, code)
    return f"-{text}" if signed and number < 0 and re.search("[1-9]", text) else text


@lru_cache(maxsize=1024)
def _sections(code: str) -> tuple[Tokens, ...]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(_JAPANESE_WEEKDAYS.get(token, token))
    return tuple(map(_gregorian, sections))


def _gregorian(tokens: list[str]) -> Tokens:
    lowered = {token.lower() for token in tokens}
    if lowered & _OTHER_CALENDARS and not lowered & {*_DIGITS, "general", "@"}:
        return _sections("yyyy-mm-dd hh:mm" if lowered & {"h", "hh"} else "yyyy-mm-dd")[0]
    return tuple(tokens)


def _choose(sections: tuple[Tokens, ...], number: Decimal) -> tuple[Tokens, bool]:
    """The section for this number, and whether it leaves the minus sign to us."""
    numeric = [tokens for tokens in sections[:3] if "@" not in tokens] or [("General",)]
    defaults = [(">" if len(numeric) == 3 else ">=", "0"), ("<", "0")]
    for index, tokens in enumerate(numeric[:-1]):
        stated = next(filter(None, map(_CONDITION.fullmatch, tokens)), None)
        comparison, bound = stated.groups() if stated else defaults[index]
        if _COMPARE[comparison](number, Decimal(bound)):
            return tokens, not (comparison in ("<", "<=") and Decimal(bound) <= 0)
    conditional = any(_CONDITION.fullmatch(token) for token in numeric[0])
    return numeric[-1], len(numeric) != 2 or (conditional and "-" not in numeric[-1])


def _literal(token: str) -> str:
    if len(token) == 1:
        return token
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    return {'"': token[1:-1], "\\": token[1], "_": " ", "*": "", "[": ""}.get(token[0], token)


def _rounded(number: Decimal, places: int) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-places), context=_ROUNDING)


def _number(number: Decimal, tokens: Tokens) -> str:
    number *= 100 ** tokens.count("%")
    slots = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not slots or any(token.lower() == "general" for token in tokens):
        return "".join(f"{number:f}" if t.lower() == "general" else _literal(t) for t in tokens)
    start = slots[0] - (tokens[slots[0] - 1 : slots[0]] == (".",))
    end = slots[-1] + 1
    if fraction := re.fullmatch(r"(.*?)[0#?]+/([1-9]\d*|[0#?]+)(.*)", "".join(tokens[start:])):
        body = _fraction(number, bool(fraction[1]), fraction[2])
        after: Tokens = _sections(fraction[3])[0] if fraction[3] else ()
    else:
        while tokens[end : end + 1] == (",",):
            number, end = number / 1000, end + 1
        body, after = _decimal(number, tokens[start:end]), tokens[end:]
    return "".join(map(_literal, tokens[:start])) + body + "".join(map(_literal, after))


def _fraction(number: Decimal, mixed: bool, below: str) -> str:
    whole = int(number) if mixed else 0
    if below[0] in _DIGITS:
        nearest = Fraction(number - whole).limit_denominator(10 ** len(below) - 1)
        top, bottom = nearest.as_integer_ratio()
    else:
        top, bottom = int(_rounded((number - whole) * int(below), 0)), int(below)
    if mixed and top in (0, bottom):
        return str(whole + top // bottom)
    return f"{whole or ''} {top}/{bottom}".strip()


def _decimal(number: Decimal, tokens: Tokens) -> str:
    for index, token in enumerate(tokens):
        if token.lower() in ("e+", "e-"):
            places = len("".join(tokens[:index]).partition(".")[2])
            significant = Context(prec=places + 1, rounding=ROUND_HALF_UP).plus(number)
            power = significant.adjusted() if number else 0
            mantissa = _rounded(significant.scaleb(-power), places)
            return f"{mantissa:f}E{power:+0{len(tokens) - index}d}"
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, decimals = tokens[:point], [token for token in tokens[point:] if token in _DIGITS]
    whole, _, part = f"{_rounded(number, len(decimals)):f}".partition(".")
    whole = whole.lstrip("0").zfill(before.count("0"))
    part = part.rstrip("0").ljust(decimals.count("0"), "0")
    if "," in before:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    else:  # digits fill their places from the right, around any literals, as in 000-0000
        pieces = []
        for token in reversed(before):
            pieces.append(whole[-1:] if token in _DIGITS else _literal(token))
            whole = whole[:-1] if token in _DIGITS else whole
        whole += "".join(reversed(pieces))
    return f"{whole}.{part}" if part else whole


def _moment(days: Decimal, tokens: Tokens) -> str:
    lowered = [token.lower() for token in tokens]
    places = lowered.count("0")
    seconds = _rounded(abs(days) * 86400, places)
    # Spreadsheets count a 29 February 1900 that never was.
    epoch = datetime.datetime(1899, 12, 31 if abs(days) < 60 else 30)
    moment = epoch + datetime.timedelta(seconds=int(seconds))
    twelve_hours = "am/pm" in lowered or "a/p" in lowered
    fields = {
        "d": moment.day,
        "h": (moment.hour % 12 or 12) if twelve_hours else moment.hour,
        "s": moment.second,
    }
    decimals = iter(f"{seconds:f}".partition(".")[2])
    units = {
        i: token.strip("[")[0] for i, token in enumerate(lowered) if _TIME_PART.fullmatch(token)
    }
    pieces = ["-" if days < 0 else ""]
    for index, token in enumerate(lowered):
        unit, width = units.get(index), len(token)
        if token in ("am/pm", "a/p"):
            pieces.append(token.upper().split("/")[moment.hour >= 12])
        elif unit is None:
            pieces.append(next(decimals) if token == "0" else _literal(tokens[index]))
        elif token.startswith("["):
            pieces.append(f"{int(seconds) // {'h': 3600, 'm': 60, 's': 1}[unit]:0{width - 2}}")
        elif unit == "y":
            pieces.append(str(moment.year)[0 if width > 2 else 2 :])
        elif unit in "dm" and width > 2:
            day, month = calendar.day_name[moment.weekday()], calendar.month_name[moment.month]
            pieces.append((day if unit == "d" else month)[: 3 if width == 3 else None])
        elif unit == "m":
            earlier = [other for i, other in units.items() if i < index]
            later = [other for i, other in units.items() if i > index]
            minutes = earlier[-1:] == ["h"] or later[:1] == ["s"]
            pieces.append(f"{moment.minute if minutes else moment.month:0{width}}")
        else:
            pieces.append(f"{fields[unit]:0{min(width, 2)}}")
    return "".join(pieces)
