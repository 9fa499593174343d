"""Which steps have a captured graph, and the dummy steps that they are captured from."""

import bisect
import itertools
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.models.coded import Path
from tailrace.engine.models.sublayer import AfterAccept, Collective, Launch
from tailrace.engine.plan import StepPlan
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import Sampling, Variant
from tailrace.engine.scheduler import Scheduler
from tailrace.kernels.interface import BLOCK_SIZE, Batch, Graph, Kernels

# One dummy for each sampling variant. The runner classifies them like live requests, so it needs no
# flag for capture.
_DUMMY_SAMPLING = (Sampling(), Sampling(temperature=0.7, top_k=50, top_p=0.9))
_MIXED_UNIT = 16
LARGEST_MIXED = 2048  # Beyond this, kernels take far longer than launching them.

# "deferred" is a decode step up to its head, whose sampler waits for a grammar's mask.
Phase = Literal[
    "decode", "deferred", "mixed", "verify", "draft_prompt", "draft_first", "draft_next"
]


class GraphKey(NamedTuple):
    """Identifies a captured graph by the kind of step, its padded size and its sampler."""

    phase: Phase
    size: int  # Tokens.
    sampling: Variant | None  # None if the graph holds no sampler.

    @property
    def name(self) -> str:
        return "/".join(str(part) for part in self if part)

    def __str__(self) -> str:
        return " ".join(filter(None, (self.sampling, self.phase, f"steps of size {self.size}")))


@dataclass(slots=True)
class Captured:
    """A captured step: one whole graph, or pieces with eager launches between them.

    Those launches are collectives, and attentions whose grids vary by step.
    """

    pieces: list[Graph]
    between: list[Launch] = field(default_factory=list)
    replays: int = 0
    paths: list[Path] = field(default_factory=list)  # Activation paths of its coded MLPs.

    @classmethod
    def of(cls, kernels: Kernels[Any, Any], region: Iterator[Launch]) -> Self:
        """Captures `region`, starting a new piece wherever it yields a launch."""
        self = cls([])
        while len(self.pieces) == len(self.between):
            self.pieces.append(
                kernels.capture(lambda: self.between.extend(itertools.islice(region, 1)))
            )
        return self

    def replay(self, batch: Batch | None = None) -> None:
        """Replays the pieces. `batch` is needed only if attentions lie between them."""
        for piece, launch in zip(self.pieces, self.between, strict=False):
            piece.replay()
            launch(batch)  # type: ignore[arg-type, operator]
        self.pieces[-1].replay()

    @property
    def nodes(self) -> Counter[str]:
        return sum((Counter(piece.nodes) for piece in self.pieces), Counter())


def launch_attentions(
    launches: Iterable[Launch], batch: Batch
) -> Generator[Collective, None, list[AfterAccept]]:
    """Runs the attention launches, yields the collectives, and returns what must wait."""
    waiting = []
    for launch in launches:
        if isinstance(launch, Collective):
            yield launch
        elif isinstance(launch, AfterAccept):
            waiting.append(launch)
        else:
            launch(batch)
    return waiting


def run(region: Iterable[Collective]) -> None:
    """Runs a region eagerly, without a graph."""
    for collective in region:
        collective()


def _bucket_sizes(unit: int, largest: int) -> list[int]:
    """Each multiple of `unit` up to the eighth, then four sizes per doubling, then `largest`."""
    sizes, count = [], 1
    while count * unit < largest:
        sizes.append(count * unit)
        count += max(1, 1 << count.bit_length() >> 3)
    return [*sizes, largest] if largest else []


def _dummy_plan(requests: int, prompt: int, step_tokens: int, sampling: Sampling) -> StepPlan:
    """Plans a step of dummy requests with a throwaway scheduler."""
    pool = BlockPool(requests, BLOCK_SIZE, prefix_cache=False)
    scheduler = Scheduler(pool, requests, step_tokens)
    for index in range(requests):
        scheduler.add(Request(f"dummy-{index}", (0,) * prompt, 1, sampling, logprobs=0))
    plan = scheduler.plan()
    assert plan is not None
    return plan


