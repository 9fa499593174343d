"""Turns the engine's tokens for an admitted request into a stream of deltas to its choices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from tailrace.engine.errors import EngineError, RequestError
from tailrace.engine.request import FinishReason, Output, Request
from tailrace.service.generation.engine_client import EngineClient, TokenStream
from tailrace.service.text.call_ids import call_id
from tailrace.service.text.detokenizer import Detokenizer, StopFilter
from tailrace.service.text.events import CallBegun, End, Event, Reasoning, Text
from tailrace.service.text.output_parser import OutputParser


@dataclass(slots=True, eq=False)
class Choice:
    """One of a reply's choices: its engine request, and the state that turns tokens into text."""

    index: int
    request: Request
    detokenizer: Detokenizer
    stops: StopFilter
    parser: OutputParser | None = None
    prompt_text: str | None = None  # None if the prompt came as token ids.
    # The client wants only prompt scores, so the sampled token is dropped.
    scores_only: bool = False
    tokens: int = 0
    reasoning_tokens: int = 0  # The reply's tokens up to and including the end of its thoughts.
    characters: int = 0
    finish_reason: FinishReason | None = None
    end: End | None = None  # Its last event, whose reason tells calls from other stops.
    texts: list[str] = field(default_factory=list)  # The raw output, before parsing.
    _called: bool = field(default=False, init=False)

    def take(self, output: Output) -> list[Event]:
        """Consumes one token and returns its events. A choice's last event is an `End`."""
        if self.scores_only:
            self.finish_reason, self.end = "length", End("length")
            return [self.end]
        self.tokens += 1
        reason = output.finish_reason
        shown = reason != "stop" or (self.stops.inclusive and not self._called)
        text = self.detokenizer.add(output.token) if shown else ""
        if reason:
            text += self.detokenizer.rest()
        self.characters += len(text)
        self.finish_reason = reason
        if self.parser and (reason or not self.parser.only_text):
            self.texts.append(text)
            events = self._parse(self.parser, text)
        else:
            raw, text = text, self._until_stop(text, reason is not None)
            self.texts.append(raw if self.parser else text)
            events = [Text(text)] if text else []
        if self.finish_reason:
            whole = self._called and self.parser and not self.parser.broken_call
            called = whole and self.finish_reason == "stop"
            self.end = End("tool_calls" if called else self.finish_reason)
            events.append(self.end)
        return events

    def _parse(self, parser: OutputParser, text: str) -> list[Event]:
        """Stop strings apply only to the answer, so that none ends a thought or cuts a call."""
        reason, was_closed = self.finish_reason, parser.thoughts == "closed"
        parsed = parser.add(text, final=reason is not None, cut=reason == "length")
        if not was_closed and parser.thoughts != "none":
            self.reasoning_tokens = self.tokens
            close = parser.options.format.thoughts.close
            if parser.thoughts == "closed" and close in self.stops and self._may_stop:
                # The client asked for the thoughts alone.
                self.finish_reason = "stop"
                parsed = [
                    Reasoning(event.text.partition(close)[0])
                    for event in parsed
                    if isinstance(event, Reasoning)
                ]
        if parser.done and not (reason and parser.broken_call):
            self.finish_reason = "stop"
        events: list[Event] = []
        for event in parsed:
            if isinstance(event, Text):
                event.text = self._until_stop(event.text, final=False)
            elif isinstance(event, CallBegun):  # No stop string spans a call.
                events.append(Text(self._until_stop("", final=True)))
                self._called = True
                event.id = call_id(parser.options.format.call_ids, self.request.id, event.index)
            elif isinstance(event, Reasoning) and parser.options.keep_think_tags:
                event = Text(event.text)
            events.append(event)
            if self.stops.stopped:
                break
        if self.finish_reason and not self.stops.stopped:
            events.append(Text(self._until_stop("", final=True)))
        return [event for event in events if not isinstance(event, Text) or event.text]

    @property
    def _may_stop(self) -> bool:
        return self.tokens > self.request.min_tokens

    def _until_stop(self, text: str, final: bool) -> str:
        if not self.stops.any:
            return text
        text = self.stops.add(text, final, self._may_stop)
        if self.stops.stopped:
            self.finish_reason = "stop"
        return text


@dataclass(slots=True)
class Delta:
    """What one token adds to a choice."""

    choice: Choice
    output: Output
    offset: int  # Where the token starts in the choice's text.
    events: list[Event]

    @property
    def token_ids(self) -> list[int]:
        return [] if self.choice.scores_only else [self.output.token]

    @property
    def text(self) -> str:
        """The answer's text, without reasoning or tool calls."""
        return "".join([event.text for event in self.events if isinstance(event, Text)])


class Reply:
    """An async iterator over the deltas of an admitted request.

    It has `n` choices for each prompt. The reader must call `close` however the reply ends.
    """

    def __init__(
        self, engine_client: EngineClient, choices: Sequence[Choice], n: int, tokens: TokenStream
    ) -> None:
        self.choices = choices
        self.completion_tokens = sum(choice.tokens for choice in choices)
        self.speculative = engine_client.speculates
        self.accepted = self.rejected = 0  # Counts of draft tokens.
        self.error: Exception | None = None
        self._prompts = [choice.request for choice in choices[::n]]
        self.prompt_tokens = sum(len(request.prompt) for request in self._prompts)
        self._open = {choice.request.id: choice for choice in choices if not choice.finish_reason}
        self._last_finished = choices[0]
        self._engine_client, self._tokens = engine_client, tokens
        self.arrival = tokens.arrival
        self._version: str | None = None

    @property
    def cached_tokens(self) -> int:
        return sum(min(r.timeline.cached_tokens, len(r.prompt)) for r in self._prompts)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def weight_version(self) -> str:
        """Certain once a token has come: until then, an update may be holding the request back."""
        if not self._version:  # A front end has not heard of a choice that is still in the queue.
            versions = (choice.request.timeline.weight_version for choice in self.choices)
            self._version = next(filter(None, versions), None)
        return self._version or self._engine_client.weight_version

    @property
    def slowest(self) -> Choice:
        """The choice that the client waited for longest."""
        return next(reversed(self._open.values()), self._last_finished)

    @property
    def finished(self) -> bool:
        return not self._open

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        while self._open:
            try:
                output = await self._tokens.next()
            except (EngineError, RequestError) as error:
                self.error = error
                raise
            if delta := self._take(output):
                return delta
        raise StopAsyncIteration

    def poll(self) -> Delta | None:
        """The next delta, if its token has come already."""
        while self._open and (output := self._tokens.poll()):
            if delta := self._take(output):
                return delta
        return None

    def _take(self, output: Output) -> Delta | None:
        # A choice that a stop string has ended may still get outputs, which are dropped.
        if not (choice := self._open.get(output.request_id)):
            return None
        delta = Delta(choice, output, choice.characters, choice.take(output))
        self.completion_tokens += not choice.scores_only
        self.accepted += output.drafted
        self.rejected += output.rejected
        if choice.finish_reason:
            self._engine_client.release(output.request_id)
            self._last_finished = self._open.pop(output.request_id)
        return delta

    def close(self) -> None:
        for request_id in self._open:
            self._engine_client.release(request_id)
