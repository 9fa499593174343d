"""The errors for a failed wait on other ranks. Each message must be enough for a diagnosis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tailrace.engine.errors import RankError
from tailrace.telemetry.records import Attributes

Operation = Literal["dispatch", "combine", "all-reduce", "step"]
MISSING = -1

VERDICTS = {
    "nothing": "nothing arrived (dead transport)",
    "partial": "some arrived (partial)",
    "race": "all were there when the error was raised (a race)",
}


@dataclass(frozen=True, slots=True)
class Counters:
    """A snapshot of what has arrived. Each counter is a number of rows, or MISSING."""

    total: int
    peers: Mapping[int, int]
    experts: Sequence[int] = ()  # In a dispatch, the rows for each local expert.
    # The rows that each missing peer had announced.
    announced: Mapping[int, int] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        there = [count != MISSING for count in (self.total, *self.peers.values(), *self.experts)]
        return "race" if all(there) else "partial" if any(there) or self.announced else "nothing"


@dataclass(frozen=True, slots=True)
class Wait:
    """Describes a failed wait on peers: the operation, the source line, the time and the step."""

    operation: Operation
    source: str
    seconds: float
    limit: float
    rank: int
    step: int | None
    layer: int | None
    local_experts: int

    @property
    def facts(self) -> Attributes:
        return {name: getattr(self, name) for name in self.__slots__}

    def __str__(self) -> str:
        step, layer = ("none" if number is None else number for number in (self.step, self.layer))
        return (
            f"{self.source} waited {self.seconds:.1f} s (limit {self.limit:g} s) on rank "
            f"{self.rank}, step {step}, layer {layer}, with {self.local_experts} local experts"
        )


def _listed(kind: str, numbers: Sequence[int]) -> list[str]:
    return [f"{kind}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"] if numbers else []


def timed_out(wait: Wait, counters: Counters, sending_to: int | None = None) -> RankError:
    peers = [peer for peer, count in sorted(counters.peers.items()) if count == MISSING]
    experts = [expert for expert, count in enumerate(counters.experts) if count == MISSING]
    missing = ["the total"] * (counters.total == MISSING)
    missing += _listed("rank", peers) + _listed("local expert", experts)
    sentences = [f"Never arrived: {'; '.join(missing) or 'none'}"]
    sentences += [f"Rank {peer} had announced {n} tokens" for peer, n in counters.announced.items()]
    verdict = counters.verdict
    if sending_to is not None:
        sentences.append(f"Rank {sending_to} had not taken this rank's message")
        verdict = "partial" if counters.peers else "nothing"
    sentences.append(f"Verdict: {VERDICTS[verdict]}.")
    facts: Attributes = {
        **wait.facts,
        "missing_total": counters.total == MISSING,
        "missing_ranks": peers,
        "missing_experts": experts,
        "sending_to": sending_to,
        "verdict": verdict,
    }
    return RankError(". ".join([f"Tailrace timeout ({wait.operation}): {wait}", *sentences]), facts)


def connection_closed(wait: Wait, peer: int | None, reported: Sequence[str]) -> RankError:
    """`reported` holds the other ranks' own errors, as far as they are known."""
    whose = "a connection" if peer is None else f"the connection to rank {peer}"
    cause = f"Reported by {reported[0]}" if reported else "Look for the first error in their logs."
    return RankError(
        f"Tailrace connection closed ({wait.operation}): {wait}, when {whose} closed. That does "
        f"not show which rank is at fault, since any rank's failure closes them all. {cause}",
        wait.facts | {"closed_rank": peer, "verdict": "closed"},
    )


def mismatch(rank: int, step: int | None, cause: str) -> RankError:
    facts: Attributes = {"operation": "step", "rank": rank, "step": step, "verdict": "mismatch"}
    return RankError(f"Tailrace mismatch (step): on rank {rank}, step {step}, {cause}", facts)
