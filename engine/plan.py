"""One step, as plain data: all that a runner in any process needs in order to run it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace.engine.sampling.params import Sampling, Variant
from tailrace.telemetry.records import DispatchRecord


@dataclass(frozen=True, slots=True)
class Admission:
    """A request takes over a row."""

    row: int
    length: int  # Tokens that are already in its blocks.
    sampling: Sampling
    prompt: tuple[int, ...] = ()  # This and the reply so far are only for penalties.
    reply: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Grant:
    """Blocks for a row's table, from index `first` on."""

    row: int
    first: int
    blocks: list[int]


@dataclass(frozen=True, slots=True)
class Mask:
    """Limits a row's samples, while it has at most `until` tokens."""

    row: int
    until: int
    allowed: bytes | None  # A bit for each id. None allows all, after any number of drafts.
    banned: frozenset[int]  # Unless nothing else is allowed.
    depth: int = 0  # It is for the sample that follows this many drafts.


@dataclass(frozen=True, slots=True)
class Targets:
    """Prompt tokens to score: the successors of an entry's tokens from index `first` on."""

    first: int
    tokens: list[int]
    top: int


@dataclass(frozen=True, slots=True)
class Score:
    """A token's place under the raw logits, and the likeliest tokens there."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class Entry:
    """One request's share of a step."""

    row: int
    tokens: list[int] | None  # None is the row's latest sample, which stays on the device.
    samples: bool
    top: int | None = None  # Asks for the sample's score, with this many alternatives.
    targets: Targets | None = None
    drafts: Sequence[int] = ()  # They follow its one token, and each is sampled after too.

    @property
    def length(self) -> int:
        return (len(self.tokens) if self.tokens else 1) + len(self.drafts)


@dataclass(slots=True)
class StepPlan:
    number: int
    admissions: list[Admission]
    grants: list[Grant]
    entries: list[Entry]
    variant: Variant
    masks: list[Mask] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(entry.length for entry in self.entries)

    @property
    def verifies(self) -> bool:
        return any(entry.drafts for entry in self.entries)

    @property
    def scored(self) -> bool:
        return any(entry.targets or entry.top is not None for entry in self.entries)


class Feed(NamedTuple):
    """Tokens for a draft model's cache, from slot `start` of a row on."""

    row: int
    start: int
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class DraftPlan:
    """A draft model's passes before a step."""

    step: StepPlan
    backlog: list[list[Feed]]  # A pass each, which only fills the cache.
    feeds: list[Feed]  # The pass that gives each row's first draft.
    depths: list[int]  # Drafts for each feed, the most first.


@dataclass(frozen=True, slots=True)
class Drafts:
    tokens: list[list[int]]  # For each sequence; perhaps fewer than were asked for.
    passes: list[tuple[str, int]] = field(default_factory=list)  # A graph's name, and its tokens.
    caught_up: int = 0  # Tokens of backlog, in passes of their own.


@dataclass(frozen=True, slots=True)
class Move:
    """Between steps, blocks go into a parcel on rank 0, or come out of one."""

    blocks: list[int]
    inward: bool


@dataclass(frozen=True, slots=True)
class Cost:
    seconds: float = 0  # On the device.
    graph: str | None = None
    padding: int = 0
    laps: list[tuple[str, float]] = field(default_factory=list)  # Each kernel's, if profiled.
    dispatch: DispatchRecord | None = None  # If other ranks took part.


@dataclass(frozen=True, slots=True)
class StepResult:
    number: int
    # One for each entry that samples and for each accepted draft. Negative if its logits were not
    # finite.
    tokens: list[int]
    scores: list[Score] = field(default_factory=list)  # By entry: its targets', then its samples'.
    cost: Cost = field(default_factory=Cost, compare=False)  # It differs between equal runs.
    accepted: list[int] = field(default_factory=list)  # Drafts by entry, if the step had any.

    def verified(self, plan: StepPlan) -> "StepResult":
        """From a sample and a score after every draft, to those that the device has kept."""
        kept = StepResult(self.number, [], cost=self.cost)
        sample = score = 0
        for entry in plan.entries:
            samples, accepted = self.tokens[sample : sample + entry.length], 0
            while accepted < len(entry.drafts) and samples[accepted] == entry.drafts[accepted]:
                accepted += 1
            kept.accepted.append(accepted)
            kept.tokens.extend(samples[: accepted + 1])
            sample += entry.length
            if entry.top is not None:
                kept.scores.extend(self.scores[score : score + accepted + 1])
                score += entry.length
        return kept
