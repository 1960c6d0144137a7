"""A table on a page, and its header where it goes on from the page or the column before."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from cagserver.documents.layout.spans import Span, is_numeric, joined, lines_of

_YEAR = re.compile(r"(?:19|20)\d\d")

Cell = list[Span]
Row = list[Cell]


@dataclass(eq=False)
class Table:
    columns: list[tuple[float, float]]
    """Where each begins and ends, from left to right."""
    rows: list[Row]
    top: float
    bottom: float

    def __post_init__(self) -> None:
        self.spans = [span for row in self.rows for cell in row for span in cell]
        self.left, self.right = self.columns[0][0], self.columns[-1][1]
        self.size = median(span.size for span in self.spans)
        self.order = min(span.order for span in self.spans)

    @property
    def text(self) -> str:
        return " ".join(span.text for span in self.spans)

    @property
    def header(self) -> Row:
        """Rows above it, of one cell, are titles."""
        return next((row for row in self.rows if sum(map(bool, row)) > 1), self.rows[0])

    @classmethod
    def of_line(cls, line: Sequence[Span]) -> "Table":
        columns = [(span.left, span.right) for span in line]
        return cls(columns, [[[span] for span in line]], line[0].top, line[0].bottom)


def plain(cell: Cell) -> str:
    return " ".join(joined(line).text for line in lines_of(cell))


def with_one_header(rows: list[Row], reaches: Sequence[tuple[int, int]]) -> list[Row]:
    """Puts a heading over several columns, which `reaches` from first to last, before each name."""
    groups = [
        (first, last)
        for first, last in reaches
        if 0 < last - first < len(rows[0]) - 1
        and rows[0][first]
        and not any(rows[0][first + 1 : last + 1])  # names with no line between them
    ]
    if len(rows) < 3 or not groups or (rows[1][0] and rows[0][0] and groups[0][0]):
        return rows
    if not all(sum(map(bool, rows[1][first : last + 1])) > 1 for first, last in groups):
        return rows
    if any(is_numeric(text) and not _YEAR.fullmatch(text) for text in map(plain, rows[1])):
        return rows
    above = list(rows[0])
    for first, last in groups:
        above[first : last + 1] = [above[first]] * (last - first + 1)
    return [[upper + lower for upper, lower in zip(above, rows[1], strict=True)], *rows[2:]]


def continuing(earlier: Table, later: Table) -> Table | None:
    """`later` under the header of `earlier`, if it is more of the same table."""
    rows = in_columns_of(earlier, later)
    if rows is None or abs(later.size - earlier.size) > 0.2 * earlier.size:
        return None
    if list(map(plain, rows[0])) != list(map(plain, earlier.header)):
        if later.header is not later.rows[0] and _is_header(later.header, None):
            return None
        if _is_header(rows[0], earlier):
            return None
        rows = [earlier.header, *rows]
    columns = later.columns if len(later.columns) == len(earlier.columns) else earlier.columns
    return replace(later, columns=columns, rows=rows)


def in_columns_of(table: Table, other: Table) -> list[Row] | None:
    """The rows of `other`, which may lack some columns, if its columns line up with the table's."""
    # Facing pages and neighbouring columns of text have margins of their own.
    shifts = [0.0, table.left - other.left] if len(other.columns) == len(table.columns) else [0.0]
    for shift in shifts:
        places = [_column_at(table, left + shift, right + shift) for left, right in other.columns]
        if None not in places and len(set(places)) == len(places):
            cells = (dict(zip(places, row, strict=True)) for row in other.rows)
            return [[row.get(x, []) for x in range(len(table.columns))] for row in cells]
    return None


def _column_at(table: Table, left: float, right: float) -> int | None:
    slack = 0.25 * min(table.size, right - left)
    found = [x for x, (a, b) in enumerate(table.columns) if a < right - slack and b > left + slack]
    return found[0] if len(found) == 1 else None


def _is_header(row: Row, earlier: Table | None) -> bool:
    """It is bold, names years, or has words wherever the table before it has numbers."""
    body = earlier.rows[earlier.rows.index(earlier.header) + 1 :] if earlier else []
    numbers = [text for text in map(plain, row) if is_numeric(text)]
    if len(numbers) > 1 and all(map(_YEAR.fullmatch, numbers)):
        return not any(_YEAR.fullmatch(plain(cell)) for each in body for cell in each)
    if _is_bold(row) and not (body and _is_bold(body[-1])):
        return not numbers
    numeric = [
        x
        for x, cell in enumerate(row)
        if cell
        and (texts := [plain(each[x]) for each in body if each[x]])
        and all(map(is_numeric, texts))
    ]
    return bool(numeric) and all(_is_name(plain(row[x])) for x in numeric)


def _is_bold(row: Row) -> bool:
    words = [word for cell in row for span in cell for word in span.words]
    return all(word.is_bold for word in words)


def _is_name(text: str) -> bool:
    """Not a number, nor a dash or an "n/a" in the place of one."""
    return sum(map(str.isalpha, text)) > 2 and not any(map(str.isdigit, text))
