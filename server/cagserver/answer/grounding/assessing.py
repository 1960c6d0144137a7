"""The verdict on a whole answer. What has to be backed depends on what the message asked for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from cagserver.answer.grounding.checker import (
    LONGEST_READ,
    Checker,
    Exchange,
    Finding,
    check_refusals,
    find_repeats,
)
from cagserver.answer.grounding.claims import Claim, claims_in
from cagserver.answer.grounding.intent import leaves_small_talk
from cagserver.answer.grounding.phrases import without_warning
from cagserver.answer.grounding.plan import Plan
from cagserver.answer.grounding.terms import FILE_NAME, changes_figures, figures, is_negated, terms
from cagserver.answer.grounding.tools import asks_for_details, clauses_in, excused_by_results
from cagserver.answer.grounding.verdict import Assessment, assess, cite
from cagserver.engines.protocol import Finish
from cagserver.retrieval.words import Stems, sentences, words

_SENTENCE_END = re.compile(r"""[.!?。！？|]['"”)*]*\s*\Z""")


async def assess_answer(
    checker: Checker, exchange: Exchange, plan: Plan, text: str, finish: Finish
) -> Assessment:
    if exchange.question.wants_json or exchange.question.is_prefilled or not text.strip():
        return Assessment("unchecked")
    if plan.intent == "task":
        return Assessment("unchecked" if plan.level == "off" else "chat")
    may_ask = exchange.question.tools and plan.level != "off"
    if may_ask and await exchange.run(asks_for_details, text):
        return Assessment("chat")
    split = clauses_in if exchange.question.has_new_results else claims_in
    claims = await exchange.run(split, text)
    if plan.level == "off":
        facts = _facts(claims) if plan.intent == "question" else []
        return cite("unchecked", await exchange.run(find_repeats, exchange, facts))
    if plan.intent == "question":
        # It only says the question again, or names a source.
        is_source = FILE_NAME.search(text) and "?" not in text
        if not claims and (is_source or words(text) == words(exchange.asked)):
            return Assessment("unsupported")
        findings = await _findings(checker, exchange, plan, claims, text, finish)
        findings = await exchange.run(_excused, exchange, findings)
        # "I cannot find that order" is the tool's answer, and no gap in the documents.
        if exchange.question.has_new_results and claims != _facts(claims):
            return cite("unchecked", findings)
        return assess(claims, findings)
    return await _assess_chat(checker, exchange, plan, claims, text, finish)


async def _assess_chat(
    checker: Checker,
    exchange: Exchange,
    plan: Plan,
    claims: Sequence[Claim],
    text: str,
    finish: Finish,
) -> Assessment:
    """Of small talk, a rewrite or an overview."""
    last = next((m.content for m in exchange.question.before[::-1] if m.role == "assistant"), "")
    if plan.intent == "rewrite" and without_warning(last) != last:
        return Assessment("unsupported")
    said = without_warning(last)[:LONGEST_READ]

    def is_factual(sentence: str) -> bool:
        # A weak model invents rules in small talk. An able one only chats, in words of its own.
        strays = plan.intent == "small_talk" and checker.is_model_weak
        return leaves_small_talk(sentence, exchange.asked) if strays else plan.intent == "rewrite"

    new = await exchange.run(_new_claims, claims, said, is_factual)
    findings = await _findings(checker, exchange, plan, new, text, finish, said)
    supports = {finding.support for finding in await exchange.run(_excused, exchange, findings)}
    if "unbacked" in supports:
        return Assessment("unsupported")
    is_known = plan.intent != "overview" and supports <= {"backed"}
    return Assessment("chat" if is_known else "unchecked", is_final="failed" not in supports)


async def _findings(
    checker: Checker,
    exchange: Exchange,
    plan: Plan,
    claims: Sequence[Claim],
    text: str,
    finish: Finish,
    said: str = "",
) -> list[Finding]:
    opens = plan.intent == "question" and not exchange.question.has_new_results
    findings = await exchange.run(check_refusals, exchange, claims)
    findings += await checker.check(exchange, _facts(claims), opens=opens, said=said)
    if plan.reads_results:
        findings = await exchange.run(excused_by_results, exchange.question, findings)
    if findings and finish.reason == "length" and findings[-1].support == "unbacked":
        last = findings[-1].claim
        is_cut = not text[last.end :].strip() and not _SENTENCE_END.search(last.text)
        # Half a sentence cannot be judged, but a figure in it can be wrong.
        if is_cut and not figures(last.text) - figures(findings[-1].evidence.text):
            findings[-1] = replace(findings[-1], support="unknown")
    return findings


def _facts(claims: Sequence[Claim]) -> list[Claim]:
    return [claim for claim in claims if not claim.is_refusal]


def _new_claims(
    claims: Sequence[Claim], last_answer: str, is_factual: Callable[[str], bool]
) -> list[Claim]:
    """Those that have to be backed, in a reply to something other than a question."""
    lines = _lines(last_answer, stems := Stems())

    def is_new(claim: str) -> bool:
        if changes_figures(claim, last_answer):
            return True
        own = terms(claim, stems)
        is_repeated = (own, is_negated(claim)) in lines
        return bool(own) and not is_repeated and is_factual(claim)

    return [claim for claim in claims if is_new(claim.text)]


def _lines(text: str, stems: Stems) -> list[tuple[set[str], bool]]:
    """The terms of each sentence, and whether it is negated."""
    return [(terms(text[a:b], stems), is_negated(text[a:b])) for a, b in sentences(text)]


def _excused(exchange: Exchange, findings: list[Finding]) -> list[Finding]:
    """What a client's system message says is not in the documents, and not made up either."""
    lines = _lines(exchange.system_message, stems := Stems())

    def is_given(claim: str) -> bool:
        added = terms(claim, stems) - terms(exchange.asked, stems)
        return bool(added) and any(added <= held and no == is_negated(claim) for held, no in lines)

    return [
        replace(each, support="unknown")
        if lines and each.support == "unbacked" and is_given(each.claim.text)
        else each
        for each in findings
    ]
