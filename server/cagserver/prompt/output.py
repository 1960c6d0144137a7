"""How a model marks its reasoning, as far as its chat template and tokenizer tell."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self


class Tags(NamedTuple):
    opener: str
    closer: str
    label: str = ""
    """A word after the opener that is no part of the reasoning."""


THINK = Tags("<think>", "</think>")
_SEED = Tags("<seed:think>", "</seed:think>")
_REASONING_TAGS = (
    _SEED,
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<|channel>", "<channel|>", "thought\n"),  # Gemma 4
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Tags("<mm:think>", "</mm:think>"),  # MiniMax
    THINK,
)
_ANSWER_TAGS = (
    Tags("<|START_RESPONSE|>", "<|END_RESPONSE|>"),  # Cohere
    Tags("<|START_TEXT|>", "<|END_TEXT|>"),
    Tags("<answer>", "</answer>"),  # Hunyuan
    Tags("<response>", "</response>"),  # ERNIE
)

# gpt-oss writes messages, each with a header that names its channel.
START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
MESSAGE_ENDS = ("<|end|>", "<|return|>", "<|call|>")


@dataclass(frozen=True)
class OutputFormat:
    """The default is that of a model which is not known to think."""

    reasoning_tags: Tags = THINK
    answer_tags: Tags | None = None
    channels: bool = False
    opened: bool = False
    """The prompt ends inside the reasoning."""
    thinks: bool = False
    """It reasons before each answer, although the template was told to skip that."""
    skip_reasoning: str = ""
    """Added to a prompt, this makes the answer the next thing that the model writes."""
    special_tokens: frozenset[str] = frozenset()
    """All of them, if a marker is one, as the engine must then spell them out. Otherwise none."""

    @classmethod
    def detect(cls, source: str, prompts: Sequence[str], added: Mapping[str, bool]) -> Self:
        """`prompts` are what the template renders, ours first. `added` says what is special."""
        ours = prompts[0]
        specials = frozenset(token for token, is_special in added.items() if is_special and token)
        if CHANNEL in source and MESSAGE in source:
            final = f"{CHANNEL}final{MESSAGE}"
            return cls(channels=True, thinks=True, skip_reasoning=final, special_tokens=specials)

        tags = next(
            (t for known in (source, added) for t in _REASONING_TAGS if t.closer in known), THINK
        )
        answer = next((each for each in _ANSWER_TAGS if each.opener in source), None)
        opened = ours.rstrip().endswith((tags.opener + tags.label).rstrip())
        closed = ours.rstrip().removesuffix(answer.opener if answer else "").rstrip()
        # A tag in the vocabulary proves nothing: instruct models share it with thinking ones.
        asked_to = tags is _SEED or any(tags.opener in prompt for prompt in prompts)
        thinks = opened or (asked_to and not closed.endswith(tags.closer))
        skip = ""
        if thinks:
            skip = f"\n{tags.closer}\n\n" if opened and ours.endswith("\n") else tags.closer
            skip = ("" if opened else tags.opener + tags.label) + skip
            skip += answer.opener if answer else ""
        needed = specials if {tags.opener, tags.closer} & specials else frozenset()
        return cls(tags, answer, False, opened, thinks, skip, needed)

    def keeping(self, tokens: Sequence[str], added: Mapping[str, bool]) -> Self:
        """The format for an answer in which these must stay, although they may be special."""
        specials = {token for token, is_special in added.items() if is_special and token}
        if not specials.intersection(tokens):
            return self
        return replace(self, special_tokens=frozenset(specials.difference(tokens)))

    @cached_property
    def markers(self) -> frozenset[str]:
        if self.channels:
            return self.special_tokens | {START, CHANNEL, MESSAGE, *MESSAGE_ENDS}
        return self.special_tokens | {*self.reasoning_tags[:2], *(self.answer_tags or ())[:2]}

    @cached_property
    def any_marker(self) -> re.Pattern[str]:
        longest_first = sorted(self.markers, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @cached_property
    def marker_beginnings(self) -> frozenset[str]:
        return frozenset(each[:end] for each in self.markers for end in range(1, len(each)))

    @cached_property
    def longest_marker(self) -> int:
        return max(map(len, self.markers))
