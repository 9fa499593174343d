"""Splits an assistant's text, as it arrives, into reasoning, content and tool calls.

The parser is a generator that yields whenever it needs more text. Its code therefore reads as if it
had the whole reply, and its result doesn't depend on how the text was split into chunks.
"""

from dataclasses import dataclass
from typing import Literal

from tailrace.service.text.call_parser import CallParser
from tailrace.service.text.conversation import Thinking, ToolPolicy
from tailrace.service.text.detokenizer import partial_match
from tailrace.service.text.events import CallArguments, CallBegun, Event, Reasoning, Text
from tailrace.service.text.harmony import FUNCTIONS, read_header
from tailrace.service.text.scanner import SPACES, Parsing, Scanner
from tailrace.service.text.tool_formats import END_RESPONSE, HERMES, RESPONSE, ToolFormat

Unwrap = Literal["never", "after thoughts", "always"]
"""When the `<response>` tags around an answer are removed."""

_GIVEN_CHUNK = 256  # Reading copies the unread text, so a long text is fed in chunks.


@dataclass(frozen=True, slots=True, kw_only=True)
class ParserOptions:
    """What the prompt and the request say about how to read a reply."""

    format: ToolFormat = HERMES
    # The text that the reply continues. None of it is emitted, except a call that it leaves
    # unfinished, which is emitted whole.
    given: str = ""
    constrained: bool = False  # A grammar binds the calls.
    space_before_thoughts: bool = True  # Leading whitespace is held, in case thoughts follow.
    unwrap: Unwrap = "never"
    keep_think_tags: bool = False  # The tags and the whitespace around them count as reasoning.


