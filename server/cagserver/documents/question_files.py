"""Files of questions, as operators keep them: JSON Lines, JSON, CSV, or one question a line."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cagserver.documents.conversion import Unreadable
from cagserver.documents.formats.encodings import decode
from cagserver.errors import CagError

log = logging.getLogger(__name__)

Row = dict[str, Any]


def read_rows(path: Path, columns: Sequence[Sequence[str]]) -> list[Row]:
    """Rows keyed by each column's first name. A column may go by any of its names."""
    try:
        data = path.read_bytes()
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise Unreadable("it is an Office file or an archive; save it as CSV UTF-8")
        decoded = decode(data)
    except OSError as error:
        raise CagError(f"Cannot read {path}: {error.strerror}.") from None
    except Unreadable as error:
        raise CagError(f"Cannot read {path}: {error}.") from None
    if decoded.reason:
        log.warning("%s: %s.", path, decoded.reason)
    text = decoded.text
    is_json = path.suffix.lower().startswith(".json") or re.match(r'\s*(\{|\[\s*[{"])', text)
    try:
        rows = [
            _picked(row, columns, f"{path}, {place}")
            for place, row in (
                _json_rows(text, path) if is_json else _table_rows(text, columns, path)
            )
        ]
    except (csv.Error, RecursionError) as error:
        raise CagError(f"Cannot read {path}: {error}.") from None
    if not rows:
        raise CagError(f"{path} holds no rows. It needs {_named(columns)}.")
    return rows


def read_questions(path: Path) -> list[str]:
    return [str(row["question"]) for row in read_rows(path, [("question", "questions")])]


def _json_rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """One array, or one object a line."""
    is_array = text.lstrip().startswith("[")
    for number, line in enumerate([text] if is_array else re.split(r"\r\n?|\n", text)):
        try:
            value = json.loads(line) if line.strip() else []
        except json.JSONDecodeError as error:
            place = f"{path}, line {number + error.lineno}"
            fix = "It needs one array, or one object a line"
            raise CagError(f"{place} is not valid JSON: {error.msg}. {fix}.") from None
        for place_number, row in enumerate(value if isinstance(value, list) else [value], 1):
            yield f"item {place_number}" if is_array else f"line {number + 1}", row


def _table_rows(
    text: str, columns: Sequence[Sequence[str]], path: Path
) -> Iterator[tuple[str, Row]]:
    """The header tells the delimiter, and whatever stands above it is a title."""
    lines = io.StringIO(text, newline="").readlines()
    opening = [_folded(cell) for line in lines[:1] for cell in re.split("[;\t,]", line)]
    has_header = len(opening) > 1 and set(opening) & set(columns[0])
    if len(columns) == 1 and not has_header and path.suffix.lower() not in (".csv", ".tsv"):
        for number, line in enumerate(text.splitlines(), 1):
            if line.strip() and _folded(line) not in columns[0]:
                yield f"line {number}", {columns[0][0]: line}
        return
    for delimiter in ";\t,|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            header = [_folded(cell) for cell in cells]
            if all(set(names) & set(header) for names in columns):
                if twice := [name for names in columns for name in names if header.count(name) > 1]:
                    raise CagError(f'{path} has two columns named "{twice[0]}". Keep one.')
                end = reader.line_num
                for row in reader:
                    start, end = end, reader.line_num
                    if end > start + 1 and not _is_well_quoted(lines[start:end], delimiter):
                        raise CagError(f"{path}, line {start + 1} opens a quote. Close it.")
                    if not any(map(str.strip, row)) or [_folded(cell) for cell in row] == header:
                        continue
                    if any(map(str.strip, row[len(header) :])):
                        raise CagError(
                            f"{path}, line {reader.line_num} has more cells than the header. "
                            f'Put a cell that holds "{delimiter}" in double quotes.'
                        )
                    yield (
                        f"line {reader.line_num}",
                        dict(zip(header, row + [""] * len(header), strict=False)),
                    )
                return
    raise CagError(f"{path} has no header row. It needs {_named(columns)}.")


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    """A quote that is left open takes in the rows below it."""
    with suppress(csv.Error):
        return any(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    return False


def _picked(row: Any, columns: Sequence[Sequence[str]], place: str) -> Row:
    fields = {columns[0][0]: row} if isinstance(row, str) else row
    found = {_folded(k): v for k, v in fields.items()} if isinstance(fields, dict) else {}
    picked = {}
    for names in columns:
        value = next((found[name] for name in names if name in found), None)
        value = value.strip() if isinstance(value, str) else value
        if names[0] == "answers" and found.keys() & names and value in (None, "", []):
            value = []  # the documents do not have it
        elif value is None or value in ("", []):
            raise CagError(f'{place} has no "{names[0]}". Fill it in, or delete the row.')
        several = value if isinstance(value, list) and names[0] == "answers" else [value]
        if any(isinstance(each, list | dict) for each in several):
            raise CagError(f'{place}: "{names[0]}" must be plain text. Give each its own row.')
        picked[names[0]] = value
    return picked


def _folded(name: str) -> str:
    return "_".join(name.lower().split())


def _named(columns: Sequence[Sequence[str]]) -> str:
    return "the columns " + " and ".join(f'"{names[0]}"' for names in columns)
