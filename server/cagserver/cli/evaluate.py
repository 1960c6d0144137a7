"""`cag eval`: which way of answering is best for the operator's own documents."""

import re
import statistics
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

from cagserver.api.client import Client, Refused, Reply, fetch_reply
from cagserver.cli.options import AsJson, Config, StateDir, Url
from cagserver.cli.output import say, show_json, show_table, tracked
from cagserver.settings import TenantOptions

_COLUMNS = [
    ("question", "questions"),
    ("answers", "answer", "expected", "expected_answer", "expected_answers"),
]
# Scripts without spaces are compared by character, numbers whole, and all else by word.
_WORD = re.compile(
    r"[\u0e00-\u0e7f\u3040-\u9fff]|\d+(?:\.\d+)*|[^\W\d_\u0e00-\u0e7f\u3040-\u9fff]+"
)
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")


def is_right(answer: str, expected: Sequence[str]) -> bool:
    """Whether the answer holds the words of any expected one, in a row."""
    return any(
        (words := _words(each)) and f" {words} " in f" {_words(answer)} " for each in expected
    )


def _words(text: str) -> str:
    words = _WORD.findall(_THOUSANDS.sub("", unicodedata.normalize("NFKC", text).casefold()))
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words)


def evaluate(
    file: Annotated[Path, typer.Argument(help="JSON Lines or CSV, with question and answers.")],
    limit: Annotated[int | None, typer.Option(min=1, help="Ask this many, evenly spread.")] = None,
    focus_tokens: Annotated[
        int, typer.Option(min=1, help="The budget that the focus column is tried with.")
    ] = TenantOptions().focus_tokens,
    max_tokens: Annotated[int, typer.Option(min=1, help="Each answer's limit.")] = 128,
    clients: Annotated[int, typer.Option(min=1, max=64, help="Questions asked at once.")] = 1,
    as_json: AsJson = False,
    url: Url = None,
    config: Config = None,
    state_dir: StateDir = None,
) -> None:
    """Compare full mode, full mode with focus, and retrieval on questions with known answers.

    An answer is right if it contains an expected one; "|" separates several in a CSV cell.
    Nothing is read from the answer caches or stored in them. The key is CAG_API_KEY.
    """
    from cagserver.documents.question_files import read_rows

    rows = read_rows(file, _COLUMNS)
    if limit and limit < len(rows):
        rows = [rows[number * len(rows) // limit] for number in range(limit)]
    cases = [(str(row["question"]), _expected(row["answers"])) for row in rows]
    client = Client(url, config, state_dir)
    ways: dict[str, dict[str, Any]] = {
        "full": {"mode": "full", "focus_tokens": 0},
        "focus": {"mode": "full", "focus_tokens": focus_tokens},
        "retrieval": {"mode": "retrieval"},
    }
    results = {}
    for way, overrides in ways.items():
        fields = {"max_tokens": max_tokens, "cag": overrides}
        try:
            results[way] = _score(cases, _ask_all(client, cases, fields, clients, way))
        except Refused as refusal:
            if refusal.body["error"]["param"] != "cag":
                raise
            results[way] = {"unavailable": str(refusal)}
    return show_json(results) if as_json else _show(results)


Case = tuple[str, list[str]]


def _expected(answers: object) -> list[str]:
    return [str(each) for each in answers] if isinstance(answers, list) else str(answers).split("|")


def _ask_all(
    client: Client, cases: Sequence[Case], fields: dict[str, Any], clients: int, way: str
) -> list[Reply]:
    pool = ThreadPoolExecutor(clients)
    try:
        bodies = [fields | {"messages": [{"role": "user", "content": text}]} for text, _ in cases]
        pending = [pool.submit(fetch_reply, client, body, "no-store") for body in bodies]
        return [each.result() for each in tracked(pending, f"Asking ({way})")]
    finally:
        pool.shutdown(cancel_futures=True)


def _score(cases: Sequence[Case], replies: Sequence[Reply]) -> dict[str, Any]:
    judged = [
        {
            "question": question,
            "expected": expected,
            "answer": reply.answer,
            "right": is_right(reply.answer, expected),
            "sources": [source["path"] for source in reply.cag["sources"]],
        }
        for (question, expected), reply in zip(cases, replies, strict=True)
    ]
    usages = [reply.usage for reply in replies]
    return {
        "accuracy": statistics.fmean(each["right"] is True for each in judged),
        "first_token_seconds": statistics.median(each.first_token_seconds for each in replies),
        "seconds": statistics.median(each.seconds for each in replies),
        "prompt_tokens": statistics.fmean(usage["prompt_tokens"] for usage in usages),
        "cached_tokens": statistics.fmean(
            u["prompt_tokens_details"]["cached_tokens"] for u in usages
        ),
        "completion_tokens": statistics.fmean(usage["completion_tokens"] for usage in usages),
        "questions": judged,
    }


def _show(results: dict[str, dict[str, Any]]) -> None:
    ran = {way: result for way, result in results.items() if "questions" in result}
    for way, result in ran.items():
        for wrong in (each for each in result["questions"] if not each["right"]):
            say(f"Wrong ({way}): {wrong['question']}\n  expected: {' | '.join(wrong['expected'])}")
            say(f"  answered: {' '.join(wrong['answer'].split())[:300]}")
    say()
    measures = [
        ("Right", "accuracy", "{:.0%}"),
        ("First token, median", "first_token_seconds", "{:.2f} s"),
        ("Whole answer, median", "seconds", "{:.2f} s"),
        ("Prompt tokens, mean", "prompt_tokens", "{:,.0f}"),
        ("  of them warm", "cached_tokens", "{:,.0f}"),
        ("Answer tokens, mean", "completion_tokens", "{:,.0f}"),
    ]
    show_table(
        [f"{len(ran['retrieval']['questions'])} questions", *(f">{way}" for way in ran)],
        [[label, *(form.format(r[name]) for r in ran.values())] for label, name, form in measures],
    )
    for reason in {result["unavailable"] for result in results.values() if "unavailable" in result}:
        say(reason)
