"""Reads a folder and checks each file against the folder's expected.json.

    python benchmarks/formats.py FOLDER

expected.json maps each path to {"contains": [phrases]} or {"fails": "words of the reason"}.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from cagserver.documents import Limits, Selection
from cagserver.documents.corpus import FileReport
from cagserver.documents.reader import read


def fault(expected: dict, report: FileReport | None, text: str) -> str | None:
    if report is None:
        return "no such file"
    outcome = f"{report.status}: {report.reason}"
    if "fails" in expected:
        refused = report.status == "failed" and expected["fails"] in outcome
        return None if refused else f"should fail as {expected['fails']!r}, but {outcome}"
    if report.status != "loaded":
        return outcome
    text = " ".join(text.split())
    missing = [phrase for phrase in expected["contains"] if " ".join(phrase.split()) not in text]
    return f"lacks {missing}" if missing else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    expectations = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    selection = Selection((folder,), exclude=("/expected.json",))
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            start = time.perf_counter()
            corpus = read(selection, Limits(), Path(cache))
            seconds.append(time.perf_counter() - start)
    reports = {report.path: report for report in corpus.files}
    texts = {document.path: document.text for document in corpus.documents}
    right = 0
    for path, expected in expectations.items():
        problem = fault(expected, reports.get(path), texts.get(path, ""))
        right += problem is None
        print(f"{path:32} {problem or 'ok'}")
    print(
        f"{right} of {len(expectations)} as expected; "
        f"read in {seconds[0]:.2f} s, and again from the cache in {seconds[1]:.2f} s"
    )
    return int(right < len(expectations))


if __name__ == "__main__":
    sys.exit(main())
