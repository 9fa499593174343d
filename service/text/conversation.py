"""A chat, independent of any API dialect. Dialects decode messages and tools into these types."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from tailrace.engine.errors import RequestError
from tailrace.service.text.tool_formats import ToolFormat

Schema = dict[str, Any]
"""A JSON schema, as the client sent it."""

Thinking = Literal["never", "may", "has begun"]
"""Whether a reply opens with reasoning. It "has begun" if the prompt ends in `<think>`."""


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def definition(self) -> dict[str, Any]:
        """The JSON object that chat templates expect. Fields that were not given are left out."""
        given = ((each.name, getattr(self, each.name)) for each in fields(self))
        return {name: value for name, value in given if value is not None}


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the assistant made in an earlier turn."""

    name: str
    arguments: str | dict[str, Any] | None = None  # A string holds JSON, perhaps cut short.
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    parts: Sequence[str] = ()  # The text parts of its content.
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # In a tool message, the call that it answers.


@dataclass(frozen=True, slots=True)
class NamedTool:
    """A tool choice that demands exactly one call, to this tool."""

    name: str


@dataclass(frozen=True, slots=True)
class ToolPolicy:
    """Which calls a reply may make, and in what syntax. The parser and the grammar both obey it."""

    format: ToolFormat
    tools: Sequence[Tool]
    required: bool  # The reply must make a call.
    parallel: bool  # The reply may make more than one call.
    restricted: bool = False  # The prompt lists more tools than these, so a grammar must hold it.


@dataclass(frozen=True, slots=True)
class Conversation:
    """Everything that a chat template renders into a prompt."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def tool_policy(self, tool_format: ToolFormat) -> ToolPolicy | None:
        """Returns None if the reply may call no tool."""
        tools, choice = self.tools, self.tool_choice
        if len({tool.name for tool in tools}) < len(tools):
            raise RequestError("two of the `tools` have the same name", "tools")
        if isinstance(choice, NamedTool):
            if not (named := [tool for tool in tools if tool.name == choice.name]):
                raise RequestError(f"`tools` has no {choice.name!r}", "tool_choice")
            return ToolPolicy(tool_format, named, required=True, parallel=False)
        if choice == "required" and not tools:
            raise RequestError("`tool_choice` is required, but there are no `tools`", "tool_choice")
        if choice == "none" or not tools:
            return None
        return ToolPolicy(tool_format, tools, choice == "required", self.parallel_tool_calls)
