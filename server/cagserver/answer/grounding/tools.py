"""What an answer may say beside the documents when the client has tools."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cagserver.answer.grounding.checker import Finding
from cagserver.answer.grounding.claims import Claim, claims_in
from cagserver.answer.grounding.terms import figures, figures_held, terms
from cagserver.prompt.question import Question
from cagserver.retrieval.words import Stems

_LONGEST_READ = 20_000
_JOINT = re.compile(r", (?:so|and|but|which means)(?: that)? |; |,? (?:because|since) ")
_WORD_BREAK = re.compile(r"_|(?<=[a-z])(?=[A-Z])")
_ASKS_FOR_DETAILS = re.compile(
    r"(?:(?:sure|of course|certainly)[,!] )?(?:(?:to|before I|so (?:that )?I can) [^,]{1,80}, )?"
    r"(?:(?:please (?:provide|give|share|tell|confirm|specify)(?: me)?(?: with)?"
    r"|I(?: will|['’]ll| would|['’]d)? need(?: to know)?) (?:your|the|which)(?: [\w'’-]+){1,4}"
    r"(?:,? so (?:that )?I can [\w ]{1,60})?"
    r"|I(?: can|['’]d be (?:happy|glad) to) (?:help|look|check)"
    r"(?: (?:you|with|that|this|it|up|into|for))*)[.!]?$",
    re.IGNORECASE,
)


def asks_for_details(text: str) -> bool:
    """It only asks the user for what a call needs, and so claims nothing."""
    claims = claims_in(text)
    is_asking = bool(claims) or text.rstrip().endswith(("?", "？"))
    return is_asking and all(
        _ASKS_FOR_DETAILS.match(claim.text) and not figures(claim.text) for claim in claims
    )


def clauses_in(text: str) -> list[Claim]:
    """One sentence often joins a tool's result to a rule, and only the rule can be cited."""
    return [
        replace(clause, start=start + clause.start, end=start + clause.end)
        for claim in claims_in(text)
        for start, end in _parts(text, claim)
        for clause in claims_in(text[start:end])
    ]


def _parts(text: str, claim: Claim) -> Iterator[tuple[int, int]]:
    start = claim.start
    for joint in _JOINT.finditer(text, claim.start, claim.end):
        yield start, joint.start()
        start = joint.end()
    yield start, claim.end


def excused_by_results(question: Question, findings: Sequence[Finding]) -> list[Finding]:
    """A claim that draws on a tool's result is not in the documents, and not made up either.

    Any claim may draw on a result that has just come: "tomorrow" shares no word with a date. After
    a further question, it must share a word or a figure with the calls and results.
    """
    used = [m.content for m in question.before if m.role == "tool"]
    used += [f"{call.name} {call.arguments}" for m in question.before for call in m.calls]
    stems, told = Stems(), _WORD_BREAK.sub(" ", "\n".join(used)[-_LONGEST_READ:])
    known = terms(told, stems) | figures_held(told)

    def is_excused(claim: str) -> bool:
        return question.has_new_results or bool(known & (terms(claim, stems) | figures(claim)))

    return [
        replace(each, support="unknown")
        if each.support == "unbacked" and is_excused(each.claim.text)
        else each
        for each in findings
    ]
