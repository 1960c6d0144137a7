"""Writes Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence


def table(rows: Iterable[Sequence[str]]) -> str:
    return sparse_table(
        {(y, x): text for y, row in enumerate(rows) for x, text in enumerate(row) if text}
    )


def sparse_table(cells: Mapping[tuple[int, int], str]) -> str:
    """From texts by (row, column). Empty rows and columns are left out."""
    rows: dict[int, dict[int, str]] = {}
    for (y, x), text in sorted(cells.items()):
        if line := " ".join(text.split()):
            rows.setdefault(y, {})[x] = line
    body = list(rows.values())
    # Titles above a table are not its header, which is what gives each passage its column names.
    left = min((x for row in body for x in row), default=0)
    start = next((y for y, row in enumerate(body[:6]) if row.keys() != {left}), 0)
    blocks = [text for row in body[:start] for text in row.values()]
    columns = sorted({x for row in body[start:] for x in row})
    lines = [[row.get(x, "").replace("|", "\\|") for x in columns] for row in body[start:]]
    if lines:
        lines.insert(1, ["---"] * len(columns))
        blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(blocks)
