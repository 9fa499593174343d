"""What a front end and the engine's process send each other. `model` is an index among the models.

A `Step` is msgpack. The others come at most a few times a request, and are pickled, since they
hold the service's own objects. Both ends are forks of one command.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct
from opentelemetry.trace import SpanContext

from tailrace.engine.pooling.interface import PoolingInput
from tailrace.engine.request import Failure, Output
from tailrace.service.generation.served_model import ModelFacts
from tailrace.service.generation.submission import Submission
from tailrace.service.generation.text_files import TextFiles
from tailrace.service.models import ServedModels, Write
from tailrace.service.pooling.model import PoolerFacts
from tailrace.telemetry.records import RequestFigures, RequestRecord, SpanIds
from tailrace.telemetry.timeline import PromptClock, TimelineUpdate

# From the engine's process.


class Step(Struct, array_like=True):
    """A step's outputs for one front end, and what has changed in its requests' timelines."""

    model: int
    outputs: list[Output | Failure]
    timelines: dict[str, TimelineUpdate]  # By request id.
    clock: PromptClock
    error: str | None  # The engine has stopped.


class ModelStatus(Struct):
    error: str | None
    stalled_seconds: float
    refusal: str | None = None
    weight_version: str = ""
    adapters: Sequence[str] = ()
    queue_full: bool = False


class Status(Struct):
    """Comes several times a second, so silence means that the process is stuck."""

    models: list[ModelStatus]
    open_requests: int  # Those that the engine's process tracks itself: a worker's prefills.


class Linked(Struct):
    """A step has a span, to which the spans of these requests should link back."""

    step: SpanIds
    end: int
    requests: list[int]  # Their span ids.


class Part(Struct):
    """A call with more of a `Relay`'s result. The answer comes once that has been written."""

    relay: int
    data: bytes


class Description(Struct):
    facts: ModelFacts | PoolerFacts
    files: TextFiles


# From a front end. Each says what the answer is, if it is a call.


class Describe(Struct):
    """Waits for the models to load. The answer is their `Description`s and a `Status`."""


class CheckQueue(Struct):
    """Fails with a BusyError if the queue is full."""

    model: int


class Submit(Struct):
    """The answer is the `Phase`s that admitting it took, and the error if it was refused."""

    model: int
    submission: Submission  # Without its trace.
    span: SpanContext | None


class Release(Struct):
    model: int
    request_ids: Sequence[str]


class Pause(Struct):
    model: int
    request_ids: Sequence[str]
    paused: bool


class Pool(Struct):
    """The answer is the vectors of an embedder or a reranker."""

    model: int
    request_id: str
    inputs: Sequence[PoolingInput]
    span: SpanContext | None


class Ended(Struct):
    record: RequestRecord
    figures: RequestFigures


class SpanCounts(Struct):
    counts: Mapping[str, int]


class Scrape(Struct):
    """The answer is the text of /metrics."""


class Store(Struct):
    """Calls a method of the `ReplyStore`."""

    method: Literal["keep", "get", "size_of", "delete"]
    arguments: tuple[Any, ...]


class Ask(Struct):
    """`Models.ask`."""

    question: Callable[[ServedModels], Any]
    blocks: bool


class Relay(Struct):
    """`Models.relay`."""

    number: int
    work: Callable[[ServedModels, Write], Awaitable[None]]
