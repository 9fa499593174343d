"""What the router and the workers say to each other. It is not a public interface.

A call is one POST of MessagePack, and its answer a stream of frames, each after its length. The
connection is the call's life: whoever closes it cancels the work.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from tailrace.engine.plan import Score
from tailrace.telemetry.records import EngineCounts
from tailrace.telemetry.timeline import Cause

LENGTH_BYTES = 4

Index = Annotated[int, Meta(ge=0)]
Facts = dict[str, str]


def difference(ours: Mapping[str, str], theirs: Mapping[str, str], other: str) -> str | None:
    differing = (name for name in ours if ours[name] != theirs.get(name))
    return next((f"its {n} is {ours[n]}, but {other} has {theirs.get(n)}" for n in differing), None)


class _Message(Struct, tag=True):
    pass


class Peer(Struct, frozen=True):
    url: str
    instance: str  # It changes when the worker restarts.


class Pair(Struct, frozen=True):
    """Without a transceiver the two are not paired, and `reason` says why."""

    peer: Peer
    transceiver: str | None
    reason: str


class Probe(_Message):
    """A decode worker starts to pair with these. The answer is a `WorkerStatus`."""

    prefill: list[Peer] = []
    dropped: list[str] = []  # The URLs of prefill workers that are not worth waiting for.


class WorkerStatus(_Message):
    role: str
    instance: str
    state: Literal["loading", "ready", "draining", "failed"]
    reason: str | None = None
    transceiver: str = "auto"  # As it was set.
    name: str = ""
    kernels: str = ""
    model: Facts = {}  # All that decides a reply's tokens and text.
    pairs: list[Pair] = []
    counts: EngineCounts | None = None


class Query(_Message):
    """One of the routes that generate nothing. The answer is a `Chunk`."""

    path: str
    arguments: list[str]
    body: bytes


class Generate(_Message):
    """A client's request. The answer is an `Admitted`, a `Start`, then `Chunk`s."""

    path: str
    body: bytes
    id: str
    created: int
    seed: int  # For a body that has none.
    keepalive: float
    prefill: list[Peer] = []  # In order of preference.
    trace: Facts = {}
    admitted: bool = False  # By another worker, so no queue is too long for it.
    opened: bool = False  # The client has had the stream's opening.
    emitted: list[list[int]] = []  # By choice: the tokens that the client has had.
    lost_seconds: float = 0  # On other workers.


class Admitted(_Message):
    trace_id: str | None


class Start(_Message):
    status: int
    headers: list[tuple[bytes, bytes]]


class Summary(Struct):
    seconds: dict[Cause, float]
    error: str | None
    ours: bool  # The error is the server's fault.
    prompt_tokens: int
    completion_tokens: int


class Chunk(_Message, omit_defaults=True):
    data: bytes = b""
    token: tuple[int, int] | None = None  # The choice and the id that it is for.
    summary: Summary | None = None  # With the last.


class PairingOffer(_Message):
    """From a decode worker. The answer is a `PairingTerms`, and then a trial's parcel."""

    peer: Peer  # The sender, by its own name for itself.
    facts: Facts
    transceiver: str
    obstacle: str | None


class PairingTerms(_Message):
    transceiver: str | None
    reason: str
    card: bytes = b""
    trial: bytes = b""  # What the parcel should hold.


class Prefill(_Message):
    """Answered by a `Computed`, `BlockPayload`s from block `first` on, and a `Confirmation`."""

    operation: ClassVar = "prefill"
    id_prefix: ClassVar = "prefill"

    instance: str  # That the caller has paired with.
    transceiver: str
    request_id: str
    tokens: Annotated[list[Index], Meta(min_length=1)]
    first: Index
    top: Index | None
    trace: Facts


class Heartbeat(_Message):
    """The call is still waiting for its prompt or for a buffer."""


class Computed(_Message):
    cached: int
    drafted: int
    scores: list[Score]
    waited_seconds: float  # For other requests.


class BlockPayload(_Message):
    """The next one comes after a `Ack`."""

    lease: str
    ticket: memoryview


class Ack(_Message):
    lease: str


class Confirmation(_Message):
    """The lease lasted until every parcel had its receipt."""


class Refusal(_Message):
    """A call that had begun to answer can't go on."""

    message: str


Call = Probe | Query | Generate | PairingOffer | Prefill | Ack
Frame = (
    WorkerStatus
    | Admitted
    | Start
    | Chunk
    | PairingTerms
    | Heartbeat
    | Computed
    | BlockPayload
    | Confirmation
    | Refusal
)
