"""An edition and a question become one prompt that fits the window. Nothing is cut in silence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cagserver.answer.grounding.history import with_current_facts
from cagserver.answer.grounding.plan import Plan
from cagserver.answer.schemas.calls import schema_of_calls
from cagserver.corpus.edition import Edition
from cagserver.corpus.runtime import Residency
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.errors import BadRequest, ContextTooLong, Unavailable
from cagserver.prompt import ChatTemplate, Message, with_passages
from cagserver.prompt.question import Question
from cagserver.prompt.tools import Toolset
from cagserver.retrieval import Passage, quote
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
    passages: Sequence[Passage]
    """Those that stand before the question."""
    probe: list[int] | None = None
    """The suffix again, followed by a question of ours."""
    tools: Toolset | None = None
    is_prefilled: bool = False


@dataclass(frozen=True)
class Room:
    """The tokens that a client has for its messages and the answer, in each mode."""

    beside_corpus: int
    by_retrieval: int
    retrieval_window: int

    @classmethod
    def of(cls, edition: Edition, residency: Residency) -> "Room":
        resident = len(edition.prefix.token_ids)
        beside = residency.window_for(edition.prefix) - resident if resident else 0
        window = residency.window_for(Prefix(edition.prefix.owner))
        ours = edition.tokenized.instruction_tokens + _FEWEST_PASSAGE_TOKENS
        return cls(beside, max(0, window - ours), window)


def compose(
    edition: Edition,
    question: Question,
    template: ChatTemplate,
    room: Room,
    plan: Plan,
    probe: list[int],
) -> Prompt:
    limit = question.sampling.max_tokens or edition.options.max_tokens
    if question.mode == "full" and edition.placement.mode != "full":
        error = Unavailable if edition.placement.temporary else BadRequest
        raise error(f"Full mode is not available: {edition.placement.public_reason}.", param="cag")
    beside = 0 if question.mode == "retrieval" else room.beside_corpus
    by_retrieval = 0 if question.mode == "full" else room.by_retrieval
    most = max(beside, by_retrieval)
    if question.tools and not template.call_syntax:
        question = replace(question, tools=None)
    if _surely_exceeds(question, template, most):
        raise _too_long(question, f"over {most:,}", most)
    if plan.corrects_history:
        question = with_current_facts(question, edition.index)
    bare = _suffix(question, template, ())

    # A corpus that was forced in may leave little room. Half of that is still for the answer.
    answer = min(limit, _ROOM_FOR_AN_ANSWER, beside // 2)
    if len(bare) + answer <= beside or by_retrieval <= len(bare) < beside:
        space = beside
        length = space - answer if plan.intent == "question" else 0
        prompt = _whole_corpus(edition, question, template, bare, length)
    elif len(bare) < by_retrieval:
        space, plan = room.retrieval_window, plan.by_retrieval()
        answer = min(limit, _ROOM_FOR_AN_ANSWER, by_retrieval - len(bare))
        length = space - answer if plan.intent == "question" else 0
        prompt = _retrieved(edition, question, template, len(bare), length)
    else:
        raise _too_long(question, f"{len(bare):,}", most)
    sampling = replace(question.sampling, max_tokens=min(limit, space - len(prompt.suffix)))
    if question.tools and question.tools.is_forced and template.call_syntax:
        schema = schema_of_calls(question.tools, template.call_syntax.arguments_key)
        sampling = replace(sampling, json_schema=schema, stop=())
    is_probed = probe and plan.may_decline and len(prompt.suffix) + len(probe) < space
    probed = prompt.suffix + probe if is_probed else None
    tools, is_prefilled = question.tools, question.is_prefilled
    return replace(prompt, sampling=sampling, probe=probed, tools=tools, is_prefilled=is_prefilled)


def _surely_exceeds(question: Question, template: ChatTemplate, most: int) -> bool:
    if question.tools:
        return template.exceeds_with_tools(question.messages(), question.tools.offered, most)
    return template.exceeds([message.text for message in question.messages()], most)


def _too_long(question: Question, taken: str, most: int) -> ContextTooLong:
    what = "messages and tools" if question.tools else "messages"
    return ContextTooLong(
        f"The {what} take {taken} tokens, and there is room for {most:,} with the answer. "
        "Shorten them or start a new chat.",
        param="messages",
    )


def _whole_corpus(
    edition: Edition, question: Question, template: ChatTemplate, bare: list[int], room: int
) -> Prompt:
    # Passages before a request would draw a small model to recite them, where it should call.
    is_choosing = question.tools and not question.has_new_results
    usual = 0 if is_choosing else edition.options.focus_tokens
    focus = usual if question.focus_tokens is None else question.focus_tokens
    if (budget := min(focus, room - len(bare))) > 0:
        # Each of these tokens attends over the whole corpus.
        passages = edition.index.search(
            question.text, budget, question.earlier, lexical=True, sparing=True
        )
        focused = _suffix(question, template, passages)
        if len(focused) <= room:
            return Prompt("full", edition.prefix, focused, question.sampling, passages)
    return Prompt("full", edition.prefix, bare, question.sampling, ())


def _retrieved(
    edition: Edition, question: Question, template: ChatTemplate, taken: int, room: int
) -> Prompt:
    tokenized = edition.tokenized
    budget = min(edition.options.retrieval_tokens, room - taken - tokenized.instruction_tokens)
    passages = edition.index.search(question.text, budget, question.earlier)
    while True:
        messages = _with_passages(question, passages)
        ids = template.encode(
            tokenized.instructions, messages, direct=question.is_constrained, tools=question.tools
        )
        # The budget leaves out the few tokens between passages.
        if len(ids) <= room or not passages:
            break
        passages = passages[:-1]
    return Prompt("retrieval", Prefix(edition.prefix.owner), ids, question.sampling, passages)


def _suffix(question: Question, template: ChatTemplate, passages: Sequence[Passage]) -> list[int]:
    messages = _with_passages(question, passages)
    return template.suffix(messages, direct=question.is_constrained, tools=question.tools)


def _with_passages(question: Question, passages: Sequence[Passage]) -> list[Message]:
    may_call = question.tools is not None
    return question.messages(with_passages(question.text, quote(passages), may_call))
