"""Cuts an answer into the sentences that have to be backed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from cagserver.answer.grounding.intent import is_small_talk
from cagserver.answer.grounding.terms import FILE_NAME, figures, terms
from cagserver.retrieval.sentences import MOST_SENTENCES, sentence_spans
from cagserver.retrieval.words import Stems

Span = tuple[int, int]

_INVISIBLE = "\u2060"


def _pattern(*alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(alternatives), re.IGNORECASE | re.MULTILINE)


BULLET = _pattern(r"^ {0,20}(?:[-*+•>] +)?(?:\*\*|#{1,6} )?(?:(?:step )?\d{1,2}[.):] +(?=\S))?")
_HEADING = _pattern(r"#{1,6} .*", r"\*\*[^*\n]*[^*.!:\n]\*\*")
_SOURCE_LINE = _pattern(r"\[[^]\n]+\]", r"\W*sources?:.*")
_REFERENCES = re.compile(r"(?<=[.!?])(?: ?\[\d(?:, ?\d){0,8}\]){1,8}(?!\S)")
"""Only after a sentence. Within one, "[3]" may be the fact."""
_TABLE = re.compile(r"^(\|.*)\n\|[-:| ]+(?:\n\|.*)+", re.MULTILINE)
_BLOCK = re.compile(r"```.*?(?:```|\Z)|\S(?:(?!\n {0,20}\n|```).)*", re.DOTALL)
_YES_OR_NO = _pattern(
    r"(?:yes|no|ja|nein|oui|non|s[íì]|sim|não|да|нет|是的?|不是)\b",
    r"(?:certainly|sure|of course|absolutely), (?:you|it|they|we)\b",
)
_COURTESY = _pattern(
    r"(?:sure|certainly|of course|(?:great|good) question|I(?: am|['’]m) sorry)\W*$",
    r"(?:I apologi[sz]e|(?:es )?tut mir leid|(?:je suis )?désolée?|lo siento|извините"
    r"|к сожалению|很?抱歉|对不起|申し訳(?:あり|ござい)ません|すみません)\W*$",
    r"(?:I )?hope (?:this|that) ",
    r"I(?: am|['’]m) (?:glad|happy|here) "
    r"(?:(?:to|I (?:could|was able to)) (?:help|assist|answer|clarify|explain|hear|be of)"
    r"|(?:that |this |it )+(?:helps|helped)|you (?:asked|found)|if|for you)\b",
    r"(?:if you (?:have|need) [\w ,]{1,70})?(?:please |just )?"
    r"(?:let me know\b|(?:feel free|(?:do not|don['’]t) hesitate) to (?:ask|reach out)"
    r"(?: to)?(?: me| us)?(?=\W*$|,| (?:if|for|with|about|any\w*|more|again|at any)\b))",
)
_FURTHER_CLAUSE = _pattern(r"(?:[:;–—]| -|,(?= (?:[^\s,]+ ){3})) ?(?:and )?")
"""After a comma, up to three words are an item of a list."""
_TEXTS = (
    r"""(?:the |these |this )?(?:provided |given |["'][^"']{1,80}["'] )?"""
    r"(?:documents?|context|text|passages?|information)(?: provided| given)?"
)
_FRAMING = re.compile(
    rf"\A(?:(?:however|therefore|so|I['’]m sorry), (?:but )?|(?:the )?answer(?: is:?|:) "
    r"|here(?: is|['’]s) (?:a|the) (?:more )?"
    r"(?:(?:shorter|simpler|friendlier|formal|concise|rephrased) version|translation): "
    rf"|(?:according to|based on|as stated in) {_TEXTS},? "
    rf"|{_TEXTS} (?:states?|says?|mentions?)(?: that|:) )+",
    re.IGNORECASE,
)
_REFUSAL = _pattern(
    r"\bI(?: do| can| could)(?: ?not|n?['’]t) "
    r"(?:know|find|answer|see|tell|say|determine|have|help)",
    r"\bI(?: am|['’]m) (?:unable|not able|not sure)\b",
    rf"\b(?:{_TEXTS}|it|they) (?:do|does)(?: not|n['’]t) (?:\w+ly )?"
    r"(?:say|state|mention|specify|discuss|address|(?:\w+ ){1,3}(?:information|details?|answer))\b",
    r"\b(?:documents?|context)(?: provided)? (?:do|does)(?: not|n['’]t) "
    r"(?:provide|contain|include|list|give|have)\b",
    r"\bno (?:\w+ )?(?:mention|information (?:about|on|regarding|provided|given|available|in the))",
    r"\bnot (?:\w+ly )?(?:mentioned|specified|stated"
    rf"|(?:provided|given|listed|available|found) in {_TEXTS})\b"
    # "Expenses not specified here are paid in cash" is a rule.
    r"(?!(?: here| above| below| in \w+ \w+)? (?:is|are|must|will|can|may|need|require)s?\b)",
    r"\A(?:(?:it|that|this)(?: is|['’]s) )?(?:unknown|unclear|not known)\W*\Z",
    r"\bwei(?:ß|ss) (?:ich |es )?nicht|\bkeine (?:informationen|angaben?)",
    r"\bnicht (?:\w+ ){0,4}(?:angegeben|erwähnt)",
    r"\bne sais pas|\bne (?:mentionne|précise)(?:nt)? pas|\bno (?:lo )?sé\b|\bno (?:se )?menciona",
    r"не знаю|не указан|不知道|[没未]有?提[到及]|[分わ]かりません|記載されていません",
)
_SURVEY = _pattern(rf"(?:{_TEXTS}|it|they) (?:only )?(?:discuss|mention|focus)")
"""What the documents cover instead, which often follows a refusal."""
_CONJUNCTION = _pattern(
    r",? \b(?:but|however|although|though|yet|so|which|aber|mais|pero|но)\b,? |; ",
    r"，但是?|(?<=[すん])が、",
    r"(?:[,:]| ?[–—]| -) ?(?=(?:it is |it['’]s )?(?:probably|likely|typically|usually|generally) )",
)
_BEFORE_A_QUESTION = _pattern(
    r"(?s:.*)(?:[.!](?= )|\w(?=(?: ?[–—;]| -) ?(?:would|do|shall) (?:you|I) |, right\?))"
)
"""A short word may have hidden a sentence's end, or the question may be added to a statement."""
_AND = _pattern(r", and | and (?=\D)")
_SUBORDINATE = _pattern(r"(?:although|while|though|even|since|as|because|for|if)\b[^,]*, ")


