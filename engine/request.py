"""What goes into the engine, and what comes out."""

from dataclasses import dataclass, field
from typing import Literal

from tailrace.engine.sampling.params import Sampling
from tailrace.telemetry.records import Timeline

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Request:
    """Already validated: the prompt's ids exist, and prompt plus `max_tokens` fit the context."""

    id: str
    prompt: tuple[int, ...]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    timeline: Timeline = field(default_factory=Timeline)


@dataclass(frozen=True, slots=True)
class Output:
    request_id: str
    token: int
    finish_reason: FinishReason | None


@dataclass(frozen=True, slots=True)
class Failure:
    request_id: str
    message: str
