"""One step, as plain data: all that a runner in any process needs in order to run it.

A row is one running request's index in the device's per-request state. An entry is one request's
part of a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace.engine.sampling.params import Sampling, Variant
from tailrace.telemetry.records import DispatchRecord


@dataclass(frozen=True, slots=True)
class Admission:
    """Initializes a row for a newly admitted request."""

    row: int
    length: int  # Tokens that are already in the request's KV blocks.
    sampling: Sampling
    prompt: tuple[int, ...] = ()  # `prompt` and `reply` are sent only if penalties apply.
    reply: tuple[int, ...] = ()
    snapshot: tuple[int, ...] = ()  # The blocks that hold its per-row state after `length` tokens.
    adapter: int = 0  # As in `Request`.


class Grant(NamedTuple):
    """New KV blocks for a row's block table, from index `first` on."""

    row: int
    first: int
    blocks: list[int]
    table: int = 0


@dataclass(frozen=True, slots=True)
class Save:
    """Copies a row's per-row state into blocks, once the step has run."""

    row: int
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Mask:
    """Restricts the tokens that a row may sample, while the row has at most `until` tokens."""

    row: int
    until: int
    allowed: bytes | None  # A bit for each token id. None allows every id, at every draft depth.
    banned: frozenset[int]  # Ignored if no other token is allowed.
    depth: int = 0  # The mask applies to the sample that follows this many drafts.


@dataclass(frozen=True, slots=True)
class Targets:
    """Prompt tokens to score: the successors of an entry's tokens from index `first` on."""

    first: int
    tokens: list[int]
    top: int


@dataclass(frozen=True, slots=True)
class Score:
    """A token's logprob and rank under the raw logits, and the top tokens at its position."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class Grid(NamedTuple):
    """The size in tokens of a tile: a part of an image that the vision tower encodes on its own."""

    height: int
    width: int

    @property
    def tokens(self) -> int:
        return self.height * self.width


@dataclass(frozen=True, slots=True)
class Encoding:
    """Runs the vision tower's passes `first` to `end` over a tile."""

    grid: Grid
    first: int
    end: int
    slot: int  # Where the tile's tokens go in the image cache.
    pixels: bytes | None = field(repr=False)  # Its float32 patches, if these passes begin it.


@dataclass(frozen=True, slots=True)
class Splice:
    """Gives `count` of an entry's tokens, from index `first` on, the embeddings of a tile's."""

    first: int
    count: int
    slot: int  # In the image cache.
    # The rest is for a rope with rows and columns.
    skipped: int = 0  # The tile's tokens before these.
    width: int = 1  # The tile's.
    corner: int = 0  # The rope position of its first token.
    lag: int = 0  # As in `Entry`, for the text after the tile.


@dataclass(slots=True)
class Entry:
    """One request's part of a step: a chunk of its prompt, or one decode token and any drafts."""

    row: int  # 0 is padding, which computes nothing for any request.
    tokens: list[int] | None  # None is the row's latest sample, which stays on the device.
    samples: bool
    position: int = 0  # Of its first token. A decode has it only if the model takes images.
    top: int | None = None  # Asks for the sample's score, with this many alternatives.
    targets: Targets | None = None
    drafts: Sequence[int] = ()  # Drafts follow the entry's one token. The step samples after each.
    lag: int = 0  # How far earlier images have left its rope positions behind its positions.
    splices: Sequence[Splice] = ()

    @property
    def length(self) -> int:
        return (len(self.tokens) if self.tokens else 1) + len(self.drafts)


@dataclass(slots=True)
class StepPlan:
    """One step's entries, and the updates to the rows' state that must come before them."""

    number: int
    admissions: list[Admission]
    grants: list[Grant]
    entries: list[Entry]
    variant: Variant
    masks: list[Mask] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    # These run before the entries. A step that has some may have no entries.
    encodings: list[Encoding] = field(default_factory=list)
    deferred: bool = False  # Its sampler is launched later, with a `SamplerPlan`. It has no drafts.

    @property
    def tokens(self) -> int:
        return len(self.entries) + sum(e.length - 1 for e in self.entries if e.tokens or e.drafts)

    @property
    def verifies(self) -> bool:
        return any(True for entry in self.entries if entry.drafts)

    @property
    def scored(self) -> bool:
        return any(True for entry in self.entries if entry.targets or entry.top is not None)


class Pick(NamedTuple):
    """A token of a step, after which a row samples."""

    token: int  # Its index in the step.
    row: int
    position: int


@dataclass(slots=True)
class SamplerPlan:
    """What a deferred step's sampler needs. It is written while the forward pass runs."""

    masks: list[Mask] = field(default_factory=list)
    # These have no mask yet. Their hidden states are kept, and their rows do not sample.
    held: list[Pick] = field(default_factory=list)
    # These were held in an earlier step. Each takes the place of a padding token.
    resumed: list[Pick] = field(default_factory=list)


class Feed(NamedTuple):
    """Tokens for a draft model's cache, from slot `start` of a row on."""

    row: int
    start: int
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class DraftPlan:
    """A draft model's passes before a step."""

    step: StepPlan
    backlog: list[list[Feed]]  # Catch-up passes, which only fill the draft model's cache.
    feeds: list[Feed]  # The pass that gives each row's first draft.
    depths: list[int]  # How many tokens to draft for each feed, in descending order.


@dataclass(frozen=True, slots=True)
class Drafts:
    """The tokens that a drafter proposes for one step, and the passes that it ran for them."""

    tokens: list[list[int]]  # For each sequence; perhaps fewer than were asked for.
    # Each pass's graph name and token count.
    passes: list[tuple[str, int]] = field(default_factory=list)
    caught_up: int = 0  # Tokens that were computed in catch-up passes.


@dataclass(frozen=True, slots=True)
class BlockCopy:
    """Copies blocks between steps, into a transfer buffer on rank 0 or (`to_cache`) out of one."""

    blocks: list[int]
    to_cache: bool


@dataclass(frozen=True, slots=True)
class Cost:
    """What a step took to run, for metrics, spans and the speculation cost model."""

    seconds: float = 0  # On the device.
    graph: str | None = None
    padding: int = 0
    laps: list[tuple[str, float]] = field(default_factory=list)  # Kernel timings, if profiled.
    dispatch: DispatchRecord | None = None  # If other ranks took part.


@dataclass(frozen=True, slots=True)
class StepResult:
    """The tokens and scores that one step produced."""

    number: int
    # One token for each entry that samples and for each accepted draft. A token is negative if its
    # logits were not finite.
    tokens: list[int]
    # For each entry, the scores of its targets and then of its samples.
    scores: list[Score] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost, compare=False)  # Timing varies between equal runs.
    # Accepted drafts for each entry, if the step had any drafts.
    accepted: list[int] = field(default_factory=list)

    def verified(self, plan: StepPlan) -> "StepResult":
        """Drops the samples and scores that follow a rejected draft, as the device did."""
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
