"""A passage: a slice of one document, with what is needed to read it alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

CountTokens = Callable[[Sequence[str]], list[int]]

HEADING_SEPARATOR = " > "


@dataclass(frozen=True, slots=True)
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

    @property
    def body(self) -> str:
        return f"{self.table_header}\n{self.text}" if self.table_header else self.text

    @property
    def quoted(self) -> str:
        """The passage as it stands in a prompt."""
        place = HEADING_SEPARATOR.join([self.path, *self._headings_below_name()])
        return f"[{place}]\n{self.body}"

    @property
    def searched(self) -> str:
        """What a query is matched against: the body, and the words that name its place."""
        name = str(PurePosixPath(self.path).with_suffix("")).replace("_", " ")
        return "\n".join([name, *self._headings_below_name(), self.body])

    def _headings_below_name(self) -> list[str]:
        """Leaves out a title that only repeats the file's name."""
        headings = self.heading.split(HEADING_SEPARATOR) if self.heading else []
        if headings and _letters(headings[0]) == _letters(PurePosixPath(self.path).stem):
            return headings[1:]
        return headings


def counted(passages: Sequence[Passage], count_tokens: CountTokens) -> list[Passage]:
    """The same passages with `tokens` filled in."""
    counts = count_tokens([passage.quoted for passage in passages]) if passages else []
    return [replace(p, tokens=tokens) for p, tokens in zip(passages, counts, strict=True)]


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
