"""A model's chat template and tokenizer, split so that the corpus is tokenized only once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError

from cagserver.errors import BadRequest, CagError, first_line
from cagserver.prompt.conversation import Message, Turn, alternate
from cagserver.prompt.framing import CLOSING
from cagserver.prompt.output import OutputFormat
from cagserver.prompt.placeholders import Placeholders
from cagserver.prompt.tokenizer import ControlSafeTokenizer
from cagserver.prompt.tool_template import SAMPLE_TOOLS, Json, ToolTemplate
from cagserver.prompt.tools import Tool, Toolset

# Some templates put a date before the system text, which would turn it cold at midnight, or be
# false. This takes the place of the function that they ask for it, and of their default.
_NO_DATE = "{% macro strftime_now(form) %}unknown{% endmacro %}{% set date_string = 'unknown' %}"
# An encoding takes a few hundred times the memory of its text, so we count a little at a time.
_SLICE = 32_000
_SLICES_AT_ONCE = 16
_STAND_IN = "stand-in" + CLOSING
_ONE_TURN = [Message("user", "a")]
_THREE_TURNS = [Message("user", "b"), Message("assistant", "c"), Message("user", "d")]


class ChatTemplate:
    """`prefix(system) + suffix(messages)` are the ids of the whole rendered conversation."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise CagError(
                f"{tokenizer.name_or_path} has no chat template. Choose an instruct or chat model."
            )
        self._renderer = tokenizer
        self._source = _NO_DATE + tokenizer.get_chat_template()
        self._tokenizer = ControlSafeTokenizer(tokenizer.backend_tokenizer, self._source)
        self._has_system_role = self._system_message_leads()
        head = self.render(_STAND_IN, alternate(_ONE_TURN)).partition(_STAND_IN)[0]
        self._with_tools = ToolTemplate.detect(self._run_template, self._has_system_role, head)
        self.call_syntax = self._with_tools.syntax if self._with_tools else None
        """None if the model's way of calling tools is not known."""

        # A request is rendered after a short stand-in for the corpus, whose tokens are dropped.
        self._stand_in_ids = self._ids_before_the_seam()
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        is_special = {token.content: token.special for token in added}
        self.output = self._output_format(is_special)
        markers = self.call_syntax.tokens if self.call_syntax else ()
        self.output_with_calls = self.output.keeping(markers, is_special)
        self.first_token = self.decode([0])

    @classmethod
    def load(cls, folder: Path) -> Self:
        from transformers import AutoTokenizer

        try:
            # Where mistral_common is installed, as it is beside vLLM, a tekken.json would bring
            # that library's tokenizer, which has no template.
            return cls(
                AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
            )
        except (OSError, ValueError, TemplateError) as error:
            raise CagError(f"Cannot use the tokenizer in {folder}: {first_line(error)}") from None

    def prefix(self, system: str) -> tuple[int, ...]:
        """The ids that every conversation begins with. `system` comes from `system_text`."""
        ids, tail = self.encode(system, _ONE_TURN), self.suffix(_ONE_TURN)
        if ids[-len(tail) :] != tail:
            raise CagError("This model's tokenizer cannot end a prefix. Choose another model.")
        return tuple(ids[: -len(tail)])

    def suffix(
        self, messages: Sequence[Message], *, direct: bool = False, tools: Toolset | None = None
    ) -> list[int]:
        ids = self.encode(_STAND_IN, messages, direct=direct, tools=tools)
        seam = len(self._stand_in_ids)
        if ids[:seam] != self._stand_in_ids:
            raise BadRequest("This model's tokenizer cannot start a message that way. Reword it.")
        return ids[seam:]

    def encode(
        self,
        system: str,
        messages: Sequence[Message],
        *,
        direct: bool = False,
        tools: Toolset | None = None,
    ) -> list[int]:
        """`direct` ends the prompt where the answer begins, past any reasoning.

        `tools` need a `call_syntax`. If a call is forced, the prompt opens it.
        """
        alias, prefill = self._tokenizer.alias_controls, ""
        if messages[-1].is_prefill:
            messages, prefill = messages[:-1], messages[-1].content
        ending = self.output.skip_reasoning if direct or prefill else ""
        if tools is None:
            text = self.render(system, alternate(messages), alias)
        else:
            assert self._with_tools
            text = self._with_tools.render(system, messages, tools.offered, alias)
            ending += self._with_tools.syntax.opening if tools.is_forced else ""
        return self._tokenizer.encode(text + alias(ending) + prefill)

    def answer_opening(self, text: str) -> list[int]:
        """Added to a prompt, these begin its answer with `text`."""
        skip = self._tokenizer.alias_controls(self.output.skip_reasoning)
        return self._tokenizer.encode(skip + text)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._renderer.backend_tokenizer.decode(ids, skip_special_tokens=True)
        return text

    def count_output(self, text: str) -> int:
        """The tokens in what a model wrote, with its control tokens spelt out."""
        return len(self._tokenizer.encode(self._tokenizer.alias_controls(text)))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Exact up to `_SLICE` characters. Beyond that, each cut may add a few tokens."""
        counts = [0] * len(texts)
        slices = ((number, part) for number, text in enumerate(texts) for part in _slices(text))
        while batch := list(islice(slices, _SLICES_AT_ONCE)):
            numbers, parts = zip(*batch, strict=True)
            for number, ids in zip(numbers, self._tokenizer.encode_texts(parts), strict=True):
                counts[number] += len(ids)
        return counts

    def exceeds(self, texts: Sequence[str], limit: int) -> bool:
        """Whether texts are surely over a limit, at a cost that is bounded by the limit."""
        if sum(map(len, texts)) <= _SLICE:
            return False
        counts = (self.count_tokens([part])[0] for text in texts for part in _slices(text))
        least = (max(0, count - 8) for count in counts)  # a cut word may take a few more
        return any(total > limit for total in accumulate(least))

    def exceeds_with_tools(
        self, messages: Sequence[Message], tools: Sequence[Tool], limit: int
    ) -> bool:
        """A template that indents JSON can make much of little."""
        assert self._with_tools
        texts = [*(message.text for message in messages), *map("".join, tools)]
        return self.exceeds(texts, limit) or self.exceeds(
            [self._with_tools.render("", messages, tools)], limit
        )

    def render(self, system: str, turns: Sequence[Turn], framed: Callable[[str], str] = str) -> str:
        """`framed` is applied to what the template itself writes."""
        if self._has_system_role:
            turns = [Turn("system", system), *turns]
        else:
            turns = [Turn("user", f"{system}\n\n{turns[0].text}"), *turns[1:]]
        placeholders = Placeholders()
        frame = self._apply([Turn(role, placeholders.text(text)) for role, text in turns])
        return placeholders.fill(framed(frame))

    def _output_format(self, is_special: dict[str, bool]) -> OutputFormat:
        prompts = [self.render(_STAND_IN, alternate(_ONE_TURN))]
        # A template's own system message, which ours replaces, may tell the model how to think.
        with suppress(TemplateError):
            prompts.append(self._apply(alternate(_ONE_TURN)))
        return OutputFormat.detect(self._source, prompts, is_special)

    def _ids_before_the_seam(self) -> list[int]:
        """Cut where no message can merge with the tokens before: after a control token, if one
        always follows the documents, and otherwise before the last character of their closing tag.
        """
        samples = [self.encode(_STAND_IN, each) for each in (_ONE_TURN, _THREE_TURNS)]
        if self._with_tools:
            samples.append(self.encode(_STAND_IN, _ONE_TURN, tools=Toolset(SAMPLE_TOOLS)))
        shared = commonprefix(samples)
        in_closing = len(commonprefix([list(shared), self.encode(_STAND_IN[:-1], _ONE_TURN)]))
        after_controls = [n + 1 for n, token in enumerate(shared) if self._tokenizer.steers(token)]
        return list(shared[: max([in_closing, *after_controls])])

    def _system_message_leads(self) -> bool:
        """Some templates refuse a system message; others drop it or move it to the last turn."""
        try:
            system = Turn("system", _STAND_IN)
            texts = [self._apply([system, *alternate(each)]) for each in (_ONE_TURN, _THREE_TURNS)]
        except TemplateError:
            return False
        return _STAND_IN in commonprefix(texts)

    def _apply(self, turns: Sequence[Turn]) -> str:
        return self._run_template([{"role": role, "content": text} for role, text in turns], None)

    def _run_template(self, messages: list[Json], tools: list[Json] | None) -> str:
        rendered: str = self._renderer.apply_chat_template(
            messages,
            tools=tools,
            tokenize=False,
            add_generation_prompt=True,
            chat_template=self._source,
            enable_thinking=False,
        )
        return rendered


def _slices(text: str) -> Iterator[str]:
    return (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
