"""One admitted request, read as chunks of text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from tailrace.engine.errors import EngineError
from tailrace.engine.request import FinishReason, Request
from tailrace.service.front import TokenStream
from tailrace.service.text import Detokenizer, StopFilter


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    """The next piece of a reply. Joined, the chunks' texts are the whole reply."""

    text: str
    """Empty while a character is incomplete, or while the text might be part of a stop string."""
    token_ids: tuple[int, ...]
    """The tokens sampled since the previous chunk, a final end token included."""
    finish_reason: FinishReason | None
    """On the last chunk, "stop" or "length"."""


class Reply:
    """Its reader must call `close`, whether or not it reads to the end."""

    def __init__(
        self,
        request: Request,
        tokens: TokenStream,
        detokenizer: Detokenizer,
        stops: StopFilter,
        on_close: Callable[["Reply"], None],
    ) -> None:
        self.request = request
        self.completion_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self._tokens, self._detokenizer, self._stops = tokens, detokenizer, stops
        self._on_close = on_close
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if self._closed:
            raise StopAsyncIteration
        try:
            output = await self._tokens.next()
        except EngineError as error:
            self.error = str(error)
            raise
        self.completion_tokens += 1
        reason = output.finish_reason
        text = "" if reason == "stop" else self._detokenizer.add(output.token)
        if reason:
            text += self._detokenizer.rest()
        text = self._stops.add(text, final=reason is not None)
        self.finish_reason = "stop" if self._stops.stopped else reason
        if self.finish_reason:
            self.close()
        return Chunk(text=text, token_ids=(output.token,), finish_reason=self.finish_reason)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._on_close(self)
