"""Which steps have a captured graph, and the dummy steps that they are captured from."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.models.layers import Attention
from tailrace.engine.plan import StepPlan
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import Sampling, Variant
from tailrace.engine.scheduler import Scheduler
from tailrace.kernels.interface import BLOCK_SIZE, Batch, Graph, Kernels

# Nothing tells the runner which variant it is capturing. It classifies these like any live request.
_DUMMY_SAMPLING = (Sampling(), Sampling(temperature=0.7, top_k=50, top_p=0.9))
_MIXED_UNIT = 16
_LARGEST_MIXED = 2048  # Beyond this, kernels take far longer than launching them.


class GraphKey(NamedTuple):
    phase: Literal["decode", "mixed"]
    size: int  # Tokens.
    sampling: Variant | None  # A mixed step samples outside its graph.

    @property
    def name(self) -> str:
        return "/".join(str(part) for part in self if part)

    def __str__(self) -> str:
        return " ".join(filter(None, (self.sampling, self.phase, f"steps of size {self.size}")))


@dataclass(slots=True)
class Captured:
    """One whole graph, or the pieces around each layer's attention, whose grid varies by step."""

    pieces: list[Graph]
    between: list[Attention] = field(default_factory=list)
    replays: int = 0

    @classmethod
    def piecewise(cls, kernels: Kernels[Any, Any], trunk: Iterator[Attention]) -> Self:
        self = cls([])
        while len(self.pieces) == len(self.between):
            self.pieces.append(
                kernels.capture(lambda: self.between.extend(itertools.islice(trunk, 1)))
            )
        return self

    def replay_around(self, batch: Batch) -> None:
        for piece, attend in zip(self.pieces, self.between, strict=False):
            piece.replay()
            attend(batch)
        self.pieces[-1].replay()

    @property
    def nodes(self) -> Counter[str]:
        return sum((Counter(piece.nodes) for piece in self.pieces), Counter())


def _ladder(unit: int, largest: int) -> list[int]:
    """Each multiple of `unit` up to the eighth, then four sizes per doubling, then `largest`."""
    sizes, count = [], 1
    while count * unit < largest:
        sizes.append(count * unit)
        count += max(1, 1 << count.bit_length() >> 3)
    return [*sizes, largest] if largest else []


def _dummy_plan(requests: int, prompt: int, step_tokens: int, sampling: Sampling) -> StepPlan:
    """Planned by a scheduler that is then thrown away."""
    pool = BlockPool(requests, BLOCK_SIZE, prefix_cache=False)
    scheduler = Scheduler(pool, requests, step_tokens)
    for index in range(requests):
        scheduler.add(Request(f"dummy-{index}", (0,) * prompt, 1, sampling, logprobs=0))
    plan = scheduler.plan()
    assert plan is not None
    return plan


class Buckets:
    """The sizes that are captured: decode steps up to `rows`, and others up to `mixed_tokens`."""

    def __init__(self, rows: int, mixed_tokens: int = 0) -> None:
        self.sizes = _ladder(1, rows)
        self.mixed_sizes = _ladder(_MIXED_UNIT, min(mixed_tokens, _LARGEST_MIXED))

    def key(self, plan: StepPlan) -> GraphKey | None:
        """In a decode step, every entry brings one token and samples the next."""
        tokens = plan.tokens
        if tokens == len(plan.entries) and all(entry.samples for entry in plan.entries):
            size = self.sizes[bisect.bisect_left(self.sizes, tokens)]
            return GraphKey("decode", size, plan.variant)
        index = bisect.bisect_left(self.mixed_sizes, tokens)
        if index == len(self.mixed_sizes):
            return None
        return GraphKey("mixed", self.mixed_sizes[index], None)

    def dummy_steps(self) -> Iterator[tuple[GraphKey, StepPlan]]:
        """A step for each graph. Padding brings a mixed one up to its size."""
        for size in reversed(self.mixed_sizes):
            yield GraphKey("mixed", size, None), _dummy_plan(1, 2, size, Sampling())
        for size in reversed(self.sizes):
            for sampling in _DUMMY_SAMPLING:
                plan = _dummy_plan(size, 1, size, sampling)
                key = self.key(plan)
                assert key is not None
                yield key, plan