@dataclass(frozen=True)
class Claim:
    start: int
    end: int
    text: str
    """Without emphasis, bullets, or words such as "According to the documents"."""
    is_refusal: bool
    """It says that the documents lack something."""


def claims_in(answer: str) -> list[Claim]:
    """Headings, questions and courtesies claim nothing, unless they hold a figure."""
    plain = _without_marks(answer)
    spans: list[Span] = []
    is_open = False
    for start, end in _statements(answer, plain):
        joins, is_open = is_open, _opens_the_next(plain[start:end])
        spans.append((spans.pop()[0] if joins else start, end))
    claims, has_refused = [], False
    tables = [table for table in _TABLE.finditer(answer) if figures(table[1])]
    for start, end in spans:
        text = " ".join(plain[start:end].replace("`", "").replace(_INVISIBLE, "").split())
        text = _FRAMING.sub("", text.replace(": - ", ": ")) or text
        # The figures in a table's header are claimed by each of its rows.
        text = "".join(f"{t[1]} " for t in tables if t.start() < start < t.end()) + text
        is_survey = has_refused and _SURVEY.match(text) and not figures(text)
        claims.append(Claim(start, end, text, bool(is_survey or _REFUSAL.search(text))))
        has_refused |= claims[-1].is_refusal
    return claims


