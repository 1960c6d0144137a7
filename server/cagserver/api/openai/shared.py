"""What OpenAI's two APIs share: tools, content and citations."""

import json
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field
from typing_extensions import TypedDict

from cagserver.api.asking import MOST_MESSAGES, Asking, Open, unsupported
from cagserver.prompt import Message
from cagserver.prompt.events import Answer, Source
from cagserver.prompt.tools import Tool, Toolset

Role = Literal["system", "developer", "user", "assistant", "tool", "function"]


class Part(Open):
    type: str
    text: str = ""
    refusal: str = ""


Content = str | Annotated[list[Part], Field(max_length=MOST_MESSAGES)]


class Function(Open):
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ToolDefinition(Function):
    """Chat nests the function, and Responses does not. Either form is taken by both."""

    type: str = "function"
    function: Function | None = None

    @property
    def defined(self) -> Function:
        return self.function or self


class AllowedTools(Open):
    mode: Literal["auto", "required"] = "auto"
    tools: tuple[ToolDefinition, ...] = ()


class ToolChoice(ToolDefinition, AllowedTools):
    """One function, or with the type `allowed_tools` some of them. Chat nests these too."""

    allowed_tools: AllowedTools | None = None


class OpenAIAsking(Asking):
    tools: tuple[ToolDefinition, ...] = Field((), description="Only functions are ever called.")
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def toolset(self) -> Toolset | None:
        choice = self.tool_choice
        if choice == "none" or (choice == "auto" and not self.tools):
            return None
        tools = [tool_of(each.defined) for each in self.tools if each.type == "function"]
        if isinstance(choice, str):
            is_forced = choice == "required"
        elif choice.type == "function":
            return Toolset.of(tools, named=choice.defined.name)
        elif choice.type == "allowed_tools":
            allowed = choice.allowed_tools or choice
            names = {each.defined.name for each in allowed.tools}
            tools, is_forced = [t for t in tools if t.name in names], allowed.mode == "required"
        else:
            raise unsupported(f"Forcing a tool of type {choice.type[:40]!r}", "tool_choice")
        return Toolset.of(tools, is_forced=is_forced, is_parallel=self.parallel_tool_calls)

    def ignored(self) -> list[str]:
        if not self.tools or self.tool_choice == "none":
            return super().ignored()
        kinds = sorted({each.type[:40] for each in self.tools} - {"function"})[:32]
        tools = self.toolset()
        if tools and not tools.is_forced and any(each.defined.strict for each in self.tools):
            kinds.append("strict")
        return [f"tools.{kind}" for kind in kinds] + super().ignored()


def tool_of(function: Function) -> Tool:
    return Tool.of(function.name, function.description, function.parameters)


def message_of(
    role: Role, content: Content, param: str, speaker: str = "", call_id: object = ""
) -> Message:
    text = content if isinstance(content, str) else "\n".join(_text(p, param) for p in content)
    if role in ("tool", "function"):
        return Message("tool", text, speaker, call_id=as_text(call_id))
    return Message("system" if role in ("system", "developer") else role, text, speaker)


def as_text(value: object) -> str:
    """Clients send ids as numbers too, and a call's arguments as an object."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def json_schema_of(kind: str, schema: dict[str, Any] | None) -> str | None:
    return None if kind == "text" else json.dumps(schema or {"type": "object"})


def _text(part: Part, param: str) -> str:
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise unsupported(f"Content of type {part.type[:40]!r}", param)
    return part.text or part.refusal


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
