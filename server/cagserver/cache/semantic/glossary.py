"""The abbreviations that a corpus defines, so that "PTO" and "paid time off" read alike."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

_SHORT = r"[A-Z]{2,8}"
_LONG = r"[A-Za-z][A-Za-z '-]{3,100}"
_LONG_THEN_SHORT = re.compile(rf"\([\"“*_]{{0,3}}({_SHORT})s?[\"”*_]{{0,3}}\)")
_SHORT_THEN_LONG = re.compile(
    rf"\b({_SHORT})s?[\"”*_]{{0,3}} ?(?:[(:=|–—]|- |,? ?(?:stands for|is short for|means|or) )"
    rf"[ \"“*_]{{0,4}}({_LONG})"
)
# Not inside a path, a flag, an address or a code such as HR-204.
_USE = re.compile(r"(?<![\w./@`$=-])([A-Z]{2,8}|[a-z]{3,8}?)(s?)(?![\w/@`=-]|\.\w)")
_WORD = re.compile(r"[A-Za-z][A-Za-z']*")
_JOINERS = frozenset({"a", "an", "and", "as", "for", "in", "of", "on", "the", "to"})


class Glossary:
    def __init__(self, meanings: Mapping[str, str] | None = None) -> None:
        self._meanings = dict(meanings or {})

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Glossary":
        """Collect the definitions. An abbreviation that is defined in two ways is left out."""
        found: defaultdict[str, set[str]] = defaultdict(set)
        words: set[str] = set()
        for text in texts:
            words.update(_WORD.findall(text))
            for short, long in _definitions(text):
                found[short].add(" ".join(long).lower())
        meanings = {
            short: min(longs)
            for short, longs in found.items()
            if len({long.removesuffix("s") for long in longs}) == 1
        }
        # People type "pto" for PTO, but "car" is not CAR in a corpus that speaks of cars.
        lower = {short.lower(): long for short, long in meanings.items() if len(short) > 2}
        return cls(meanings | {short: long for short, long in lower.items() if short not in words})

    def expand(self, text: str) -> str:
        def spell(use: re.Match[str]) -> str:
            if use[0] in self._meanings:
                return self._meanings[use[0]]
            return self._meanings.get(use[1], use[1]) + use[2]

        return _USE.sub(spell, text)


def spelling(short: str, words: Sequence[str]) -> int:
    """How many of the leading words have the initials `short`, or 0. "Of" may lack its letter."""
    letters = short.lower()
    for count, word in enumerate(words, 1):
        if word[0].lower() == letters[0]:
            letters = letters[1:]
            if not letters:
                return count
        elif count == 1 or word.lower() not in _JOINERS:
            break
    return 0


def _definitions(text: str) -> Iterator[tuple[str, list[str]]]:
    for match in _LONG_THEN_SHORT.finditer(text):
        before = _WORD.findall(text[max(0, match.start() - 150) : match.start()])
        for count in range(len(match[1]), min(len(before), 2 * len(match[1])) + 1):
            if spelling(match[1], before[-count:]) == count:
                yield match[1], before[-count:]
                break
    for match in _SHORT_THEN_LONG.finditer(text):
        after = _WORD.findall(match[2])
        if count := spelling(match[1], after):
            yield match[1], after[:count]
