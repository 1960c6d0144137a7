"""The outcome of converting one file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class Unreadable(Exception):
    """A file that cannot be loaded. The message names the cause and the fix."""


ENCRYPTED = "encrypted; save a copy without the password"
PICTURES = "its pictures are not read"
NO_TEXT_IN_PICTURE = "a picture with little or no text"


@dataclass(frozen=True)
class Conversion:
    text: str = ""
    page_starts: Sequence[int] = ()
    reason: str | None = None
    """What was lost or is in doubt. If there is no text, why not."""
    title: str = ""
    url: str = ""
    """Where the file itself says that it is published."""
    anchors: Sequence[tuple[int, str]] = ()
    """The places in `text` that a link can name, in order, each with its fragment."""
    unread_scans: int = 0
    """Pages that wait for OCR."""
    scan_digests: Sequence[str] = ()
    """Of the pixels of each page that OCR has read."""

    @classmethod
    def of(cls, blocks: Iterable[str], losses: Iterable[str | None] = ()) -> "Conversion":
        """Empty blocks are skipped."""
        return cls("\n\n".join(filter(None, blocks)), reason=reason_of(losses))

    @classmethod
    def joined(cls, parts: Sequence["Conversion"]) -> "Conversion":
        return cls.of((part.text for part in parts), (part.reason for part in parts))

    @classmethod
    def of_pages(cls, pages: Iterable[str], losses: Iterable[str | None] = ()) -> "Conversion":
        """An empty page starts where the next does, so that later pages keep their numbers."""
        pages = [page.strip() for page in pages]
        joined = cls.of(pages, losses)
        starts, offset = [], 0
        for page in pages:
            starts.append(min(offset, len(joined.text)))
            offset += len(page) + 2 if page else 0
        return cls(joined.text, tuple(starts), joined.reason)


def reason_of(losses: Iterable[str | None]) -> str | None:
    """Names each once."""
    return "; ".join(dict.fromkeys(filter(None, losses))) or None


def well_formed(text: str) -> str:
    """Joins the halves of a character beyond the first plane. A lone half cannot be encoded."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def pictures_on(noun: str, numbers: Sequence[int]) -> str | None:
    return f"the pictures on {listed(noun, numbers)} are not read" if numbers else None


def listed(noun: str, names: Sequence[object], *, plural: bool = False) -> str:
    """As in "page 2" or "pages 2, 5", and short however many there are."""
    shown = ", ".join(map(str, names[:20]))
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"{noun}{'s' if plural or len(names) > 1 else ''} {shown}{more}"
