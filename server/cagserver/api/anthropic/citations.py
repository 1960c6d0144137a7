"""An answer's citations in Anthropic's form, where each vouches for a whole text block.

Programs read `content[0].text`, so an answer is never cut into a block for each claim.
"""

from typing import Literal

from typing_extensions import TypedDict

from cagserver.prompt.events import Answer


class CharLocation(TypedDict):
    type: Literal["char_location"]
    cited_text: str
    document_index: int
    document_title: str
    start_char_index: int
    end_char_index: int


def char_locations(answer: Answer) -> list[CharLocation]:
    """None for an answer that also says what nothing backs."""
    if answer.verdict != "supported" and _has_uncited_words(answer):
        return []
    quotes = dict.fromkeys((each.source, each.quote) for each in answer.citations)
    return [_location(answer, number, quote) for number, quote in quotes]


def _has_uncited_words(answer: Answer) -> bool:
    cited = {at for each in answer.citations for at in range(each.start, each.end)}
    return any(each.isalnum() and at not in cited for at, each in enumerate(answer.text))


def _location(answer: Answer, number: int, quote: str) -> CharLocation:
    source = answer.sources[number]
    start = source.start + source.text.index(quote)
    return {
        "type": "char_location",
        "cited_text": quote,
        "document_index": number,
        "document_title": source.path or source.title or "",
        "start_char_index": start,
        "end_char_index": start + len(quote),
    }
