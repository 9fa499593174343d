"""Turns messages and tools into a prompt, by the model's chat template."""

import contextlib
import inspect
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tailrace.engine.errors import RequestError, StartupError, one_line
from tailrace.service.bounded_json import load_json
from tailrace.service.settings import read_text
from tailrace.service.text.conversation import Conversation, Message, Tool, ToolCall
from tailrace.service.text.tokenizer import Tokenizer
from tailrace.service.text.tool_formats import (
    DSML,
    HERMES,
    UNSUPPORTED,
    format_of,
)

Turn = dict[str, Any]

_PROBE = "probe_text"
_USER_TURN = {"role": "user", "content": "?"}


class ChatTemplate:
    """Renders a conversation into a prompt with the model's Jinja template.

    At startup it renders sample chats, to find out whether the template lists tools, writes past
    calls and accepts a system message. Whatever the template can't write is put into the messages'
    text instead.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        folder: Path,
        given: str | None,
        trust_control_tokens: bool = False,
    ) -> None:
        self._pretrained = pretrained = tokenizer.pretrained
        path = Path(os.path.expanduser(given)) if given else folder / "chat_template.jinja"
        if given or (path.exists() and isinstance(pretrained.chat_template, str)):
            pretrained.chat_template = read_text(path)  # transformers keeps a byte-order mark.
        else:
            path = folder / "tokenizer_config.json"
        self.source: str | None = None
        if pretrained.chat_template or given:
            self._check(path, strictly=bool(given))
            self.source = pretrained.get_chat_template(tools=[])

        self._own_format = format_of(self.source or "")
        self.tool_format = self._own_format or (
            UNSUPPORTED if DSML in (self.source or "") else HERMES
        )
        function = {"name": _PROBE, "description": "", "parameters": {"type": "object"}}
        listing = self._try([_USER_TURN], tools=[{"type": "function", "function": function}])
        self._lists_tools = bool(self._own_format) and _PROBE in listing
        self._takes_system = _PROBE in self._try(
            [{"role": "system", "content": _PROBE}, _USER_TURN]
        )
        # How the template wants a past call's arguments, or None if it doesn't write calls.
        self._arguments: type | None = None
        self._takes_parallel_calls = True
        calls = [ToolCall("f", {_PROBE: 1})]
        one, two = (Message("assistant", ["!"], tool_calls=calls * count) for count in (1, 2))
        written = _PROBE if self.tool_format.tags else f'"{_PROBE}": 1'
        for kind in (dict, str, None) if self._own_format else ():
            self._arguments = kind
            if written in self._try([_USER_TURN, self._turn(one)]):
                break
        self._takes_parallel_calls = bool(self._try([_USER_TURN, self._turn(two)]))

    def render(self, chat: Conversation) -> str:
        if self.source is None:
            raise RequestError(
                "this model has no chat template; use /v1/completions, or serve it with "
                "--chat-template FILE",
                "messages",
            )
        turns = [self._turn(message) for message in chat.messages]
        options = self._options(chat)
        if not self._own_format:
            turns = _tool_results_as_user_turns(turns)
        if chat.tools and chat.tool_choice != "none":
            if self.tool_format is UNSUPPORTED:
                raise RequestError(
                    "this model's chat template writes tool calls in DSML, which is not supported; "
                    "leave out `tools`, or serve it with another --chat-template",
                    "tools",
                )
            if self._lists_tools:
                options["tools"] = [
                    {"type": "function", "function": tool.definition()} for tool in chat.tools
                ]
            else:
                self._describe_tools(chat.tools, turns)
        try:
            return self._apply(turns, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            message = f"the chat template refused these messages: {one_line(error)}"
            raise RequestError(message, "messages") from None

    def _apply(self, turns: list[Turn], **options: Any) -> str:
        return str(self._pretrained.apply_chat_template(turns, tokenize=False, **options))

    def _try(self, turns: list[Turn], **options: Any) -> str:
        """Renders the turns, or returns an empty string if the template raises an error."""
        with contextlib.suppress(Exception):
            return self._apply(turns, **options)
        return ""

    def _check(self, path: Path, strictly: bool) -> None:
        try:
            text = self._apply([{"role": "user", "content": _PROBE}])
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"{path}, line {error.lineno}: {one_line(error)}") from None
        except Exception:
            text = _PROBE  # A valid template may demand other turns, such as a system message.
        if strictly and (_PROBE not in text or not self._pretrained.chat_template):
            raise StartupError(f"{path} is not a chat template: it never writes a user's message")

    def _options(self, chat: Conversation) -> dict[str, Any]:
        options = dict(chat.template_kwargs)
        parameters = inspect.signature(self._pretrained.apply_chat_template).parameters
        for name in options.keys() & {*parameters, "messages", "self"} - {"documents"}:
            message = f"`chat_template_kwargs` may not set `{name}`"
            raise RequestError(message, "chat_template_kwargs")
        if chat.reasoning_effort:
            options.setdefault("reasoning_effort", chat.reasoning_effort)
        options["add_generation_prompt"] = chat.add_generation_prompt
        options["continue_final_message"] = chat.continue_final_message
        return options

    def _turn(self, message: Message) -> Turn:
        role = "system" if message.role == "developer" else message.role
        turn: Turn = {"role": role, "content": "".join(message.parts)}
        optional = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_call_id": message.tool_call_id,
        }
        turn |= {key: value for key, value in optional.items() if value}
        calls = message.tool_calls
        if calls and self._arguments and (self._takes_parallel_calls or len(calls) == 1):
            turn["tool_calls"] = [
                {"id": call.id, "type": "function", "function": _function(call, self._arguments)}
                for call in calls
            ]
        elif calls:
            pairs = ((call.name, _function(call, str)["arguments"]) for call in calls)
            turn["content"] += "\n" * bool(turn["content"]) + self.tool_format.write(pairs)
        return turn

    def _describe_tools(self, tools: Sequence[Tool], turns: list[Turn]) -> None:
        """Adds the tools' definitions to `turns`, for a template that doesn't list tools itself."""
        listed = (json.dumps(tool.definition(), ensure_ascii=False) for tool in tools)
        example = self.tool_format.write([("FUNCTION_NAME", '{"ARGUMENT": "VALUE"}')])
        text = "\n".join(
            ["You can call these functions:", *listed, "To call one, reply in this form:", example]
        )
        if turns[0]["role"] == "system":
            turns[0]["content"] += f"\n\n{text}"
        elif self._takes_system:
            turns.insert(0, {"role": "system", "content": text})
        else:
            turns[0]["content"] = f"{text}\n\n{turns[0]['content']}"


def _function(call: ToolCall, arguments_as: type) -> dict[str, Any]:
    arguments = call.arguments or {}
    if isinstance(arguments, dict) and arguments_as is str:
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif isinstance(arguments, str) and arguments_as is dict:
        with contextlib.suppress(RequestError):  # Truncated JSON stays a string.
            arguments = load_json(arguments.encode(errors="replace"))
    return {"name": call.name, "arguments": arguments}


def _tool_results_as_user_turns(turns: list[Turn]) -> list[Turn]:
    """Turns tool results into user turns, for a template that has no tool role.

    Consecutive results share one turn.
    """
    merged: list[Turn] = []
    for before, turn in zip([_USER_TURN, *turns], turns, strict=False):
        if turn["role"] != "tool":
            merged.append(turn)
            continue
        result = f"<tool_response>\n{turn['content']}\n</tool_response>"
        if before["role"] == "tool":
            merged[-1]["content"] += f"\n{result}"
        else:
            merged.append({"role": "user", "content": result})
    return merged
