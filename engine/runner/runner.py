"""Runs step plans, by replaying a graph where there is one and eagerly otherwise."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

from tailrace.engine.limits import Limits
from tailrace.engine.models.activations import Activations
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.plan import Cost, Score, StepPlan, StepResult
from tailrace.engine.runner.graphs import Buckets, Captured, GraphKey
from tailrace.engine.runner.inputs import Inputs, Shape
from tailrace.engine.runner.scores import Scorer
from tailrace.engine.sampling.params import Variant
from tailrace.kernels.interface import BLOCK_SIZE, Batch
from tailrace.telemetry.records import Phases


class Runner:
    def __init__(self, model: Decoder, limits: Limits, vocab: int) -> None:
        """Only ids below `vocab` are sampled."""
        kernels, spec, device = model.kernels, model.spec, model.kernels.device
        self.vocab = vocab
        self.graphs: dict[GraphKey, Captured] = {}
        self.captures: Counter[GraphKey] = Counter()
        self.eager_steps = 0
        self.busy_seconds = 0.0
        table_width = -(-limits.context // BLOCK_SIZE)
        self.inputs = Inputs(kernels, limits.rows, limits.step_tokens, table_width, vocab)
        self.caches = model.allocate_caches(limits.blocks + 1)
        self.logits = torch.zeros(limits.rows, spec.vocab, dtype=torch.float32, device=device)
        self._samples = torch.zeros(limits.rows, dtype=torch.int32, device=device)
        self._activations = Activations.allocate(kernels, spec, limits.step_tokens)
        self._scorer = Scorer(limits, vocab, self.logits, self._samples, self._activations)
        # Kernels that return only when they are done leave nothing to overlap, and are too long
        # in a mixed step for its padding to pay.
        self.steps_in_flight = 2 if kernels.asynchronous else 1
        mixed_tokens = limits.step_tokens if kernels.asynchronous else 0
        # Every running request holds a block of its own.
        self._buckets = Buckets(min(limits.rows, limits.blocks), mixed_tokens)
        self._kernels = kernels
        self._model = model
        kernels.reserve(
            limits.step_tokens, limits.rows, spec.vocab, limits.context if spec.indexer else 0
        )

    @property
    def replayed_steps(self) -> int:
        return sum(captured.replays for captured in self.graphs.values())

    @property
    def buffer_bytes(self) -> int:
        """The logits and the activations."""
        return self.logits.nbytes + self._activations.nbytes

    def warm_up(self) -> None:
        """Runs every size of step, so that all is compiled. It leaves dummy keys in the cache."""
        for key, plan in self._buckets.dummy_steps():
            self._compute(self._model, shape := self._stage(plan, key), plan.variant)
            self._score(plan, shape, self._model)()

    def capture(self, phases: Phases | None = None) -> None:
        """Captures every graph. Call it before the first step."""
        self._kernels.freeze()
        for key, plan in self._buckets.dummy_steps():
            with (phases or Phases())("graph.capture", graph=key.name, tokens=key.size) as noted:
                captured = self.graphs[key] = self._capture(key, plan)
                noted |= {"pieces": len(captured.pieces), "nodes": captured.nodes.total()}
            self.captures[key] += 1
        self.reset()

    def _capture(self, key: GraphKey, plan: StepPlan) -> Captured:
        shape = self._stage(plan, key)
        if key.phase == "decode":
            region = partial(self._compute, self._model, shape, plan.variant)
            return Captured([self._kernels.capture(region)])
        trunk = self._model.trunk(self.inputs.batch(shape), self.caches, self._activations)
        return Captured.piecewise(self._kernels, trunk)

    def reset(self) -> None:
        """Forgets every row, and the counts of steps."""
        self._kernels.synchronize()
        self.inputs.clear()
        self.eager_steps, self.busy_seconds = 0, 0.0
        for captured in self.graphs.values():
            captured.replays = 0

    def key(self, plan: StepPlan) -> GraphKey | None:
        return self._buckets.key(plan) if self.graphs else None

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Waits for nothing. The callable waits for the result."""
        key = self.key(plan)
        shape = self._stage(plan, key)
        scores: Callable[[], list[Score]] = list

        def work() -> None:
            nonlocal scores
            self._run(key, shape, plan.variant)
            scores = self._score(plan, shape, self._model)

        seconds = self._kernels.timed(work)
        samples, laps = self._kernels.download(self._samples), self._kernels.laps()
        count = len(plan.entries) if key and key.phase == "decode" else shape.picks

        def result() -> StepResult:
            tokens = samples()[:count]
            cost = Cost(
                seconds(), key.name if key else None, key.size - plan.tokens if key else 0, laps()
            )
            self.busy_seconds += cost.seconds
            return StepResult(plan.number, tokens, scores(), cost)

        return result

    def run_eagerly(self, plan: StepPlan, model: Decoder) -> None:
        """What `launch` does, padding and all, but with no graph and on this model's kernels."""
        self._compute(model, shape := self._stage(plan, self.key(plan)), plan.variant)
        self._score(plan, shape, model)()

    def _score(self, plan: StepPlan, shape: Shape, model: Decoder) -> Callable[[], list[Score]]:
        return self._scorer.launch(plan, self.inputs.batch(shape), model) if plan.scored else list

    def _stage(self, plan: StepPlan, key: GraphKey | None) -> Shape:
        if key is None:
            return self.inputs.stage(plan)
        return self.inputs.stage(plan, key.size - plan.tokens, sampled=key.phase == "decode")

    def _run(self, key: GraphKey | None, shape: Shape, variant: Variant) -> None:
        if key is None:
            self._compute(self._model, shape, variant)
            self.eager_steps += 1
            return
        captured = self.graphs[key]
        if key.phase == "decode":
            captured.pieces[0].replay()
        else:
            self._kernels.prepare(batch := self.inputs.batch(shape))
            captured.replay_around(batch)
            self._sample(self._model, batch, variant)
        captured.replays += 1

    def _compute(self, model: Decoder, shape: Shape, variant: Variant) -> None:
        """From staged inputs to sampled tokens. Only kernels and views, so it can be captured."""
        model.kernels.prepare(batch := self.inputs.batch(shape))
        for attend in model.trunk(batch, self.caches, self._activations):
            attend(batch)
        self._sample(model, batch, variant)

    def _sample(self, model: Decoder, batch: Batch, variant: Variant) -> None:
        if picks := len(batch.picks):
            logits, samples = self.logits[:picks], self._samples[:picks]
            model.score(logits, batch, self._activations)
            model.kernels.sample(samples, logits, self.vocab, batch, variant == "greedy")