def _without_marks(answer: str) -> str:
    """Of the same length. A bullet becomes a dash, so that its number ends no sentence."""
    dashed = BULLET.sub(
        lambda found: "- ".rjust(len(found[0])) if found[0].strip() else found[0], answer
    )
    plain = _REFERENCES.sub(lambda found: " " * len(found[0]), dashed)
    return re.sub(r"\*\*(?=[.,:;!?])", _INVISIBLE * 2, plain).replace("**", "  ")


def _statements(answer: str, plain: str) -> Iterator[Span]:
    headings: list[Span] = []
    in_sources = False
    for start, end in _sentences(plain):
        text = plain[start:end]
        line = answer[answer.rfind("\n", 0, start) + 1 : end + 2].partition("\n")[0].strip()
        is_file = FILE_NAME.fullmatch(text.strip("[]` "))
        in_sources = bool(_SOURCE_LINE.fullmatch(line) or (in_sources and is_file))
        if in_sources and not figures(FILE_NAME.sub("", text)):
            continue
        if not figures(text):
            if text.endswith(("?", "？")):
                text = stated[0] if (stated := _BEFORE_A_QUESTION.match(text)) else ""
            if _is_courtesy(text):
                continue
        if not any(map(str.isalnum, text)):
            continue
        if _HEADING.fullmatch(line) and not figures(text) and not _YES_OR_NO.fullmatch(text):
            headings.append((start, start + len(text)))
        else:
            headings = []
            yield from ((start + a, start + b) for a, b in _clauses(text))
    if headings:  # with nothing under it, "**Portland**" is the answer itself
        yield headings[0][0], headings[-1][1]


def _sentences(plain: str) -> Iterator[Span]:
    for block in _BLOCK.finditer(plain):
        spans = sentence_spans(block[0])
        if len(spans) > MOST_SENTENCES // 2:  # the items of a long list may have been joined
            spans = [(a + c, a + d) for a, b in spans for c, d in sentence_spans(block[0][a:b])]
        for first, last in spans:
            start = block.start() + first
            yield start + 2 * plain.startswith("- ", start), block.start() + last


def _is_courtesy(text: str) -> bool:
    """All of it: "I hope this helps: it is Lima" makes a claim."""
    while opening := _COURTESY.match(text):
        if not (further := _FURTHER_CLAUSE.search(text, opening.end())):
            return True
        text = text[further.end() :]
    return not _YES_OR_NO.match(text) and is_small_talk(text)


def _clauses(text: str) -> Iterator[Span]:
    """In "The documents do not say, but it is Lima", only the first part is a refusal."""
    gaps = []
    if refusal := _REFUSAL.search(text):
        gaps = [found.span() for found in _CONJUNCTION.finditer(text)] or _beside_a_figure(refusal)
        if opening := _SUBORDINATE.match(text):
            gaps = [(opening.end() - 2, opening.end()), *(g for g in gaps if g[0] >= opening.end())]
    edges = [0, *(edge for gap in gaps for edge in gap), len(text)]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        if start < end and not (gaps and _is_courtesy(text[start:end])):
            yield start, end


def _beside_a_figure(refusal: re.Match[str]) -> list[Span]:
    """ "And" mostly lists what is missing. In "It costs $35 and tips are not mentioned" it parts
    the refusal from a claim."""
    text = refusal.string
    before = [found.span() for found in _AND.finditer(text, 0, refusal.start())][-1:]
    after = [found.span() for found in _AND.finditer(text, refusal.end()) if "," in found[0]][:1]
    return [gap for gap in before if figures(text[: gap[0]])] + [
        gap for gap in after if figures(text[gap[1] :])
    ]


def _opens_the_next(text: str) -> bool:
    """It can be judged only with the sentence after it, as "Yes, you can." or a lead-in."""
    if word := _YES_OR_NO.match(text):
        return not terms(text[word.end() :], Stems()) - {"sure", "right", "correct"}
    return text.endswith((":", "：")) or bool(re.match(r"Here(?: is|['’]s| are) ", text))
