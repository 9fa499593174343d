"""The interface that an API dialect, such as OpenAI's, implements for each of its routes.

A dialect translates the request and encodes the reply. `generation/` knows dialects only through
these types. `service/openai/endpoints.py` is an example.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

from tailrace.service.error_bodies import ErrorBody, error_body
from tailrace.service.generation.output import Delta, Reply
from tailrace.service.generation.reply_store import ReplyStore
from tailrace.service.generation.request import GenerationRequest, ModelDefaults
from tailrace.service.text.conversation import Conversation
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


class Encoder(ABC):
    """Writes one reply in a dialect.

    A stream is `opening`, an `event` for each delta, then `closing`. A reply that is not streamed
    is a `collect` for each delta, then `whole`. Any of a stream's parts may be empty.

    Another worker may have to take a stream over. So what it writes may depend on the request, the
    `ReplySource` and the deltas, but on nothing random.
    """

    progress_seconds: float | None = None  # If set, a stream also gets `progress` this often.

    def is_slow(self, delta: Delta) -> bool:
        """Whether encoding this delta may take long enough that it must leave the event loop."""
        return False

    @abstractmethod
    def opening(self) -> bytes: ...

    def resume(self, deltas: Sequence[Delta]) -> None:
        """After `opening`, catches up with the deltas that another worker has sent.

        Their outputs have no scores. Runs off the event loop.
        """
        for delta in deltas:
            self.event(delta)

    @abstractmethod
    def event(self, delta: Delta) -> bytes: ...

    def progress(self) -> bytes:
        return b""

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def collect(self, delta: Delta) -> None: ...

    @abstractmethod
    def whole(self) -> object:
        """The response body, to be encoded as JSON. Runs off the event loop."""

    def record(self) -> bytes | None:
        """After `closing` or `whole`, what the `ReplyStore` is to keep under the reply's id."""
        return None


@dataclass(frozen=True, slots=True)
class BrokenStream:
    """What is known of a stream that must end with an error. The router has no more than this."""

    id: str
    created: int
    model: str
    events: int  # How many the client has had.


@dataclass(frozen=True, slots=True, kw_only=True)
class Described:
    """What the OpenAPI document says of a route, and the shape of its errors."""

    path: str
    method: Literal["GET", "POST", "DELETE"] = "POST"
    summary: str
    request_schema: type | None = None
    response_schema: Any
    error_schema: type = ErrorBody
    # Takes the HTTP status, the message, the param and the code.
    error_body: Callable[[int, str, str | None, str | None], object] = error_body


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint(Described, Generic[Body]):
    """One POST route that generates text."""

    operation: str  # OpenTelemetry's `gen_ai.operation.name`.
    id_prefix: str  # With its separator.
    # Takes decoded JSON. If that refers to stored replies, returns a body with them written out.
    # It runs off the event loop, in the process that the client called. Raises RequestError.
    recall: Callable[[object, ReplyStore], bytes | None] | None = None
    # Words the refusal of a long prompt, from its tokens and their limit. Agents shorten their
    # history when they see the wording of the API's maker.
    too_long: Callable[[int, int], str] | None = None
    parse: Callable[[object], Body]  # Validates decoded JSON. Raises RequestError.
    # Takes the parsed body, the model's sampling defaults and the value of --max-logprobs.
    translate: Callable[[Body, ModelDefaults, int], GenerationRequest]
    prompt_fields: Callable[[Body], object]  # The router hashes these to guess at cache hits.
    encoder: Callable[[Body, ReplySource], Encoder]
    error_event: Callable[[Any, BrokenStream], bytes]  # Ends a stream with an error body.


@dataclass(frozen=True, slots=True, kw_only=True)
class CountingEndpoint(Described):
    """One POST route that counts a chat's tokens. Its body has a `model`."""

    parse: Callable[[object], Any]
    translate: Callable[[Any], Conversation]
    reply: Callable[[int], object]


@dataclass(frozen=True, slots=True, kw_only=True)
class StoreEndpoint(Described):
    """One route that reads or deletes a stored reply. Its path has an `{id}`."""

    # Takes the store, the id and the query parameters. It runs off the event loop, and raises a
    # RequestError with the code "not_found" for a 404.
    answer: Callable[[ReplyStore, str, Mapping[str, str]], object]
