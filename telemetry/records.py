"""Plain records of what happened. Times are nanoseconds since the epoch."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["finished", "cancelled", "failed", "rejected"]


@dataclass(slots=True)
class Timeline:
    """Filled in as a request moves through the engine."""

    queued: int | None = None
    admitted: int | None = None
    first_token: int | None = None
    cached_tokens: int = 0
    preemptions: int = 0


@dataclass(frozen=True, slots=True)
class RequestRecord:
    id: str
    operation: str  # "chat" or "text_completion"
    model: str
    arrived: int
    ended: int
    outcome: Outcome
    cause: str | None  # If it failed or was rejected.
    timeline: Timeline  # Of its first choice.
    prompt_tokens: int | None = None  # This and the rest, only if it was admitted.
    completion_tokens: int | None = None
    finish_reasons: tuple[str, ...] = ()
