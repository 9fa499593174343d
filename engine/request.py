"""What goes into the engine, and what comes out."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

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


@dataclass(frozen=True, slots=True)
class Output:
    request_id: str
    token: int
    finish_reason: FinishReason | None
    score: Score | None = None
    prompt_scores: list[Score] | None = None  # With the first output, from the second token on.


@dataclass(frozen=True, slots=True)
class Failure:
    request_id: str
    message: str
    by_grammar: bool = False  # The request is at fault.
