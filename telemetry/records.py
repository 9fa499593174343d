"""Plain records of what happened. Times are nanoseconds since the epoch."""

from dataclasses import dataclass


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
    timeline: Timeline
    prompt_tokens: int
    completion_tokens: int
    finish_reason: str | None  # None if it failed or was cancelled.
    error: str | None
