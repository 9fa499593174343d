"""The interface that an API dialect, such as OpenAI's, implements for each of its routes.

A dialect translates the request and encodes the reply. `generation/` knows dialects only through
these types. `service/openai/endpoints.py` is an example.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from tailrace.service.generation.output import Delta, Reply
from tailrace.service.generation.request import GenerationRequest, ModelDefaults
from tailrace.telemetry.timeline import Cause

if TYPE_CHECKING:  # The router runs without a tokenizer.
    from tailrace.service.text.tokenizer import Tokenizer


class RequestBody(Protocol):
    """The two fields of a request that the server reads before translating it."""

    @property
    def model(self) -> str | None: ...

    @property
    def stream(self) -> bool | None: ...


Body = TypeVar("Body", bound=RequestBody)


@dataclass(frozen=True, slots=True)
class ReplySource:
    """What an encoder reads besides the request's body and the deltas."""

    id: str
    created: int  # Seconds since the epoch.
    model: str
    tokenizer: "Tokenizer"
    reply: Reply  # Holds the choices, and the token counts so far.
    latency: Callable[[], dict[Cause, float]]  # The request's seconds so far, by cause.


class Encoder(Protocol):
    """Writes one reply in a dialect.

    A stream is `opening`, an `event` for each delta, then `closing`. A reply that is not streamed
    is a `collect` for each delta, then `whole`.
    """

    def is_slow(self, delta: Delta) -> bool:
        """Whether encoding this delta may take long enough that it must leave the event loop."""

    def opening(self) -> bytes: ...

    def event(self, delta: Delta) -> bytes: ...

    def closing(self) -> bytes: ...

    def collect(self, delta: Delta) -> None: ...

    def whole(self) -> object:
        """The response body, to be encoded as JSON. Runs off the event loop."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint(Generic[Body]):
    """One POST route that generates text."""

    path: str
    summary: str  # The summary and the two schemas go into the OpenAPI document.
    request_schema: type[Body]
    response_schema: type
    operation: str  # OpenTelemetry's `gen_ai.operation.name`.
    id_prefix: str
    parse: Callable[[object], Body]  # Validates decoded JSON. Raises RequestError.
    # Takes the parsed body, the model's sampling defaults and the value of --max-logprobs.
    translate: Callable[[Body, ModelDefaults, int], GenerationRequest]
    prompt_fields: Callable[[Body], object]  # The router hashes these to guess at cache hits.
    encoder: Callable[[Body, ReplySource], Encoder]
    # Takes the HTTP status, the message, the param and the code.
    error_body: Callable[[int, str, str | None, str | None], object]
    error_event: Callable[[object], bytes]  # Ends a stream with an error body.
