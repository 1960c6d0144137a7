"""What a public key may ask and learn. Anyone can read that key from a web page."""

from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from urllib.parse import urlsplit

from cagserver.connectors.git_hosts import file_url
from cagserver.engines.protocol import Sampling
from cagserver.errors import ContextTooLong, Forbidden
from cagserver.prompt import Message
from cagserver.prompt.events import Answer, Source
from cagserver.prompt.question import CacheControl, Question
from cagserver.remotes import Remote
from cagserver.settings import TenantOptions

MOST_BODY_BYTES = 128 << 10
MOST_QUESTION_CHARACTERS = 2000
MOST_EARLIER_MESSAGES = 20
MOST_EARLIER_CHARACTERS = 6000

_AS_SENT = {"json_schema": "response_format", "speaker": "name"}
_USUAL, _NO_CONTROL = Question(""), CacheControl()
_MAY_DIFFER = ("text", "before", "sampling", "max_tokens", "context", "chosen")
"""So a field that is added later is refused until it is named here."""
_fixed_of_question, _fixed_of_sampling = (
    attrgetter(*(each.name for each in fields(kind) if each.name not in _MAY_DIFFER))
    for kind in (Question, Sampling)
)
_FIXED = _fixed_of_question(_USUAL), _fixed_of_sampling(_USUAL.sampling)
_ANSWER_FIELDS = [each.name for each in fields(Answer)]
_values_of_answer, _SOURCES = attrgetter(*_ANSWER_FIELDS), _ANSWER_FIELDS.index("sources")
"""Every cache hit passes here, and `dataclasses.replace` is several times slower."""


def confine(
    question: Question, control: CacheControl, options: TenantOptions
) -> tuple[Question, CacheControl]:
    """Refuses all but a short conversation. A browser may send `no-cache` unasked, so that is
    passed over, and the reply says how it was served."""
    if control.no_store:
        raise _refusal("Cache-Control: no-store")
    if question.after or not all(map(_is_plain, question.before)):
        raise Forbidden(
            "A public key sends only plain `user` and `assistant` messages, and ends with the "
            "user's. Instructions belong in the server's settings.",
            param="messages",
        )
    _check_length(question)
    sampling = question.sampling
    if sampling.max_tokens > options.max_tokens:
        raise _refusal("max_tokens", f" above {options.max_tokens:,}")
    if (_fixed_of_question(question), _fixed_of_sampling(sampling)) != _FIXED:
        given, usual = (vars(each.sampling) | vars(each) for each in (question, _USUAL))
        name = next(k for k in given if k not in _MAY_DIFFER and given[k] != usual[k])
        raise _refusal(_AS_SENT.get(name, name))
    strict = Question(
        question.text,
        question.before,
        sampling=sampling,
        context=question.context,
        chosen=question.chosen,
        grounding="strict",
    )
    return strict, _NO_CONTROL


def published(answer: Answer, options: TenantOptions) -> Answer:
    """A source keeps what a reader of the document would see, and loses where it is stored."""
    if not answer.sources:
        return answer
    values = list(_values_of_answer(answer))
    values[_SOURCES] = tuple([_published(each, options) for each in answer.sources])
    return Answer(*values)


def _published(source: Source, options: TenantOptions) -> Source:
    title, url = source.title or source.heading.partition(" > ")[0] or "Document", source.url
    if url and url.startswith(_repository_sites(options.kb, tuple(options.base_url.values()))):
        url = None
    return Source("", source.text, source.heading, source.page, source.start, title, url)


@lru_cache(1024)
def _repository_sites(kb: tuple[Path | Remote, ...], base_urls: tuple[str, ...]) -> tuple[str, ...]:
    """A file's page on its git host spells out its path, in a repository that may be private.
    A `base_url` there says that it is not."""
    repositories = (each for each in kb if isinstance(each, Remote) and each.kind == "git")
    pages = filter(None, (file_url(each.address, "branch", "", "") for each in repositories))
    return tuple(set(map(_site, pages)) - set(map(_site, base_urls)))


def _site(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}/"


def _is_plain(message: Message) -> bool:
    return message.role in ("user", "assistant") and message == Message(*message[:2])


def _check_length(question: Question) -> None:
    if len(question.text) > MOST_QUESTION_CHARACTERS:
        raise ContextTooLong(
            f"A question may have {MOST_QUESTION_CHARACTERS:,} characters. Shorten it.",
            param="messages",
        )
    if not (earlier := question.before):
        return
    characters = sum(len(message.content) for message in earlier)
    if len(earlier) > MOST_EARLIER_MESSAGES or characters > MOST_EARLIER_CHARACTERS:
        raise ContextTooLong(
            f"A question may follow {MOST_EARLIER_MESSAGES} messages of "
            f"{MOST_EARLIER_CHARACTERS:,} characters in all. Leave out the oldest, "
            "or start a new chat.",
            param="messages",
        )


def _refusal(option: str, detail: str = "") -> Forbidden:
    return Forbidden(
        f"A public key may not set {option}{detail}. Send the request without it.", param=option
    )
