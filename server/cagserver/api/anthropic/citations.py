"""An answer's citations in Anthropic's form, where each vouches for a whole text block."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal

from typing_extensions import TypedDict

from cagserver.prompt.events import Answer, Citation


class CharLocation(TypedDict):
    type: Literal["char_location"]
    cited_text: str
    document_index: int
    document_title: str
    start_char_index: int
    end_char_index: int


class CitedText(TypedDict):
    type: Literal["text"]
    text: str
    citations: list[CharLocation] | None


def text_blocks(answer: Answer) -> list[CitedText]:
    """Joined, they are the answer's text. A cited claim has a block to itself, with the spaces and
    marks around it, so that no block is blank."""
    text, blocks, done = answer.text, list[CitedText](), 0
    ordered = sorted(answer.citations, key=lambda each: each.start)
    for (start, end), cited in groupby(ordered, lambda each: (each.start, each.end)):
        if _has_words(text[done:start]):
            # Many programs show only the first block. One that is not backed keeps its warning.
            if answer.verdict == "unsupported" and not blocks:
                break
            blocks.append({"type": "text", "text": text[done:start], "citations": None})
            done = start
        end = end if _has_words(text[end:]) else len(text)
        blocks.append({"type": "text", "text": text[done:end], "citations": _places(answer, cited)})
        done = end
    if rest := text[done:]:
        blocks.append({"type": "text", "text": rest, "citations": None})
    return blocks


def citations_of_whole(answer: Answer) -> list[CharLocation]:
    """For a stream, whose text went out as one block before it was checked. None may be given to
    that block if it also holds words that nothing backs."""
    is_backed = answer.verdict == "supported" or all(b["citations"] for b in text_blocks(answer))
    return _places(answer, answer.citations) if is_backed else []


def _places(answer: Answer, citations: Iterable[Citation]) -> list[CharLocation]:
    places: list[CharLocation] = []
    for number, quote in dict.fromkeys((each.source, each.quote) for each in citations):
        source = answer.sources[number]
        start = source.start + source.text.index(quote)
        places.append(
            {
                "type": "char_location",
                "cited_text": quote,
                "document_index": number,
                "document_title": source.path or source.title or "",
                "start_char_index": start,
                "end_char_index": start + len(quote),
            }
        )
    return places


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
