"""Which steps have a captured graph, and the dummy steps that they are captured from."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.plan import StepPlan
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import Sampling, Variant
from tailrace.engine.scheduler import Scheduler
from tailrace.kernels.interface import BLOCK_SIZE, Graph

# Nothing tells the runner which variant it is capturing. It classifies these like any live request.
_DUMMY_SAMPLING = (Sampling(), Sampling(temperature=0.7, top_k=50, top_p=0.9))


class GraphKey(NamedTuple):
    phase: Literal["decode"]
    size: int
    sampling: Variant


@dataclass(slots=True)
class Captured:
    graph: Graph
    captures: int = 1
    replays: int = 0


class Buckets:
    """The batch sizes that are captured: each up to 8, then four per doubling, up to `largest`."""

    def __init__(self, largest: int) -> None:
        self.sizes = []
        size = 1
        while size < largest:
            self.sizes.append(size)
            size += max(1, 1 << size.bit_length() >> 3)
        self.sizes.append(largest)

    def key(self, plan: StepPlan) -> GraphKey | None:
        """The graph for a step in which every entry brings one token and samples the next."""
        if any(not e.samples or (e.tokens and len(e.tokens) > 1) for e in plan.entries):
            return None
        size = self.sizes[bisect.bisect_left(self.sizes, len(plan.entries))]
        return GraphKey("decode", size, plan.variant)

    def dummy_plans(self) -> Iterator[StepPlan]:
        """A full step for each graph, planned by a scheduler that is then thrown away."""
        for size in reversed(self.sizes):
            for sampling in _DUMMY_SAMPLING:
                scheduler = Scheduler(BlockPool(size, BLOCK_SIZE, prefix_cache=False), size, size)
                for index in range(size):
                    scheduler.add(Request(f"dummy-{index}", (0,), 1, sampling))
                plan = scheduler.plan()
                assert plan is not None
                yield plan
