"""`cag eval`: which way of answering is best for the operator's own documents."""

import json
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cagserver.api.client import Client, Refused, Reply, fetch_reply
from cagserver.cli.options import AsJson, Config, StateDir, Url
from cagserver.cli.output import say, show_json, show_table, tracked
from cagserver.errors import CagError
from cagserver.settings import TenantOptions

_COLUMNS = [
    ("question", "questions"),
    ("answers", "answer", "expected", "expected_answer", "expected_answers"),
]
_WRITTEN_QUESTIONS = 20

Case = tuple[str, list[str]]
"""A question and its right answers. With none, it should be declined."""


class Way(StrEnum):
    full = "full"
    focus = "focus"
    retrieval = "retrieval"


def evaluate(
    file: Annotated[
        Path | None,
        typer.Argument(help="JSON Lines or CSV, with question and answers. Unset: model-made."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Ask this many, evenly spread.")] = None,
    ways: Annotated[list[Way] | None, typer.Option("--way", help="Try only these.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write the questions to this new file.")] = None,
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

    "|" separates several right answers in a CSV cell. A row with no answer should be declined.
    Without a file, the model writes 20 questions from the documents. Nothing is read from the
    answer caches or stored in them. The key is CAG_API_KEY.
    """
    from cagserver.cli.model_questions import spread, write_questions
    from cagserver.documents.question_files import read_rows

    if save and save.exists():
        raise CagError(f"{save} exists. Name a new file.")
    rows = read_rows(file, _COLUMNS) if file else []
    cases = [
        (str(r["question"]), _expected(r["answers"])) for r in spread(rows, limit or len(rows))
    ]
    client = Client(url, config, state_dir)
    cases = cases or write_questions(client, limit or _WRITTEN_QUESTIONS)
    if save:
        _save(cases, save, model_made=not file)
    overrides: dict[Way, dict[str, Any]] = {
        Way.full: {"mode": "full", "focus_tokens": 0},
        Way.focus: {"mode": "full", "focus_tokens": focus_tokens},
        Way.retrieval: {"mode": "retrieval"},
    }
    results: dict[str, dict[str, Any]] = {}
    for way in dict.fromkeys(ways or Way):
        fields = {"max_tokens": max_tokens, "cag": overrides[way]}
        try:
            replies = _ask_all(client, cases, fields, clients, way)
            results[way] = {"model_made": not file} | _score(cases, replies)
        except Refused as refusal:
            if refusal.body["error"]["param"] != "cag":
                raise
            results[way] = {"unavailable": str(refusal)}
    return show_json(results) if as_json else _show(results)


def _save(cases: Sequence[Case], path: Path, *, model_made: bool) -> None:
    rows = [{"question": q, "answers": answers, "model_made": model_made} for q, answers in cases]
    try:
        path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in rows), "utf-8")
    except OSError as error:
        raise CagError(f"Cannot write {path}: {error.strerror}.") from None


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


def _judge(case: Case, reply: Reply) -> dict[str, Any]:
    from cagserver.cli.grading import is_right

    (question, expected), verdict = case, reply.cag["verdict"]
    is_declined = verdict == "declined"
    says_so = not is_declined and is_right(reply.answer, expected, question)
    return {
        "question": question,
        "expected": expected,
        "answer": reply.answer,
        "verdict": verdict,
        "right": says_so if expected else is_declined,
        "sources": [source["path"] for source in reply.cag["sources"]],
    }


def _score(cases: Sequence[Case], replies: Sequence[Reply]) -> dict[str, Any]:
    judged = [_judge(case, reply) for case, reply in zip(cases, replies, strict=True)]
    right = [each["verdict"] for each in judged if each["right"]]
    missed = [each["verdict"] for each in judged if not each["right"]]
    usages = [reply.usage for reply in replies]
    return {
        "accuracy": len(right) / len(judged),
        "right": len(right),
        "rightly_backed": right.count("supported"),
        "rightly_declined": right.count("declined"),
        "wrong": len(missed) - missed.count("declined"),
        "wrongly_backed": missed.count("supported"),
        "declined": missed.count("declined"),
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
        for each in (each for each in result["questions"] if not each["right"]):
            kind = "Declined" if each["verdict"] == "declined" else "Wrong"
            say(f"{kind} ({way}): {each['question']}")
            say(f"  expected: {' | '.join(each['expected']) or 'to be declined'}")
            say(f"  {each['verdict']}: {' '.join(each['answer'].split())[:300]}")
    say()
    measures = [
        ("Right", "right", "{}"),
        ("  with sources", "rightly_backed", "{}"),
        ("  by declining", "rightly_declined", "{}"),
        ("Wrong", "wrong", "{}"),
        ("  wrongly backed", "wrongly_backed", "{}"),
        ("Declined, though answerable", "declined", "{}"),
        ("Share right", "accuracy", "{:.0%}"),
        ("First token, median", "first_token_seconds", "{:.2f} s"),
        ("Whole answer, median", "seconds", "{:.2f} s"),
        ("Prompt tokens, mean", "prompt_tokens", "{:,.0f}"),
        ("  of them warm", "cached_tokens", "{:,.0f}"),
        ("Answer tokens, mean", "completion_tokens", "{:,.0f}"),
    ]
    if first := next(iter(ran.values()), None):
        kind = "model-made questions" if first["model_made"] else "questions"
        show_table(
            [f"{len(first['questions'])} {kind}", *(f">{way}" for way in ran)],
            [[label, *(form.format(r[n]) for r in ran.values())] for label, n, form in measures],
        )
    for reason in {result["unavailable"] for result in results.values() if "unavailable" in result}:
        say(reason)
