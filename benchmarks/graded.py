"""Seeded questions, and their answers from several ways of serving: saved, graded and paired."""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path

from cagserver.cli.grading import is_right
from cagserver.documents.corpus import Corpus, Document
from retrieval import Question

ANSWER_TOKENS = 24
BASELINE = "model"


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("data", type=Path, help="a folder with kb/ and questions.jsonl")
    made.add_argument("out", type=Path, help="answers are added to this file; a run resumes it")
    made.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    made.add_argument("--articles", type=int, default=5, help="how many, shortest first")
    made.add_argument("--questions", type=int, default=60)
    return made


def draw(
    corpus: Corpus, questions: list[Question], options: argparse.Namespace
) -> tuple[list[Document], list[Question]]:
    """Fewer questions are the first of the same draw."""
    documents = sorted(corpus.documents, key=lambda each: len(each.text))[: options.articles]
    paths = {document.path for document in documents}
    about = list({q.question: q for q in questions if q.document in paths}.values())
    random.Random(0).shuffle(about)
    return sorted(documents, key=lambda each: each.path), about[: options.questions]


def worded(asked: Question) -> str:
    return f"{asked.question} Answer in a few words."


class Answers:
    def __init__(self, path: Path) -> None:
        self._path = path
        lines = path.read_text("utf-8").splitlines() if path.exists() else []
        self._rows = [json.loads(line) for line in lines]

    def missing(self, way: str, questions: Sequence[Question]) -> list[Question]:
        answered = self._of(way)
        return [asked for asked in questions if asked.question not in answered]

    def add(self, way: str, asked: Question, answer: str) -> None:
        row = {"way": way, "question": asked.question, "accepted": asked.answers, "answer": answer}
        self._rows.append(row)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def report(self) -> None:
        """Each way beside the model's own KV, on the questions that both answered."""
        baseline = self._of(BASELINE)
        for way in dict.fromkeys(row["way"] for row in self._rows if row["way"] != BASELINE):
            other = self._of(way)
            pairs = [(baseline[question], other[question]) for question in baseline.keys() & other]
            print(
                f"{way}: {sum(new[1] for _, new in pairs)} of {len(pairs)} right, against "
                f"{sum(old[1] for old, _ in pairs)} with the model's KV. "
                f"Won {sum(new[1] > old[1] for old, new in pairs)}, "
                f"lost {sum(new[1] < old[1] for old, new in pairs)}; "
                f"{sum(new[0] != old[0] for old, new in pairs)} answers changed."
            )

    def _of(self, way: str) -> dict[str, tuple[str, bool]]:
        return {
            row["question"]: (
                row["answer"].strip(),
                is_right(row["answer"], row["accepted"], row["question"]),
            )
            for row in self._rows
            if row["way"] == way
        }
