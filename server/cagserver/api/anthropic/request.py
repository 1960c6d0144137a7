"""Anthropic's request, and how it becomes a `Question`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.datastructures import Headers

from cagserver.api.anthropic.content import InputMessage, Texts, system_messages, with_prefill
from cagserver.api.asking import MOST_MESSAGES, Asking, Open, Stops, TokenLimit, unsupported
from cagserver.cache.key import digest
from cagserver.engines.protocol import Sampling
from cagserver.errors import BadRequest
from cagserver.prompt import Message
from cagserver.prompt.question import Question
from cagserver.prompt.tools import Tool, Toolset

_NEED_ANTHROPIC = ("mcp_servers", "container", "compaction")
"""Each has Anthropic's servers run or keep something, and to pass over it would mislead."""


class AnthropicTool(Open):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    def tool(self) -> Tool:
        # The others run on Anthropic's servers, or have a schema that only its models know.
        if self.type != "custom":
            raise unsupported(f"A tool of type {self.type[:40]!r}", "tools")
        if self.input_schema is None:
            raise BadRequest(f"The tool {self.name[:40]!r} needs an input_schema.", param="tools")
        return Tool.of(self.name, self.description, self.input_schema)


class ToolUseChoice(Open):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Open):
    """Says only whether reasoning is shown. The model thinks as it does for any other request."""

    type: str
    display: str = "summarized"

    @property
    def is_wanted(self) -> bool:
        return self.type != "disabled"

    def shown(self, reasoning: str) -> str:
        return "" if self.display == "omitted" else reasoning


class JsonFormat(Open):
    type: Literal["json_schema"]
    body: dict[str, Any] = Field(alias="schema")


class OutputConfig(Open):
    format: JsonFormat | None = None


class Metadata(Open):
    user_id: str = ""


class CountRequest(Asking):
    messages: list[InputMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Texts = ""
    tools: tuple[AnthropicTool, ...] = ()
    tool_choice: ToolUseChoice = ToolUseChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = Field(None, description="The beta's output_config.format.")
    metadata: Metadata = Metadata()
    cache_control: Any = Field(None, description="The documents are always cached.")

    def conversation(self) -> list[Message]:
        said = [message for each in self.messages for message in each.messages()]
        return system_messages(self.system) + with_prefill(said)

    def sampling(self) -> Sampling:
        return self.base_sampling(None, json_schema=self._json_schema())

    def toolset(self) -> Toolset | None:
        choice = self.tool_choice
        if choice.type == "none":
            return None
        return Toolset.of(
            [each.tool() for each in self.tools],
            is_forced=choice.type == "any",
            named=choice.name if choice.type == "tool" else None,
            is_parallel=not choice.disable_parallel_tool_use,
        )

    def ignored(self) -> list[str]:
        parts = {"thinking": self.thinking, "output_config": self.output_config}
        inner = [f"{name}.{key}" for name, part in parts.items() for key in part.model_extra or ()]
        if self.tool_choice.type == "auto" and any(each.strict for each in self.tools):
            inner.append("tools.strict")
        return super().ignored() + sorted(inner)[:32]

    def question(self, headers: Headers, keyed_headers: Sequence[str]) -> Question:
        extra = self.model_extra or {}
        if "thread" in extra:
            # The SDK's tool runner asks for a thread, and on this code goes on without one.
            raise BadRequest(
                "This server keeps no threads. Send the whole conversation, without thread.",
                code="thread_unsupported_request",
            )
        for name in _NEED_ANTHROPIC:
            if extra.get(name) not in (None, []):
                raise unsupported(f"The field {name!r}", name)
        question = super().question(headers, keyed_headers)
        if question.is_prefilled and question.is_constrained:
            raise BadRequest(
                "A reply that follows a schema cannot go on from the assistant's last message. "
                "Leave that message out.",
                param="messages",
            )
        if user := self.metadata.user_id:
            return replace(question, context=digest(question.context, user))
        return question

    def _json_schema(self) -> str | None:
        form = self.output_config.format or self.output_format
        return json.dumps(form.body or {"type": "object"}) if form else None


class MessagesRequest(CountRequest):
    max_tokens: TokenLimit
    stop_sequences: Stops = Field(default_factory=list)
    own_names: ClassVar = {"stop": "stop_sequences", "response_format": "output_config.format"}

    def sampling(self) -> Sampling:
        stop = tuple(filter(None, self.stop_sequences))
        return self.base_sampling(self.max_tokens, stop=stop, json_schema=self._json_schema())
