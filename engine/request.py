"""What goes into the engine, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol

from tailrace.engine.kv.transfers import Lease, RemotePrefill
from tailrace.engine.plan import Score
from tailrace.engine.sampling.params import Sampling
from tailrace.telemetry.timeline import Timeline

FinishReason = Literal["stop", "length"]


class Grammar(Protocol):
    error: str | None  # Why it allows nothing, if it can't go on.
    seconds: float  # Spent on masks.

    @property
    def ready(self) -> bool:
        """Whether `allowed` would return at once. If not, the engine is woken when it would."""

    @property
    def allowed(self) -> bytes:
        """A bit for each token id that may come next."""

    def advance(self, token: int) -> None: ...

    def foresee(self, drafts: Sequence[int]) -> list[bytes]:
        """What it would allow after each, without advancing. It ends before a draft that it would
        not allow, or sooner rather than keep the engine waiting.
        """


@dataclass(frozen=True, slots=True)
class Request:
    """Already validated: its ids exist, and all but its last token fit the context."""

    id: str
    prompt: tuple[int, ...]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    timeline: Timeline = field(default_factory=Timeline)
    min_tokens: int = 0  # Before an end token may come.
    grammar: Grammar | None = None
    logprobs: int | None = None  # Alternatives to list with each token's score; None asks for none.
    prompt_logprobs: int | None = None
    reply: tuple[int, ...] = ()  # As far as another worker had come. Its grammar has seen it.
    source: RemotePrefill | None = None
    lease: Lease | None = None

    def finish_reason(self, token: int, count: int) -> FinishReason | None:
        """After the reply's token number `count`."""
        if token in self.end_tokens:
            return "stop"
        return "length" if count == self.max_tokens else None


@dataclass(frozen=True, slots=True)
class Output:
    request_id: str
    token: int
    finish_reason: FinishReason | None
    score: Score | None = None
    prompt_scores: list[Score] | None = None  # With the first output, from the second token on.
    # Like a step's cost, these differ between equal runs.
    drafted: bool = field(default=False, compare=False)  # It is an accepted draft.
    rejected: int = field(default=0, compare=False)  # Drafts that it put an end to.

    @property
    def last(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True, slots=True)
class Failure:
    request_id: str
    message: str
    by_grammar: bool = False  # The request is at fault.
    last: ClassVar[bool] = True
