"""An answer's citations in OpenAI's form."""

from urllib.parse import quote

from typing_extensions import TypedDict

from cagserver.prompt.events import Answer, Source


class UrlCitation(TypedDict):
    start_index: int
    end_index: int
    url: str
    title: str


def url_citations(answer: Answer) -> list[UrlCitation]:
    """OpenAI's form needs a URL, so a document that has none gives its path."""
    spans = dict.fromkeys((each.start, each.end, each.source) for each in answer.citations)
    return [_url_citation(start, end, answer.sources[number]) for start, end, number in spans]


def _url_citation(start: int, end: int, source: Source) -> UrlCitation:
    title = (source.title or source.path) + (f", page {source.page}" if source.page else "")
    url = source.url or quote(source.path)
    return {"start_index": start, "end_index": end, "url": url, "title": title}
