"""Runs step plans, by replaying a graph where there is one and eagerly otherwise."""

from collections.abc import Callable
from functools import partial

import torch

from tailrace.engine.limits import Limits
from tailrace.engine.models.decoder import Activations, Decoder
from tailrace.engine.plan import StepPlan, StepResult
from tailrace.engine.runner.graphs import Buckets, Captured, GraphKey
from tailrace.engine.runner.inputs import Inputs, Shape
from tailrace.engine.sampling.params import Variant
from tailrace.kernels.interface import BLOCK_SIZE


class Runner:
    steps_in_flight = 1  # CPU kernels return when they are done, so there is nothing to overlap.

    def __init__(self, model: Decoder, limits: Limits, vocab: int) -> None:
        """Only ids below `vocab` are sampled."""
        kernels, spec = model.kernels, model.spec
        self.graphs: dict[GraphKey, Captured] = {}
        self.eager_steps = 0
        self.inputs = Inputs(
            kernels, limits.rows, limits.step_tokens, -(-limits.context // BLOCK_SIZE)
        )
        self.caches = kernels.allocate_cache(spec.cache_shape, limits.blocks + 1)
        self.logits = torch.zeros(limits.rows, spec.vocab, device=kernels.device)
        self._samples = torch.zeros(limits.rows, dtype=torch.int32, device=kernels.device)
        self._activations = Activations.allocate(kernels, spec, limits.step_tokens)
        # Every running request holds a block of its own.
        self._buckets = Buckets(min(limits.rows, limits.blocks))
        self._kernels = kernels
        self._model = model
        self._vocab = vocab
        kernels.reserve(limits.step_tokens, vocab)

    def capture(self) -> None:
        """Captures every graph. Call it before the first step."""
        for plan in self._buckets.dummy_plans():
            key = self._buckets.key(plan)
            assert key is not None
            region = partial(self._compute, self._stage(plan, key), plan.variant)
            self.graphs[key] = Captured(self._kernels.capture(region))
        self.inputs.clear()

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        key = self._buckets.key(plan) if self.graphs else None
        shape = self._stage(plan, key)
        if key:
            captured = self.graphs[key]
            captured.graph.replay()
            captured.replays += 1
        else:
            self._compute(shape, plan.variant)
            self.eager_steps += 1
        count = len(plan.entries) if key else shape.picks
        samples = self._kernels.download(self._samples)
        return lambda: StepResult(plan.number, samples()[:count])

    def _stage(self, plan: StepPlan, key: GraphKey | None) -> Shape:
        return self.inputs.stage(plan, padding=key.size - len(plan.entries) if key else 0)

    def _compute(self, shape: Shape, variant: Variant) -> None:
        """From staged inputs to sampled tokens. Only kernels and views, so it can be captured."""
        batch = self.inputs.batch(shape)
        self._kernels.prepare(batch)
        logits = self.logits[: shape.picks]
        self._model.forward(logits, batch, self.caches, self._activations)
        if shape.picks:
            samples = self._samples[: shape.picks]
            self._kernels.sample(samples, logits, self._vocab, batch, variant == "greedy")