def dummy_plans(requests: int) -> Iterator[StepPlan]:
    """A step of one token for each request, in each variant."""
    return (_dummy_plan(requests, 1, requests, sampling) for sampling in _DUMMY_SAMPLING)


def _fit(sizes: list[int], tokens: int) -> int:
    return sizes[bisect.bisect_left(sizes, tokens)]


class Buckets:
    """The step sizes that have a graph. A step is padded up to the next such size.

    Decode steps go up to `rows`, those with drafts up to `picks`, and others up to `mixed_tokens`.
    Only a device that overlaps its steps has graphs for mixed steps, and for deferred ones.
    """

    def __init__(
        self, rows: int, mixed_tokens: int = 0, picks: int = 0, split: bool = False
    ) -> None:
        """With `split`, prompts take their own activation path, so no decode step holds one."""
        self._decoded_prompt = 0 if split else 1  # The longest chunk in a decode step.
        self.sizes = _bucket_sizes(1, rows)
        self.deferred_sizes = self.sizes if mixed_tokens else []
        self.draft_sizes = _bucket_sizes(1, picks)
        self.mixed_sizes = _bucket_sizes(_MIXED_UNIT, min(mixed_tokens, LARGEST_MIXED))

    def phase(self, plan: StepPlan) -> Phase:
        """Classifies a step. In a decode step, every entry has one token and samples the next."""
        others = [entry for entry in plan.entries if entry.tokens or entry.drafts]
        if any(entry.drafts for entry in others):
            return "verify"
        if not all(entry.samples and entry.length <= self._decoded_prompt for entry in others):
            return "mixed"
        return "deferred" if plan.deferred else "decode"

    def key(self, plan: StepPlan, phase: Phase) -> GraphKey | None:
        tokens = plan.tokens
        if phase == "mixed":
            sizes, variant = self.mixed_sizes, None
        elif phase == "deferred":
            sizes, variant = self.deferred_sizes, None
        else:
            sizes, variant = self.sizes if phase == "decode" else self.draft_sizes, plan.variant
        return (
            GraphKey(phase, _fit(sizes, tokens), variant) if sizes and tokens <= sizes[-1] else None
        )

    def draft_key(self, phase: Phase, tokens: int, variant: Variant) -> GraphKey:
        """Chooses the graph for a draft pass.

        Catch-up passes have only the largest size, since all but the last of them fill it.
        """
        if phase == "draft_prompt":
            return GraphKey(phase, self.draft_sizes[-1], None)
        return GraphKey(phase, _fit(self.draft_sizes, tokens), variant)

    def draft_keys(self, variant: Variant) -> Iterator[GraphKey]:
        if variant == "greedy":
            yield self.draft_key("draft_prompt", 1, variant)
        for size in reversed(self.draft_sizes):
            yield self.draft_key("draft_first", size, variant)
            if size <= _fit(self.draft_sizes, self.sizes[-1]):
                yield self.draft_key("draft_next", size, variant)

    def dummy_steps(self) -> Iterator[tuple[GraphKey, StepPlan]]:
        """Yields a dummy step for each of the target model's graphs, to be padded to its size."""
        for size in reversed(self.mixed_sizes):
            yield GraphKey("mixed", size, None), _dummy_plan(1, 2, size, Sampling())
        for size in reversed(self.draft_sizes[1:]):
            for plan in dummy_plans(1):
                plan.entries[0].drafts = [0]
                yield GraphKey("verify", size, plan.variant), plan
        for size in reversed(self.sizes):
            for plan in dummy_plans(size):
                yield GraphKey("decode", size, plan.variant), plan

    def dummy_deferred_steps(self) -> Iterator[tuple[GraphKey, StepPlan]]:
        """As `dummy_steps`, for the graphs that stop before the head. They have no new kernels."""
        for size in reversed(self.deferred_sizes):
            yield GraphKey("deferred", size, None), next(dummy_plans(size))
