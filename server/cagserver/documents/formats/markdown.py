"""Writes Markdown's tables, links and struck-out text."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import islice

from cagserver.documents.conversion import Unreadable

_MOST_TITLE_ROWS = 5
_MOST_CELLS = 20_000_000
_HYPERLINK = re.compile(r'(?:\w+:)?=? *HYPERLINK\( *"([^"]*)" *[,;]', re.IGNORECASE)


def struck(text: str, is_struck: bool = True) -> str:
    return f"~~{text}~~" if is_struck and text.strip() else text


def linked(text: str, address: str | None) -> str:
    """Only an address that a reader could follow, and that the text does not spell."""
    is_public = address and ("://" in address or address.startswith("mailto:"))
    is_spelt = (address or "").removeprefix("mailto:").rstrip("/") in text
    return f"[{text}]({address})" if text.strip() and is_public and not is_spelt else text


def formula_address(formula: str) -> str | None:
    """Of a cell that is a link by its formula. An address that is calculated is not saved."""
    return found[1] if (found := _HYPERLINK.match(formula)) else None


def table(rows: Iterable[Sequence[str]]) -> str:
    """Empty rows and columns are left out."""
    body = [cells for row in rows if any(cells := [" ".join(text.split()) for text in row])]
    # Titles above a table are not its header, which is what gives each passage its column names.
    leftmost = _filled_columns(body)[:1]
    opening = enumerate(body[: _MOST_TITLE_ROWS + 1])
    start = next((y for y, row in opening if _filled_columns([row]) != leftmost), 0)
    titles, body = ["".join(row) for row in body[:start]], body[start:]
    columns = _filled_columns(body)

    def line(row: Sequence[str]) -> str:
        cells = (row[x].replace("|", "\\|") if x < len(row) else "" for x in columns)
        return f"| {' | '.join(cells)} |"

    lines = list(map(line, body))
    if lines:
        lines.insert(1, "|" + " --- |" * len(columns))
    return "\n\n".join([*titles, "\n".join(lines)])


def sparse_table(cells: Mapping[tuple[int, int], str]) -> str:
    """From texts by (row, column), which may lie far apart."""
    rows, columns = (sorted({place[axis] for place in cells}) for axis in (0, 1))
    check_size(len(rows) * len(columns))
    return table([cells.get((y, x), "") for x in columns] for y in rows)


def first_shown(span: range, hidden: Container[int]) -> list[int]:
    """The row or column in which a merged cell appears, if any."""
    return list(islice((place for place in span if place not in hidden), 1))


def check_size(cells: int) -> None:
    """A small file can describe a vast table, by its gaps or by repeating a cell."""
    if cells > _MOST_CELLS:
        raise Unreadable(f"a table spans {cells:,} cells, over {_MOST_CELLS:,}; split it")


def _filled_columns(rows: Iterable[Sequence[str]]) -> list[int]:
    return sorted({x for row in rows for x, text in enumerate(row) if text})
