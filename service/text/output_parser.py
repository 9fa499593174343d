"""Splits an assistant's text, as it arrives, into reasoning, content and tool calls.

The parser is a generator that yields whenever it needs more text. Its code therefore reads as if it
had the whole reply, and its result doesn't depend on how the text was split into chunks.
"""

import json
import re
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import TypeVar

from tailrace.service.text.conversation import Thinking, ToolPolicy
from tailrace.service.text.detokenizer import partial_match
from tailrace.service.text.events import CallArguments, CallBegun, Event, Reasoning, Text
from tailrace.service.text.tool_arguments import as_json, types_of
from tailrace.service.text.tool_formats import END_THINK, THINK, Tags

T = TypeVar("T")
# A parsing step, which yields to wait for more text and finally returns a T.
Parsing = Generator[None, None, T]

_JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')
_MARKED_HEAD = re.compile(r"(?:function<[^<>]+>)?([^\s<>]+)(?:<[^<>]+>)?\s*(?:```(?:json)?\s*)?")
_IN_NAME = re.compile(r'[^\s"\\<>]')
_BARE_STARTS = ('{"name"', '{"type":"function"')
_MAX_HEAD_CHARACTERS = 400
_SPACES = " \n\r\t"


@dataclass(slots=True)
class _Nesting:
    """Tracks the nesting depth of JSON, one character at a time."""

    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    def add(self, character: str) -> None:
        if self.escaped:
            self.escaped = False
        elif self.quoted:
            self.escaped, self.quoted = character == "\\", character != '"'
        else:
            self.quoted = character == '"'
            self.depth += (character in "{[") - (character in "}]")


