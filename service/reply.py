"""An admitted request, read as pieces of its choices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from tailrace.engine.errors import EngineError, RequestError
from tailrace.engine.request import FinishReason, Output, Request
from tailrace.service.front import Front
from tailrace.service.parts import Parts, Splitter
from tailrace.service.text import Detokenizer, StopFilter


@dataclass(slots=True, eq=False)
class Choice:
    """One request to the engine, and how its tokens become text."""

    index: int
    request: Request
    detokenizer: Detokenizer
    stops: StopFilter
    splitter: Splitter | None = None
    prompt_text: str | None = None  # If it came as text.
    scores_only: bool = False  # The engine's one token was not asked for.
    tokens: int = 0
    characters: int = 0
    finish_reason: FinishReason | None = None
    texts: list[str] = field(default_factory=list)  # As the model wrote them.

    def take(self, output: Output) -> Parts:
        if self.scores_only:
            self.finish_reason = "length"
            return Parts()
        self.tokens += 1
        reason = output.finish_reason
        text = "" if reason == "stop" else self.detokenizer.add(output.token)
        if reason:
            text += self.detokenizer.rest()
        self.characters += len(text)
        if self.splitter and self.splitter.calling:  # A stop string must not cut a call in two.
            self.texts.append(text)
            parts = self.splitter.add(text, final=reason is not None)
            reason = "stop" if self.splitter.done else reason
            parts.content = self._until_stop(parts.content, reason)
            return parts
        self.texts.append(text := self._until_stop(text, reason))
        final = self.finish_reason is not None
        return self.splitter.add(text, final) if self.splitter else Parts(text)

    def _until_stop(self, text: str, reason: FinishReason | None) -> str:
        text = self.stops.add(text, reason is not None, self.tokens > self.request.min_tokens)
        self.finish_reason = "stop" if self.stops.stopped else reason
        return text


@dataclass(slots=True)
class Piece:
    """What one token adds to a choice."""

    choice: Choice
    output: Output
    offset: int  # Of the token in the choice's text.
    parts: Parts


class Reply:
    """Admits its choices, `n` for each prompt. Its reader must call `close`, however it ends."""

    def __init__(self, front: Front, choices: Sequence[Choice], n: int, bounded: bool) -> None:
        """Unless `bounded`, it is admitted however long the queue is."""
        self.choices = choices
        self.completion_tokens = sum(choice.tokens for choice in choices)
        self.speculative = front.speculates
        self.accepted = self.rejected = 0  # Drafts.
        self.error: Exception | None = None
        self._prompts = [choice.request for choice in choices[::n]]
        self.prompt_tokens = sum(len(request.prompt) for request in self._prompts)
        self._open = {choice.request.id: choice for choice in choices if not choice.finish_reason}
        self._last_finished = choices[0]
        self._front = front
        self._tokens = front.admit(*(c.request for c in self._open.values()), bounded=bounded)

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

    async def __anext__(self) -> Piece:
        while self._open:
            try:
                output = await self._tokens.next()
            except (EngineError, RequestError) as error:
                self.error = error
                raise
            if choice := self._open.get(output.request_id):  # Not if its text has stopped it.
                piece = Piece(choice, output, choice.characters, choice.take(output))
                self.completion_tokens += not choice.scores_only
                self.accepted += output.drafted
                self.rejected += output.rejected
                if choice.finish_reason:
                    self._front.release(output.request_id)
                    self._last_finished = self._open.pop(output.request_id)
                return piece
        raise StopAsyncIteration

    def close(self) -> None:
        for request_id in self._open:
            self._front.release(request_id)
