"""Turns the engine's tokens for an admitted request into a stream of deltas to its choices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from tailrace.engine.errors import EngineError, RequestError
from tailrace.engine.request import FinishReason, Output, Request
from tailrace.service.generation.engine_client import EngineClient
from tailrace.service.text.detokenizer import Detokenizer, StopFilter
from tailrace.service.text.events import End, Event, Text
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
    characters: int = 0
    finish_reason: FinishReason | None = None
    texts: list[str] = field(default_factory=list)  # The raw output, before parsing.

    def take(self, output: Output) -> list[Event]:
        """Consumes one token and returns its events. A choice's last event is an `End`."""
        if self.scores_only:
            self.finish_reason = "length"
            return [End("length")]
        self.tokens += 1
        reason = output.finish_reason
        text = "" if reason == "stop" else self.detokenizer.add(output.token)
        if reason:
            text += self.detokenizer.rest()
        self.characters += len(text)
        if self.parser and self.parser.tool_policy:
            events = self._parse_then_stop(self.parser, text, reason)
        else:
            events = self._stop_then_parse(text, reason)
        if self.finish_reason:
            called = self.finish_reason == "stop" and self.parser and self.parser.calls
            events.append(End("tool_calls" if called else self.finish_reason))
        return events

    def _stop_then_parse(self, text: str, reason: FinishReason | None) -> list[Event]:
        self.texts.append(text := self._until_stop(text, reason))
        if self.parser:
            return self.parser.add(text, final=self.finish_reason is not None)
        return [Text(text)] if text else []

    def _parse_then_stop(
        self, parser: OutputParser, text: str, reason: FinishReason | None
    ) -> list[Event]:
        """With tools, stop strings apply only to the answer, so that none cuts a call in two."""
        self.texts.append(text)
        events = parser.add(text, final=reason is not None)
        for event in events:
            if isinstance(event, Text):
                event.text = self._until_stop(event.text, None)
        events.append(Text(self._until_stop("", "stop" if parser.done else reason)))
        return [event for event in events if not isinstance(event, Text) or event.text]

    def _until_stop(self, text: str, reason: FinishReason | None) -> str:
        if self.stops.stopped:
            return ""
        text = self.stops.add(text, reason is not None, self.tokens > self.request.min_tokens)
        self.finish_reason = "stop" if self.stops.stopped else reason
        return text


@dataclass(slots=True)
class Delta:
    """What one token adds to a choice."""

    choice: Choice
    output: Output
    offset: int  # Where the token starts in the choice's text.
    events: list[Event]

    @property
    def text(self) -> str:
        """The answer's text, without reasoning or tool calls."""
        return "".join([event.text for event in self.events if isinstance(event, Text)])


class Reply:
    """An async iterator over the deltas of an admitted request.

    Creating it submits the choices, `n` for each prompt, to the engine. The reader must call
    `close` however the reply ends.
    """

    def __init__(
        self, engine_client: EngineClient, choices: Sequence[Choice], n: int, bounded: bool
    ) -> None:
        """If `bounded` is false, the request is admitted even when the queue is full."""
        self.choices = choices
        self.completion_tokens = sum(choice.tokens for choice in choices)
        self.speculative = engine_client.speculates
        self.reasoning_tokens = 0
        self.accepted = self.rejected = 0  # Counts of draft tokens.
        self.error: Exception | None = None
        self._prompts = [choice.request for choice in choices[::n]]
        self.prompt_tokens = sum(len(request.prompt) for request in self._prompts)
        self._open = {choice.request.id: choice for choice in choices if not choice.finish_reason}
        self._last_finished = choices[0]
        self._engine_client = engine_client
        self._tokens = engine_client.admit(
            *(c.request for c in self._open.values()), bounded=bounded
        )

    @property
    def cached_tokens(self) -> int:
        return sum(min(r.timeline.cached_tokens, len(r.prompt)) for r in self._prompts)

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
            # A choice that a stop string has ended may still get outputs, which are dropped.
            if choice := self._open.get(output.request_id):
                delta = Delta(choice, output, choice.characters, choice.take(output))
                self.completion_tokens += not choice.scores_only
                self.accepted += output.drafted
                self.rejected += output.rejected
                if choice.finish_reason:
                    self._engine_client.release(output.request_id)
                    self._last_finished = self._open.pop(output.request_id)
                return delta
        raise StopAsyncIteration

    def close(self) -> None:
        for request_id in self._open:
            self._engine_client.release(request_id)
