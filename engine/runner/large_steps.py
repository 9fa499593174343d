"""The steps with which the self-check reaches the tiles that its short batch doesn't."""

import random
from collections.abc import Iterable, Iterator

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits
from tailrace.engine.plan import StepPlan
from tailrace.engine.request import Request
from tailrace.engine.runner.graphs import LARGEST_MIXED
from tailrace.engine.runner.runner import Runner
from tailrace.engine.sampling.params import Sampling
from tailrace.engine.scheduler import Scheduler
from tailrace.kernels.interface import BLOCK_SIZE

_SAMPLING = Sampling(0.9, top_k=20, top_p=0.95)
_LONG_CONTEXT = 150  # Of one decoding request, so that attention takes several tiles of keys.


class LargeSteps:
    """Plans steps of random tokens. Each starts from an empty KV cache."""

    def __init__(self, runner: Runner, limits: Limits) -> None:
        self._runner, self._limits = runner, limits
        self.reached = 0  # The highest block that a step has used.

    def beyond(self, tokens: int, rows: int) -> Iterator[StepPlan]:
        """Yields prefill steps of more than `tokens`, then a decode step of more than `rows`.

        The former double up to the largest that the warm-up runs, beyond which no tile changes.
        """
        limits = self._limits
        largest, longest = min(limits.step_tokens, LARGEST_MIXED), max(1, limits.context - 2)
        for halvings in reversed(range(largest.bit_length())):
            if (size := largest >> halvings) > tokens:
                prompts = [min(longest, size - first) for first in range(0, size, longest)]
                yield from self._next(self._scheduler(prompts[: limits.rows], size))

        if (count := min(limits.rows, limits.blocks)) > rows and limits.context > 2:
            each = min(limits.step_tokens // count, longest, BLOCK_SIZE - 2)
            prompts = [1 + index % each for index in range(1, count)]
            first = min(_LONG_CONTEXT, longest, limits.step_tokens - sum(prompts))
            scheduler = self._scheduler([first, *prompts], limits.step_tokens)
            for plan in self._next(scheduler):
                scheduler.commit(self._runner.launch(plan)())
            yield from self._next(scheduler)

    def _scheduler(self, prompts: Iterable[int], step_tokens: int) -> Scheduler:
        runner, limits = self._runner, self._limits
        pool = BlockPool(limits.blocks, BLOCK_SIZE, prefix_cache=False, paging=runner.paging)
        scheduler = Scheduler(pool, limits.rows, step_tokens)
        for index, length in enumerate(prompts):
            tokens = random.Random(index).choices(range(runner.vocab), k=length)
            scheduler.add(Request(str(index), tuple(tokens), 2, _SAMPLING))
        return scheduler

    def _next(self, scheduler: Scheduler) -> list[StepPlan]:
        plan = scheduler.plan()
        self.reached = max(self.reached, scheduler.blocks.reached)
        return [plan] if plan else []
