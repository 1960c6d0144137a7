"""Differences that rule a match out, however alike the models find two questions."""

from itertools import pairwise

from cagserver.cache.semantic import english
from cagserver.cache.semantic.wording import Wording, stem

# People who word a question on their own do not agree on this many runs of three words.
_TEMPLATE_TRIPLES = 10

_CONTRASTS = [[frozenset(map(stem, sense)) for sense in group] for group in english.CONTRASTS]


def conflict(a: Wording, b: Wording) -> bool:
    return any(rule(a, b) or rule(b, a) for rule in _RULES)


def _literal(a: Wording, b: Wording) -> bool:
    return any(word.literal for word in a.beyond(b))


def _name(a: Wording, b: Wording) -> bool:
    """Compared by spelling, since Ann and Anne have one stem."""
    theirs = {word.text.lower().removesuffix("s") for word in b.words}
    return any(
        word.named and (word.key not in b.keys or word.text.lower().removesuffix("s") not in theirs)
        for word in a.words
    )


def _case(a: Wording, b: Wording) -> bool:
    """Mbps and MBps, or userId and userID. One side all in lower case is only lazy typing."""
    theirs = {word.text.lower(): word.text for word in b.words if not word.text.islower()}
    return any(
        theirs.get(word.text.lower(), word.text)[1:] != word.text[1:]
        for word in a.words
        if not word.text[1:].islower() and not word.text.isupper()
    )


def _negation(a: Wording, b: Wording) -> bool:
    return bool(a.keys & english.NEGATIONS) and not b.keys & english.NEGATIONS


def _contrast(a: Wording, b: Wording) -> bool:
    for senses in _CONTRASTS:
        ours, theirs = ({sense for sense in senses if sense & side.keys} for side in (a, b))
        if ours - theirs and theirs - ours:
            return True
    return False


def _prefix(a: Wording, b: Wording) -> bool:
    content = {word.key for word in b.content}
    return any(
        word.text.lower().startswith(prefix) and stem(word.text[len(prefix) :]) in content
        for word in a.beyond(b)
        for prefix in english.NEGATING_PREFIXES
    )


def _ask(a: Wording, b: Wording) -> bool:
    return bool(a.asks - b.asks) and bool(b.asks - a.asks)


def _roles(a: Wording, b: Wording) -> bool:
    """Two words have traded places, as in "from A to B" and "from B to A"."""
    ours, theirs = _neighbours(a), _neighbours(b)
    lost, gained = ours - theirs, theirs - ours
    return any(
        (p, y) in gained and (q, x) in gained and not {p, q} & {",", *english.COORDINATORS}
        for p, x in lost
        for q, y in lost
    )


def _direction(a: Wording, b: Wording) -> bool:
    ours, theirs = _neighbours(a), _neighbours(b)
    return any(
        p == "from" and ((q, x) in theirs - ours) for p, x in ours - theirs for q in ("to", "into")
    )


def _neighbours(wording: Wording) -> set[tuple[str, str]]:
    """Each content word, after the word that leads it."""
    words = [word for word in wording.words if word.key not in english.ARTICLES]
    pairs = {(before.key, word.key) for before, word in pairwise(words) if word.content}
    return pairs | {("", word.key) for word in words[:1]}


def _exchange(a: Wording, b: Wording) -> bool:
    """The same words, but for two that stand in each other's place."""
    ours, theirs = ([word.key for word in side] for side in a.edit(b))
    if len(ours) < 2 or {ours[0], ours[-1]} <= english.FUNCTION_WORDS:
        return False
    return theirs == [ours[-1], *ours[1:-1], ours[0]]


def _shuffle(a: Wording, b: Wording) -> bool:
    """The same words, in an order that moving one clause does not explain."""
    ours, theirs = ([word.key for word in side.sequence] for side in (a, b))
    broken = set(pairwise(ours)) - set(pairwise(theirs))
    telling = [pair for pair in broken if not english.FUNCTION_WORDS.issuperset(pair)]
    return set(ours) == set(theirs) and len(telling) > 2


def _pivot(a: Wording, b: Wording) -> bool:
    ours, theirs = ({word.key for word in side} for side in a.edit(b))
    return ours | theirs <= english.FUNCTION_WORDS and bool((ours - theirs) & english.PIVOTS)


def _tense(a: Wording, b: Wording) -> bool:
    ours, theirs = a.edit(b)
    if [w.key for w in ours if w.content] != [w.key for w in theirs if w.content]:
        return False
    tight = abs(len(ours) - len(theirs)) <= 1
    return tight and any(tense & a.keys and not tense & b.keys for tense in english.TENSES)


def _template(a: Wording, b: Wording) -> bool:
    """The same long text around different contents."""
    ours, theirs = ([word.key for word in side.sequence] for side in (a, b))
    shared = set(pairwise(pairwise(ours))) & set(pairwise(pairwise(theirs)))
    return len(shared) >= _TEMPLATE_TRIPLES and bool(a.beyond(b))


_RULES = (
    _literal,
    _name,
    _case,
    _negation,
    _contrast,
    _prefix,
    _ask,
    _roles,
    _direction,
    _exchange,
    _shuffle,
    _pivot,
    _tense,
    _template,
)
