"""A passage: a slice of one document, with what is needed to read it alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from posixpath import basename, splitext

CountTokens = Callable[[Sequence[str]], list[int]]

HEADING_SEPARATOR = " > "


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Passage:
    path: str
    heading: str
    """The headings above it, outermost first, joined by " > "."""
    page: int | None
    """Counted from 1. None for formats without pages."""
    start: int
    text: str
    """Exactly the document's text from `start`."""
    tokens: int
    """Of `quoted`."""
    table_header: str = ""
    """The header lines of the table that `text` continues."""
    score: float = field(default=0.0, compare=False)
    """In a search's result, how well it matches the query, from 0 to 1."""

    @property
    def body(self) -> str:
        return f"{self.table_header}\n{self.text}" if self.table_header else self.text

    @property
    def label(self) -> str:
        return f"[{HEADING_SEPARATOR.join([self.path, *self._headings_below_name()])}]"

    @property
    def quoted(self) -> str:
        """The passage as it stands alone in a prompt."""
        return f"{self.label}\n{self.body}"

    @property
    def place(self) -> str:
        """The words that say where it stands."""
        name = splitext(self.path)[0].replace("_", " ")
        return "\n".join([name, *self._headings_below_name()])

    @property
    def searched(self) -> str:
        """What a query is matched against: the body, and the words that name its place."""
        return f"{self.place}\n{self.body}"

    def _headings_below_name(self) -> list[str]:
        """Leaves out a title that only repeats the file's name."""
        headings = self.heading.split(HEADING_SEPARATOR) if self.heading else []
        if headings and letters(headings[0]) == letters(splitext(basename(self.path))[0]):
            return headings[1:]
        return headings


def quote(passages: Sequence[Passage]) -> list[str]:
    """As they stand in a prompt: one text for each section, in the order of its best passage.
    A section's passages are in reading order, under one label and each table's header once."""
    sections: dict[str, list[Passage]] = {}
    for passage in passages:
        sections.setdefault(passage.label, []).append(passage)
    texts = []
    for label, section in sections.items():
        lines, header = [label], ""
        for passage in sorted(section, key=lambda passage: passage.start):
            lines.append(passage.text if passage.table_header == header else passage.body)
            header = passage.table_header
        texts.append("\n".join(lines))
    return texts


def counted(passages: Sequence[Passage], count_tokens: CountTokens) -> list[Passage]:
    """The same passages with `tokens` filled in."""
    counts = count_tokens([passage.quoted for passage in passages]) if passages else []
    return [replace(p, tokens=tokens) for p, tokens in zip(passages, counts, strict=True)]


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