class OutputParser:
    """Parses one choice's text incrementally into events."""

    def __init__(
        self,
        thinking: Thinking,
        tool_policy: ToolPolicy | None,
        options: ParserOptions | None = None,
    ) -> None:
        self.options = options = options or ParserOptions()
        self.done = False  # Set when only one call is allowed and that call has ended.
        self.only_text = False  # Until the reply's end, `add` would return what it is given.
        self.thoughts: Literal["none", "open", "closed"] = "none"
        self._scanner = Scanner()
        self._calls = tool_policy and CallParser(
            self._scanner, tool_policy, options.constrained, self._emit
        )
        self._events: list[Event] = []
        self._received: int | None = None  # Characters of the reply. None while reading `given`.
        self._parser = self._parse(thinking)
        for at in range(0, len(options.given), _GIVEN_CHUNK):
            self._scanner.text += options.given[at : at + _GIVEN_CHUNK]
            next(self._parser, None)

    @property
    def broken_call(self) -> bool:
        """Whether the arguments of some call never ended."""
        return bool(self._calls and self._calls.broken)

    def add(self, text: str, final: bool, cut: bool = False) -> list[Event]:
        """Feeds more text and returns the new events.

        `final` marks the end of the reply, and `cut` says that the token limit caused it.
        """
        self._received = (self._received or 0) + len(text)
        self._scanner.text += text
        self._scanner.final, self._scanner.cut = final, cut
        next(self._parser, None)
        events, self._events = self._events, []
        return events

    def _parse(self, thinking: Thinking) -> Parsing[None]:
        yield from self._messages() if self.options.format.channels else self._reply(thinking)
        while not self.done:
            self._say(Text, self._scanner.pop(len(self._scanner.text)))
            self.only_text = self._received is not None
            yield

    def _reply(self, thinking: Thinking) -> Parsing[None]:
        """Reads thoughts, then text and calls. It returns once all that is left is text."""
        scanner, calls, unwrap = self._scanner, self._calls, self.options.unwrap
        if thinking != "never":
            yield from self._thoughts(begun=thinking == "has begun")
        depth = 0  # Of `<response>` tags. Those that the answer itself contains are kept.
        if unwrap == "always" or (unwrap == "after thoughts" and self.thoughts != "none"):
            depth = 1 if (yield from self._opening(RESPONSE)) else 0
        if depth:
            yield from scanner.skip()
        if calls and (yield from calls.starts_bare()):
            yield from self._read_calls(calls)
        starts = calls.policy.format.starts + calls.policy.format.inner_starts if calls else ()
        while not self.done and (markers := starts + (RESPONSE, END_RESPONSE) * bool(depth)):
            if not (yield from self._emit_until(markers, Text)):
                break
            if calls and scanner.text.lstrip(SPACES).startswith(starts):
                yield from self._read_calls(calls)
                continue
            tag = (yield from scanner.skip()) + (yield from scanner.take(RESPONSE, END_RESPONSE))
            if depth := depth + (1 if tag.endswith(RESPONSE) else -1):
                self._say(Text, tag)
            elif (space := (yield from scanner.skip())) and scanner.text:
                scanner.unread(space)

    def _messages(self) -> Parsing[None]:
        """The same for a reply in Harmony's format."""
        scanner, calls, keep = self._scanner, self._calls, self.options.keep_think_tags
        end = (self.options.format.thoughts.close,)
        while not self.done and (yield from scanner.more()):
            header = yield from read_header(scanner)
            name = header.recipient.removeprefix(FUNCTIONS)
            if calls and name and (name != header.recipient or calls.knows(name)):
                space = yield from scanner.skip()
                if (yield from scanner.peek("{")):
                    yield from calls.stream_arguments(name)
                    self._end_call(calls)
                    continue
                scanner.unread(space)
            if header.recipient or not header.channel:
                self._say(Text, header.text)
            else:
                self._say(Reasoning, header.text * keep)
            if header.channel == "analysis" and not header.recipient:
                self.thoughts = "open"
                if (yield from self._emit_until(end, Reasoning)):
                    self.thoughts = "closed"
            elif header.channel == "final" and self.options.constrained:
                return  # The grammar allows no further message, so a marker here is only quoted.
            else:
                yield from self._emit_until(end, Text)

    def _thoughts(self, begun: bool) -> Parsing[None]:
        scanner, keep = self._scanner, self.options.keep_think_tags
        tags = self.options.format.thoughts
        if begun:
            self.thoughts = "open"
        elif not (self.options.space_before_thoughts or (yield from scanner.peek(tags.open))):
            return
        if not ((tag := (yield from self._opening(tags.open))) or begun):
            return
        self.thoughts = "open"
        self._say(Reasoning, (tag + (yield from scanner.skip())) * keep)
        if (yield from self._emit_until((tags.close,), Reasoning)):
            self.thoughts = "closed"
            self._say(Reasoning, (yield from scanner.skip(tags.close)) * keep)

    def _opening(self, tag: str) -> Parsing[str]:
        """Consumes and returns `tag` with the whitespace before it, if the text opens with it."""
        space = yield from self._scanner.skip()
        if not (yield from self._scanner.take(tag)):
            if tag == RESPONSE and self._scanner.cut:
                self._scanner.drop_partial([tag])
            self._scanner.unread(space)
            return ""
        return space + tag

    def _read_calls(self, calls: CallParser) -> Parsing[None]:
        """Reads consecutive calls. Text that turns out not to be a call is emitted as content."""
        follows_call = False
        while not self.done:
            if (text := (yield from calls.read(follows_call))) is not None:
                self._say(Text, text)
                return
            follows_call = True
            self._end_call(calls)

    def _end_call(self, calls: CallParser) -> None:
        self.done = not calls.policy.parallel
        if self._received is None:  # The client wrote this call itself.
            self._events, calls.count, calls.broken = [], 0, False

    def _emit_until(self, markers: tuple[str, ...], kind: type[Text | Reasoning]) -> Parsing[bool]:
        """Emits text as `kind` up to a marker, without the whitespace just before the marker.

        The marker is not consumed. Returns False if the reply ends without one.
        """
        scanner, openers = self._scanner, frozenset(marker[0] for marker in markers)
        while True:
            text = scanner.text
            if not scanner.final and openers.isdisjoint(text):  # As for most tokens.
                self._say(kind, scanner.pop(len(text.rstrip(SPACES))))
                yield
                continue
            found = min((at for at in map(text.find, markers) if at >= 0), default=-1)
            safe = found if found >= 0 else min(partial_match(text, m) for m in markers)
            if scanner.cut and found < 0 and END_RESPONSE in markers:
                half_tag = partial_match(text, END_RESPONSE)
                scanner.text = text = text[:half_tag].rstrip(SPACES) if text[half_tag:] else text
            safe = len(text if scanner.final and found < 0 else text[:safe].rstrip(SPACES))
            self._say(kind, scanner.pop(safe))
            if found >= 0 or scanner.final:
                return found >= 0
            yield

    def _say(self, kind: type[Text | Reasoning], text: str) -> None:
        """Emits the text that was just read, without any part of it that was given."""
        if (read := (self._received or 0) - len(self._scanner.text)) > 0:
            self._emit(kind(text[-read:]))

    def _emit(self, event: Text | Reasoning | CallBegun | CallArguments) -> None:
        """Merges text into the previous event if their types match. Drops empty text."""
        last = self._events[-1] if self._events else None
        if isinstance(event, CallBegun):
            self._events.append(event)
        elif isinstance(last, type(event)):
            last.text += event.text
        elif event.text:
            self._events.append(event)