class OutputParser:
    """Parses one choice's text incrementally into events."""

    def __init__(self, thinking: Thinking, tool_policy: ToolPolicy | None) -> None:
        self.calls = 0
        self.done = False  # Set when only one call is allowed and that call is complete.
        self.tool_policy = tool_policy
        self._text, self._final = "", False
        self._events: list[Event] = []
        self._parser = self._parse(thinking)

    def add(self, text: str, final: bool) -> list[Event]:
        """Feeds more text and returns the new events. `final` marks the end of the reply."""
        self._text, self._final, self._events = self._text + text, final, []
        next(self._parser, None)
        return self._events

    def _parse(self, thinking: Thinking) -> Parsing[None]:
        if thinking != "never":
            space = yield from self._skip(())
            if (yield from self._take((THINK,))) or thinking == "has begun":
                yield from self._skip(())
                yield from self._emit_until((END_THINK,), Reasoning)
                yield from self._skip((END_THINK,))
            else:
                self._text = space + self._text
        if tool_policy := self.tool_policy:
            if tool_policy.format.bare and (yield from self._starts_bare()):
                yield from self._calls(tool_policy, known_only=True)
            starts = tool_policy.format.starts
            while not self.done and (yield from self._emit_until(starts, Text)):
                yield from self._calls(tool_policy, known_only=False)
        while not self.done:
            self._emit(Text(self._pop(len(self._text))))
            yield

    def _calls(self, tool_policy: ToolPolicy, known_only: bool) -> Parsing[None]:
        """Reads consecutive calls. Text that turns out not to be a call is emitted as content.

        With `known_only`, JSON counts as a call only if it names one of the request's tools.
        """
        form, before = tool_policy.format, self.calls
        while not self.done:
            skipped = yield from self._skip((*form.markers, *form.punctuation))
            if form.is_json and self._text.startswith("{"):
                text = yield from self._json_call(tool_policy, known_only)
            elif form.tags and skipped.rstrip().endswith(form.tags.name):
                text = yield from self._tagged_call(tool_policy, form.tags)
            elif not (form.is_json or form.tags) and skipped.rstrip().endswith(form.markers[2]):
                text = yield from self._marked_call()
            else:
                if self.calls == before:
                    self._emit(Text(skipped))
                else:
                    self._drop_partial_marker(form.markers)
                return
            if text is not None:
                self._emit(Text(skipped + text))
                return
            self.done = not tool_policy.parallel

    def _json_call(self, tool_policy: ToolPolicy, known_only: bool) -> Parsing[str | None]:
        """Reads a call that is one JSON object. Returns None, or the text read if it is no call."""

        def allowed(name: object) -> bool:
            known = (name == function.name for function in tool_policy.tools)
            return isinstance(name, str) and (not known_only or any(known))

        nesting, text, streamed = _Nesting(), "", False
        while (nesting.depth or not text) and (yield from self._more()):
            opens = self._text[0] == "{" and nesting.depth == 1 and not streamed
            if opens and (head := _JSON_HEAD.fullmatch(text)) and allowed(head[1]):
                streamed = True
                yield from self._stream_arguments(head[1])
            else:
                text += self._pop(1)
                nesting.add(text[-1])
        if streamed:
            return None
        # The call could not be streamed: its keys came in another order, or its arguments were a
        # string or were missing.
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return text
        given = call.get("arguments", call.get("parameters"))
        if not allowed(call.get("name")) or (known_only and given is None):
            return text
        given = given if isinstance(given, str) else json.dumps(given or {}, ensure_ascii=False)
        name, given = (s.encode(errors="replace").decode() for s in (call["name"], given))
        self._begin_call(name, given)
        return None

    def _marked_call(self) -> Parsing[str | None]:
        """Like `_json_call`, for DeepSeek's form: a name between markers, then JSON arguments."""
        text = ""
        while len(text) < _MAX_HEAD_CHARACTERS and (yield from self._more()):
            if self._text[0] == "{" and (head := _MARKED_HEAD.fullmatch(text)):
                yield from self._stream_arguments(head[1])
                return None
            text += self._pop(1)
        return text

    def _tagged_call(self, tool_policy: ToolPolicy, tags: Tags) -> Parsing[str | None]:
        """Like `_json_call`, for a call whose arguments are in tags. They are emitted as JSON."""
        name = ""
        while (
            len(name) < _MAX_HEAD_CHARACTERS
            and (yield from self._more())
            and _IN_NAME.match(self._text)
        ):
            name += self._pop(1)
        text = name + (yield from self._skip(tags.after_name))
        if name and self._text.startswith("{"):
            yield from self._stream_arguments(name)
            return None
        if not (name and (tag := (yield from self._take((tags.key, tags.end))))):
            return text
        schemas = (f.parameters for f in tool_policy.tools if f.name == name and f.parameters)
        schema, comma = next(schemas, {}), ""
        self._begin_call(name, "{")
        while tag == tags.key:
            key: list[str] = []
            if not (yield from self._read_until((tags.after_key,), key.append)):
                return None
            self._add_arguments(f"{comma}{json.dumps(''.join(key), ensure_ascii=False)}: ")
            if not (yield from self._tagged_value(tags, types_of(schema, "".join(key)))):
                return None
            yield from self._skip(())
            tag, comma = (yield from self._take((tags.key,))), ", "
            self._drop_partial_marker(() if tag else (tags.key,))
        self._add_arguments("}")
        return None

    def _tagged_value(self, tags: Tags, types: set[str]) -> Parsing[bool]:
        """Reads one argument's value. Returns False if the reply ended inside it.

        A value that can only be a string is streamed. Any other is buffered, since its type is
        known only at its end.
        """
        ends: tuple[str, ...] = (tags.after_value,)
        if tags.padded:
            yield from self._take(("\n",))
            ends += (f"\n{tags.after_value}",)
        else:
            yield from self._skip(())
            if not (yield from self._take((tags.value,))):
                self._drop_partial_marker((tags.value,))
        if types == {"string"}:
            self._add_arguments('"')
            whole = yield from self._read_until(
                ends, lambda text: self._add_arguments(_escaped(text))
            )
            self._add_arguments('"' * whole)
        else:
            value: list[str] = []
            if whole := (yield from self._read_until(ends, value.append)):
                self._add_arguments(as_json("".join(value), types))
        return whole

    def _stream_arguments(self, name: str) -> Parsing[None]:
        nesting = _Nesting()
        self._begin_call(name, "")
        while (yield from self._more()):
            self._add_arguments(character := self._pop(1))
            nesting.add(character)
            if not nesting.depth:
                return

    def _begin_call(self, name: str, arguments: str) -> None:
        self._events.append(CallBegun(self.calls, name))
        self.calls += 1
        self._add_arguments(arguments)

    def _add_arguments(self, arguments: str) -> None:
        self._emit(CallArguments(self.calls - 1, arguments))

    def _emit(self, event: Text | Reasoning | CallArguments) -> None:
        """Merges an event into the previous one if their types match. Drops an empty event."""
        last = self._events[-1] if self._events else None
        if isinstance(last, type(event)):
            last.text += event.text
        elif event.text:
            self._events.append(event)

    def _read_until(self, ends: tuple[str, ...], keep: Callable[[str], None]) -> Parsing[bool]:
        """Passes text to `keep` up to one of `ends`, which is consumed too.

        Returns False if the reply ended first.
        """
        while not (yield from self._take(ends)):
            self._drop_partial_marker(ends)
            if not self._text:
                return False
            keep(self._pop(1))
        return True

    def _drop_partial_marker(self, markers: Iterable[str]) -> None:
        """Discards the remaining text if the reply ended partway through one of `markers`."""
        if self._final and any(marker.startswith(self._text) for marker in markers):
            self._text = ""

    def _starts_bare(self) -> Parsing[bool]:
        """Whether the text opens like a JSON call that has no marker before it."""
        while True:
            dense = re.sub(f"[{_SPACES}]", "", self._text)
            if dense.startswith(_BARE_STARTS):
                return True
            if self._final or not any(start.startswith(dense) for start in _BARE_STARTS):
                return False
            yield

    def _emit_until(self, markers: tuple[str, ...], kind: type[Text | Reasoning]) -> Parsing[bool]:
        """Emits text as `kind` up to a marker, without the whitespace just before the marker.

        The marker is not consumed. Returns False if the reply ends without one.
        """
        while True:
            found = min((at for at in map(self._text.find, markers) if at >= 0), default=-1)
            safe = found if found >= 0 else min(partial_match(self._text, m) for m in markers)
            safe = len(
                self._text if self._final and found < 0 else self._text[:safe].rstrip(_SPACES)
            )
            self._emit(kind(self._pop(safe)))
            if found >= 0 or self._final:
                return found >= 0
            yield

    def _skip(self, fillers: Iterable[str]) -> Parsing[str]:
        """Consumes and returns any run of whitespace and `fillers`."""
        skipped = ""
        while taken := (yield from self._take((*fillers, *_SPACES))):
            skipped += taken
        return skipped

    def _take(self, options: tuple[str, ...]) -> Parsing[str]:
        """Consumes and returns the option that the text starts with, or "" if there is none."""
        while True:
            for option in options:
                if self._text.startswith(option):
                    return self._pop(len(option))
            if self._final or not any(option.startswith(self._text) for option in options):
                return ""
            yield

    def _more(self) -> Parsing[bool]:
        """Waits until there is text to read. Returns False at the end of the reply."""
        while not (self._text or self._final):
            yield
        return bool(self._text)

    def _pop(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
