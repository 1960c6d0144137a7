"""An edition and a question become one prompt that fits the window. Nothing is cut in silence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cagserver.engines.protocol import Prefix, Sampling
from cagserver.errors import BadRequest, ContextTooLong
from cagserver.events import Source
from cagserver.knowledge.edition import Edition
from cagserver.knowledge.retrieval import Passage
from cagserver.prompt import ChatTemplate, with_passages
from cagserver.question import Question
from cagserver.settings import Mode

_ROOM_FOR_AN_ANSWER = 256
"""A prompt fits if it leaves this much. Clients often ask for limits that no answer reaches."""
_FEWEST_PASSAGE_TOKENS = 150


@dataclass(frozen=True)
class Prompt:
    mode: Mode
    prefix: Prefix
    suffix: list[int]
    sampling: Sampling
    passages: Sequence[Passage] | None = None
    """All that the model sees of the corpus. None when it sees the whole."""


def conversation_room(edition: Edition, window: int) -> int:
    """The tokens that a client has for its messages and the answer, by retrieval if need be."""
    by_retrieval = window - edition.manuscript.instruction_tokens - _FEWEST_PASSAGE_TOKENS
    beside_corpus = window - len(edition.prefix.token_ids) if edition.prefix.token_ids else 0
    return max(by_retrieval, beside_corpus)


def compose(edition: Edition, question: Question, template: ChatTemplate, window: int) -> Prompt:
    limit = question.sampling.max_tokens or edition.options.max_tokens
    is_resident = edition.placement.mode == "full"
    if question.mode == "full" and not is_resident:
        raise BadRequest(f"Full mode is not available: {edition.placement.reason}.", param="cag")

    def fitted(prompt: Prompt) -> Prompt:
        room = window - len(prompt.prefix.token_ids) - len(prompt.suffix)
        return replace(prompt, sampling=replace(question.sampling, max_tokens=min(limit, room)))

    bare = template.suffix(question.messages())
    # A corpus that was forced in may leave little room. Half of that is still for the answer.
    beside = window - len(edition.prefix.token_ids)
    room = beside - min(limit, _ROOM_FOR_AN_ANSWER, beside // 2)
    if is_resident and question.mode != "retrieval" and len(bare) <= room:
        return fitted(_whole_corpus(edition, question, template, bare, room))

    spare = conversation_room(edition, window) - len(bare)
    if spare < 1 or question.mode == "full":
        raise ContextTooLong(
            f"The messages take {len(bare):,} tokens, and there is room for "
            f"{room if spare > 0 else spare + len(bare):,}. Shorten them or start a new chat.",
            param="messages",
        )
    room = window - min(limit, _ROOM_FOR_AN_ANSWER, spare)
    return fitted(_retrieved(edition, question, template, len(bare), room))


def _whole_corpus(
    edition: Edition, question: Question, template: ChatTemplate, bare: list[int], room: int
) -> Prompt:
    focus = edition.options.focus_tokens if question.focus_tokens is None else question.focus_tokens
    suffix = bare
    if budget := min(focus, room - len(bare)):
        passages = edition.index.search(question.text, budget, question.earlier, lexical=True)
        focused = template.suffix(question.messages(_last_turn(question, passages)))
        suffix = focused if len(focused) <= room else bare
    return Prompt("full", edition.prefix, suffix, question.sampling)


def _retrieved(
    edition: Edition, question: Question, template: ChatTemplate, taken: int, room: int
) -> Prompt:
    manuscript = edition.manuscript
    budget = min(edition.options.retrieval_tokens, room - taken - manuscript.instruction_tokens)
    passages = edition.index.search(question.text, budget, question.earlier)
    while True:
        messages = question.messages(_last_turn(question, passages))
        ids = template.encode(manuscript.instructions, messages)
        # The budget leaves out the few tokens between passages.
        if len(ids) <= room or not passages:
            break
        passages = passages[:-1]
    return Prompt("retrieval", Prefix(edition.prefix.owner), ids, question.sampling, passages)


def _last_turn(question: Question, passages: Sequence[Passage]) -> str:
    return with_passages(question.text, [passage.quoted for passage in passages])


def source_of(passage: Passage) -> Source:
    return Source(passage.path, passage.text, passage.heading, passage.page, passage.start)
