"""A question as the judge reads it: courtesies gone, abbreviations spelt out, split into words."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import Stemmer

from cagserver.cache.semantic import english
from cagserver.cache.semantic.glossary import Glossary, spelling
from cagserver.models.verifier import Verifier

# Longer texts are documents or templates, in which one changed word goes unnoticed.
MAX_WORDS = 64
MAX_CHARACTERS = 1000

_LIST_ITEM_WORDS = 6

_QUOTES = str.maketrans("‘’“”", "''\"\"")
_QUOTED = re.compile(r"""(`[^`]*`|"[^"]*")""")
_TOKEN = re.compile(
    r"""(?P<literal>`[^`]+` | "[^"]+" | (?<!\w)'[^']+'(?!\w)  # quoted
        | (?<![\w-])--?\w[\w-]*                  # a flag or a negative number
        | (?<![\w.?!])\.\w+                      # a dotfile or a fraction
        | (?<!\w)[~.]*(?:/[\w.-]*\w)+ | \w+(?:/[\w.-]*\w){2,}  # a path
        | \b[A-Za-z]+-\d[\w-]*                   # a code
        | \d+(?:[.,:/-]\d+)+ | \d+(?=[A-Za-z]{2,}\b)(?!st|nd|rd|th)
        | \w+(?:(?:[@\\=]|\.(?![A-Z][a-z]))\w+)+  # an address
        | \w*[\d_]\w*                            # a number or an identifier
        | (?<=\d)! | !(?=[=\w]) | (?<=\d\ )-(?=\ \d) | [^\w\s.,;:?!'"()–—…-]+)
      | (?P<word>\w+)(?:'s\b)?
      | [.,;:?!]""",
    re.VERBOSE,
)
_SAYS_WHO = re.compile(
    r"\b(?:my name is|call me|named|on behalf of|signed,?) (\w+)"
    r"|\b(?:i am|this is|it is) (\w+)(?=[,.;:!]| and | from |$)"
    r"|^(\w+) (?:here|speaking)\b|\b(?:thanks|thank you|regards|cheers)[,.!]? (\w+)\W*$",
    re.IGNORECASE,
)
_ASKS_MEANING = re.compile(
    r"^(?:(?:can|could) you (?:please )?)?(?:explain|define|describe|tell me about) (?!how|wh)",
    re.IGNORECASE,
)
_STATES_AIM = re.compile(
    r"^i (?:want|need|would like|am trying) to (?!be |know |find out )([^.,?!]+)[.!]?$",
    re.IGNORECASE,
)


def stem(word: str) -> str:
    # A stemmer may not be shared between threads, and costs nothing without its cache.
    return str(Stemmer.Stemmer("english", 0).stemWord(word.lower()))


_LIGHT_STEMS = frozenset(map(stem, english.LIGHT_WORDS))


@dataclass(frozen=True)
class Word:
    text: str
    key: str  # equal for words that count as the same
    literal: bool  # a number, code, symbol or quotation
    named: bool  # a proper name or an abbreviation
    content: bool


@dataclass(frozen=True)
class Wording:
    text: str
    words: tuple[Word, ...]

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(word.key for word in self.words)

    @cached_property
    def sequence(self) -> list[Word]:
        """The words in order, without articles and punctuation."""
        return [
            word
            for word in self.words
            if word.content or (word.key.isalpha() and word.key not in english.ARTICLES)
        ]

    @cached_property
    def content(self) -> list[Word]:
        return list({word.key: word for word in self.words if word.content}.values())

    @cached_property
    def asks(self) -> frozenset[str]:
        return frozenset(str(ask.lastgroup) for ask in english.ASKS.finditer(self.text.lower()))

    def beyond(self, other: "Wording") -> list[Word]:
        """The content words that `other` lacks."""
        return [word for word in self.content if word.key not in other.keys]

    def edit(self, other: "Wording") -> tuple[list[Word], list[Word]]:
        """What is left of each sequence without the beginning and the end that they share."""
        ours, theirs = list(self.sequence), list(other.sequence)
        for end in (0, -1):
            while ours and theirs and ours[end].key == theirs[end].key:
                del ours[end], theirs[end]
        return ours, theirs


def read(question: str, glossary: Glossary, vocabulary: Verifier) -> Wording | None:
    """None for what cannot be judged: too long, laid out as code, broken, not English or empty."""
    if len(question) > MAX_CHARACTERS or re.search(r"```|\n[ \t]+\S|[\ud800-\udfff]", question):
        return None
    text = unicodedata.normalize("NFC", question).translate(_QUOTES)
    if not _is_english(text, vocabulary):
        return None
    wording = _split(_plain(text, glossary), vocabulary)
    return wording if wording.content and len(wording.words) <= MAX_WORDS else None


def reconcile(wording: Wording, other: Wording, vocabulary: Verifier) -> Wording:
    """Respell `wording` where it only mistypes, splits, abbreviates or relists `other`."""
    if _swaps_list(wording.sequence, other.sequence):
        return other
    theirs = [word.text for word in other.words if word.text.isalpha()]
    text = wording.text
    for word in wording.content:
        differs = not word.literal and word.text.lower() not in map(str.lower, theirs)
        if differs and (spelt := _respelling(word, theirs, vocabulary)):
            text = re.sub(rf"\b{re.escape(word.text)}\b", spelt, text)
    return wording if text == wording.text else _split(text, vocabulary)


def _swaps_list(a: list[Word], b: list[Word]) -> bool:
    """Whether "X or Y" has become "Y or X", and nothing else has changed."""
    ours, theirs = [word.key for word in a], [word.key for word in b]
    if ours == theirs or sorted(ours) != sorted(theirs):
        return False
    return any(
        theirs == [*ours[:start], *ours[at + 1 : end], key, *ours[start:at], *ours[end:]]
        and not any(word.literal for word in a[start:end])  # operands and commands keep their order
        for at, key in enumerate(ours)
        if key in english.COORDINATORS
        for start in range(max(0, at - _LIST_ITEM_WORDS), at)
        for end in range(at + 2, at + 2 + _LIST_ITEM_WORDS)
    )


def _respelling(word: Word, theirs: list[str], vocabulary: Verifier) -> str | None:
    short = word.text.removesuffix("s")
    for start in range(len(theirs)):
        if len(short) > 2 and short.isupper() and (count := spelling(short, theirs[start:])):
            return " ".join(theirs[start : start + count])
        if word.text.lower() == "".join(theirs[start : start + 2]).lower():
            return " ".join(theirs[start : start + 2])
    if word.named or not word.text.islower() or vocabulary.knows(word.text):
        return None
    meant = (their for their in theirs if _is_typo(word.text, their.lower()))
    return next(filter(vocabulary.knows, meant), None)


def _is_typo(typed: str, meant: str) -> bool:
    """Whether one letter after the first was dropped, added, changed or swapped with the next."""
    if typed[0] != meant[0] or len(meant) < 5:
        return False
    while typed and meant and typed[0] == meant[0]:
        typed, meant = typed[1:], meant[1:]
    swapped = typed[:2][::-1] + typed[2:]
    return meant in (typed[1:], swapped) or meant[1:] in (typed, typed[1:])


def _is_english(text: str, vocabulary: Verifier) -> bool:
    if any(c.isalpha() and not unicodedata.name(c, "").startswith("LATIN") for c in text):
        return False
    words = re.findall(r"\b[^\W\d_]+\b", text)
    plain = [word.lower() for word in words if not word.isupper() or text.isupper()]
    native = sum(word in english.ENGLISH_MARKS for word in plain)
    foreign = sum(word in english.FOREIGN_MARKS for word in plain)
    if native or foreign:
        return native > foreign
    return 4 * sum(not vocabulary.knows(word) for word in plain) < len(words)


def _plain(text: str, glossary: Glossary) -> str:
    parts = _QUOTED.split(text)
    for index in range(0, len(parts), 2):  # quotations stay as they are
        parts[index] = glossary.expand(re.sub(r"\s+", " ", parts[index]))
        for pattern, plain in english.PLAIN_FORMS:
            parts[index] = pattern.sub(plain, parts[index])
    text = english.OPENING.sub("", "".join(parts).strip())
    while (shorter := english.CLOSING.sub("", text)) != text:
        text = shorter
    text = _STATES_AIM.sub(r"How do I \1?", _ASKS_MEANING.sub("What is ", text))
    return text[:1].upper() + text[1:] if re.match(r"(?:how|wh[a-z]+) ", text) else text


def _split(text: str, vocabulary: Verifier) -> Wording:
    people = {"".join(names).lower() for names in _SAYS_WHO.findall(text)}
    words: list[Word] = []
    for token in _TOKEN.finditer(text):
        spelt = token["word"] or token[0]
        lower = spelt.lower()
        if token["literal"] or lower in english.NUMBERS:
            key = english.NUMBERS.get(lower, spelt)
            words.append(Word(spelt, key, literal=True, named=False, content=True))
        elif not token["word"]:
            words.append(Word(spelt, spelt, literal=False, named=False, content=False))
        else:
            opens = not words or words[-1].text in ".?!:"
            # Case tells US from us, MB from Mb and plan A from plan a; "Pin" and "PIN" are one.
            capital = spelt != "I" and spelt[opens:] != lower[opens:]
            grammar = lower in english.FUNCTION_WORDS and not (capital and spelt.isupper())
            cased = capital and len(spelt) <= 2 and not grammar
            named = not grammar and (capital or lower in people or vocabulary.is_name(lower))
            key = spelt if cased else lower if grammar else stem(lower)
            content = not grammar and (named or key not in _LIGHT_STEMS)
            words.append(Word(spelt, key, literal=False, named=named, content=content))
    return Wording(text, tuple(words))
