"""What a public key may ask. Anyone can read that key from a web page, so it chooses nothing."""

from dataclasses import replace

from cagserver.engines.protocol import Sampling
from cagserver.errors import ContextTooLong, Forbidden
from cagserver.prompt import Message
from cagserver.prompt.question import CacheControl, Question
from cagserver.settings import TenantOptions

MOST_BODY_BYTES = 128 << 10
MOST_QUESTION_CHARACTERS = 2000
MOST_EARLIER_MESSAGES = 20
MOST_EARLIER_CHARACTERS = 6000

_AS_SENT = {"json_schema": "response_format", "speaker": "name"}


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
    limit = question.sampling.max_tokens
    if limit > options.max_tokens:
        raise _refusal("max_tokens", f" above {options.max_tokens:,}")
    # Built from nothing, so that a field that is added later is refused until it is named here.
    allowed = Question(
        question.text,
        question.before,
        sampling=Sampling(limit),
        context=question.context,
        chosen=question.chosen,
    )
    if question != allowed:
        given, usual = (vars(each.sampling) | vars(each) for each in (question, allowed))
        name = next(name for name in given if given[name] != usual[name])
        raise _refusal(_AS_SENT.get(name, name))
    return replace(allowed, grounding="strict"), CacheControl()


def _is_plain(message: Message) -> bool:
    return message.role in ("user", "assistant") and message == Message(*message[:2])


def _check_length(question: Question) -> None:
    if len(question.text) > MOST_QUESTION_CHARACTERS:
        raise ContextTooLong(
            f"A question may have {MOST_QUESTION_CHARACTERS:,} characters. Shorten it.",
            param="messages",
        )
    earlier = question.before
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
