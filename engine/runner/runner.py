"""Runs step plans, by replaying a graph where there is one and eagerly otherwise."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tailrace.engine.limits import Limits
from tailrace.engine.models.caches import Caches, StateLayout
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.lazy_memory import lazy_zeros
from tailrace.engine.models.sublayer import Collective
from tailrace.engine.models.vision.tower import Tower
from tailrace.engine.plan import Cost, Entry, SamplerPlan, Score, Splice, StepPlan, StepResult
from tailrace.engine.runner.drafts import DraftRunner
from tailrace.engine.runner.graphs import Buckets, Captured, GraphKey, Phase, launch_attentions, run
from tailrace.engine.runner.held import HeldStates
from tailrace.engine.runner.images import ImageRunner
from tailrace.engine.runner.inputs import Inputs, Shape, long_chunks
from tailrace.engine.runner.pages import Pages
from tailrace.engine.runner.scores import Scorer
from tailrace.engine.sampling.params import Variant
from tailrace.engine.scheduler import Pending
from tailrace.kernels.interface import BLOCK_SIZE, PADDING_ROW, Batch
from tailrace.telemetry.records import Phases


@dataclass(slots=True)
class _StagedStep:
    """A plan, how it runs, and the callables that wait for what has been launched of it."""

    plan: StepPlan
    key: GraphKey | None  # None if it runs eagerly.
    phase: Phase
    padding: int
    shape: Shape
    scores: Callable[[], list[Score]] = list
    forward_seconds: Callable[[], float] = float  # If the forward pass was launched on its own.


class Runner:
    """Owns one rank's KV cache, buffers and graphs, and launches step plans on them.

    A step is staged in the input buffers, run, and then awaited. `warm_up` and `capture` send dummy
    steps down the same path.
    """

    def __init__(
        self,
        model: Decoder,
        limits: Limits,
        vocab: int,
        draft: Decoder | None = None,
        tower: Tower | None = None,
    ) -> None:
        """Only ids below `vocab` are sampled."""
        kernels, spec, device = model.kernels, model.spec, model.kernels.device
        self.vocab = vocab
        self.graphs: dict[GraphKey, Captured] = {}
        self.captures: Counter[GraphKey] = Counter()
        self.eager_steps = 0
        self.paths = model.paths
        # Whether final hidden states are computed even in steps that sample nothing.
        self.keeps_states = bool(draft and draft.merge)
        self._busy_seconds = 0.0
        self._kernels, self._model = kernels, model
        tokens, verified = limits.most_tokens, limits.picks if limits.drafts else 0

        # The rows' state and the KV cache. Row 0 and block 0 are for padding.
        handed = draft.spec.handed if draft else None
        layout = StateLayout(spec, kernels, drafted=draft is not None, handed=handed)
        self.paging = layout.paging
        tables, table_width = len(self.paging.windows), -(-limits.context // BLOCK_SIZE)
        ropes = [each.ropes for each in (model, draft) if each and each.ropes]
        self.inputs = Inputs(
            kernels, limits.rows, tokens, table_width, vocab, limits.drafts, tables, ropes
        )
        if model.adapters:
            model.adapters.reserve(limits.rows + 1)
        self.caches = Caches(layout, kernels, limits.blocks + 1, limits.rows + 1, verified)

        # A step's buffers.
        self.logits = lazy_zeros((limits.picks, spec.vocab), torch.float32, device)
        self._samples = torch.zeros(limits.picks, dtype=torch.int32, device=device)
        self._activations = model.allocate_buffers(tokens)
        self._scorer = Scorer(limits, vocab, self.logits, self._samples, self._activations)
        self._held = HeldStates(kernels, self._activations.normed, limits.rows)

        # Synchronous kernels leave nothing to overlap. Their mixed steps run eagerly, because
        # padding would cost more than a graph saves.
        self.steps_in_flight = 2 if kernels.asynchronous else 1
        mixed_tokens = tokens if kernels.asynchronous else 0
        rows = min(limits.rows, limits.blocks)  # Every running request holds a block of its own.
        self._buckets = Buckets(rows, mixed_tokens, verified, self.paths.split)

        self.drafts: DraftRunner | None = None
        if draft:
            ring = self.caches.per_row[-1] if handed else None
            self.drafts = DraftRunner(
                draft, limits, vocab, self.inputs, self._buckets, self.graphs, ring
            )
        memory = self.caches.paged + (self.drafts.memory if self.drafts else [])
        self.pages = Pages(memory, limits.blocks + 1)
        self.images = ImageRunner(tower, model, limits.context, tokens) if tower else None
        self._reserve_scratch(limits, draft, tower)

    def _reserve_scratch(self, limits: Limits, draft: Decoder | None, tower: Tower | None) -> None:
        """The models share the kernels' scratch memory, so it must suit the largest of each use."""
        model, tokens = self._model, limits.most_tokens
        if model.parallel:
            tokens = model.parallel.reserve(tokens, limits.picks, self._activations.delta)
        if draft and draft.spec.handed and (streams := model.spec.streams):
            # The MTP layer projects each stream as a token of its own.
            tokens = max(tokens, limits.picks * streams.count)
        tokens = max(tokens, tower.plan.slice if tower else 0)
        specs = [model.spec, draft.spec] if draft else [model.spec]
        indexed = limits.context if any(k.searches for each in specs for k in each.kinds) else 0
        self._kernels.reserve(tokens, limits.picks, max(each.vocab for each in specs), indexed)

    @property
    def replayed_steps(self) -> int:
        return sum(c.replays for key, c in self.graphs.items() if not key.phase.startswith("draft"))

    @property
    def busy_seconds(self) -> float:
        return self._busy_seconds + (self.drafts.busy_seconds if self.drafts else 0)

    @property
    def buffer_bytes(self) -> int:
        """The size of the logits and activation buffers."""
        own = self.logits.nbytes + self._activations.nbytes
        return own + (self.drafts.buffer_bytes if self.drafts else 0)

    @property
    def state_memory(self) -> list[Tensor]:
        """The KV cache and the rows' state, a draft model's included."""
        drafts = [*self.drafts.memory, self.drafts.caches.rows] if self.drafts else []
        return [
            each for each in (*self.caches.paged, self.caches.rows, *drafts) if each is not None
        ]

    def launch(self, plan: StepPlan) -> Pending:
        """Launches a step without waiting. The returned callable waits for its result."""
        if not plan.entries:
            return self._launch_encodings(plan)
        step = self._stage_live(plan)
        return self._pending(step, self._kernels.timed(partial(self._run, step, plan.variant)))

    def launch_forward(self, plan: StepPlan) -> Callable[[SamplerPlan], Pending]:
        """Launches a deferred step's forward pass. The returned callable launches the rest."""
        step, timed = self._stage_live(plan), self._kernels.timed
        step.forward_seconds = timed(partial(self._run, step, None))
        return lambda sampler: self._pending(step, timed(partial(self._run_sampler, step, sampler)))

    def key(self, plan: StepPlan) -> GraphKey | None:
        """The graph that runs a plan, or None for an eager step."""
        return self._key(plan, self._buckets.phase(plan))

    def _key(self, plan: StepPlan, phase: Phase) -> GraphKey | None:
        if self.images and (not plan.entries or any(entry.splices for entry in plan.entries)):
            return None  # A graph can't hold the copies of images' tokens.
        return self._buckets.key(plan, phase) if self.graphs else None

    def _stage_live(self, plan: StepPlan) -> _StagedStep:
        phase = self._buckets.phase(plan)
        return self._stage(plan, self._key(plan, phase), phase)

    def _stage(self, plan: StepPlan, key: GraphKey | None, phase: Phase) -> _StagedStep:
        """Uploads the plan, padded to the size of the graph that will run it."""
        padding = key.size - plan.tokens if key else 0
        shape = self.inputs.stage(plan, padding, sampled=phase != "mixed")
        if adapters := self._model.adapters:
            for admission in plan.admissions:
                adapters.assign(admission.row, admission.adapter)
        if self.images:
            self.images.stage(plan, shape.tokens)
        if phase == "mixed":
            shape.chunks = long_chunks(plan)
            if self.paths.split:
                shape = self.inputs.mark_prompts(plan, shape)
        return _StagedStep(plan, key, phase, padding, shape)

    def _run(self, step: _StagedStep, variant: Variant | None) -> None:
        """Launches a staged step. Without a sampling `variant`, it stops before the head."""
        plan, key, shape = step.plan, step.key, step.shape
        self._encode(plan)
        for admission in plan.admissions:
            if admission.snapshot:
                self.caches.copy_state(admission.row, admission.snapshot, to_blocks=False)
        if key is None:
            states = bool(shape.picks or plan.scored or self.keeps_states)
            run(self._compute(self._model, shape, variant, states))
            self.eager_steps += 1
        else:
            self._replay(key, shape, variant)
        for save in plan.saves:
            self.caches.copy_state(save.row, save.blocks, to_blocks=True)
        self.paths.ran_eagerly(step.phase)
        if variant:
            self._score(step, self._model)

    def _replay(self, key: GraphKey, shape: Shape, variant: Variant | None) -> None:
        captured = self.graphs[key]
        if key.phase == "mixed":  # Its graph holds only the trunk, in pieces between attentions.
            self._kernels.prepare(batch := self.inputs.batch(shape))
            captured.replay(batch)
            run(self._after_trunk(self._model, batch, variant))
        else:
            captured.replay()
        captured.replays += 1

    def _compute(
        self, model: Decoder, shape: Shape, variant: Variant | None, states: bool = True
    ) -> Iterator[Collective]:
        """Runs from staged inputs to samples. It uses only kernels and views, for capture."""
        model.kernels.prepare(batch := self._batch_with_images(shape))
        queries = self.inputs.entry_per_token(batch) if shape.tentative else batch
        images = self.images.rows() if self.images else None
        trunk = model.trunk(batch, self.caches, self._activations, states, images)
        after_accept = yield from launch_attentions(trunk, queries)
        yield from self._after_trunk(model, batch, variant)
        for launch in after_accept:
            launch.run()

    def _batch_with_images(self, shape: Shape) -> Batch:
        batch = self.inputs.batch(shape)
        return self.images.batch(batch) if self.images else batch

    def _after_trunk(
        self, model: Decoder, batch: Batch, variant: Variant | None
    ) -> Iterator[Collective]:
        """Keeps the final states for any MTP layer, and with a `variant`, samples."""
        if self.drafts and (handover := self.drafts.handover):
            handover.keep(model.kernels, self._activations.first(len(batch.tokens)), batch)
        if variant:
            yield from self._sample(model, batch, variant)

    def _sample(self, model: Decoder, batch: Batch, variant: Variant) -> Iterator[Collective]:
        if picks := len(batch.picks):
            logits, samples = self.logits[:picks], self._samples[:picks]
            yield from model.score(logits, batch, self._activations)
            model.kernels.sample(samples, logits, self.vocab, batch, variant == "greedy")
            if batch.depths is not None:
                model.kernels.accept(samples, batch)

    def _run_sampler(self, step: _StagedStep, sampler: SamplerPlan) -> None:
        self.inputs.upload_masks(sampler.masks)
        self._held.exchange(sampler, batch := self.inputs.batch(step.shape))
        run(self._sample(self._model, batch, step.plan.variant))
        self._score(step, self._model)

    def _score(self, step: _StagedStep, model: Decoder) -> None:
        if step.plan.scored:
            step.scores = self._scorer.launch(step.plan, self.inputs.batch(step.shape), model)

    def _pending(self, step: _StagedStep, seconds: Callable[[], float]) -> Pending:
        plan, key = step.plan, step.key
        samples, laps = self._kernels.download(self._samples), self._kernels.laps()
        count = step.shape.picks - (step.padding if step.phase != "mixed" else 0)

        def result() -> StepResult:
            tokens, took = samples()[:count], step.forward_seconds() + seconds()
            self._busy_seconds += took
            cost = Cost(took, key.name if key else None, step.padding, laps())
            sampled = StepResult(plan.number, tokens, step.scores(), cost)
            return sampled.verified(plan) if step.shape.tentative else sampled

        return result

    def _launch_encodings(self, plan: StepPlan) -> Pending:
        """Launches a step that has only a vision tower's passes."""
        seconds, laps = self._kernels.timed(partial(self._encode, plan)), self._kernels.laps()
        self.eager_steps += 1

        def result() -> StepResult:
            cost = Cost(seconds(), laps=laps())
            self._busy_seconds += cost.seconds
            return StepResult(plan.number, [], cost=cost)

        return result

    def _encode(self, plan: StepPlan) -> None:
        for encoding in plan.encodings:
            assert self.images
            self.images.encode(encoding)

    def warm_up(self) -> None:
        """Runs every size of step to compile its kernels. This leaves dummy keys in the cache."""
        for key, plan in self._buckets.dummy_steps():
            self._run_uncounted(self._stage(plan, key, key.phase), self._model)
        self._held.warm_up()
        for _, region in self.drafts.dummy_passes() if self.drafts else ():
            run(region)
        if self.images:
            self.images.warm_up()
            entry = Entry(PADDING_ROW, [0], samples=False, splices=[Splice(0, 1, 0)])
            self.run_eagerly(StepPlan(-1, [], [], [entry], "greedy"), self._model)
        if self._model.parallel:
            self._model.parallel.warm_up(self._kernels, self._activations, self.paths.split)

    def capture(self, phases: Phases | None = None) -> None:
        """Captures every graph. No request may be running."""
        self._kernels.freeze()
        self.paths.reset()
        for key, capture in self._dummies():
            with (phases or Phases())("graph.capture", graph=key.name, tokens=key.size) as noted:
                captured = self.graphs[key] = capture()
                captured.paths = self.paths.take()
                noted |= {"pieces": len(captured.pieces), "nodes": captured.nodes.total()}
            self.captures[key] += 1
        self.reset()

    def _dummies(self) -> Iterator[tuple[GraphKey, Callable[[], Captured]]]:
        buckets = self._buckets
        for key, plan in itertools.chain(buckets.dummy_steps(), buckets.dummy_deferred_steps()):
            yield key, partial(self._capture, key, plan)
        for key, region in self.drafts.dummy_passes() if self.drafts else ():
            yield key, partial(Captured.of, self._kernels, region)

    def _capture(self, key: GraphKey, plan: StepPlan) -> Captured:
        shape = self._stage(plan, key, key.phase).shape
        if key.phase != "mixed":
            return Captured.of(self._kernels, self._compute(self._model, shape, key.sampling))
        trunk = self._model.trunk(self._batch_with_images(shape), self.caches, self._activations)
        return Captured.of(self._kernels, trunk)

    def reset(self) -> None:
        """Clears every row's state and the step counters."""
        self._kernels.synchronize()
        self.inputs.clear()
        self.paths.reset()
        self.eager_steps, self._busy_seconds = 0, 0.0
        for captured in self.graphs.values():
            captured.replays = 0

    def run_eagerly(self, plan: StepPlan, model: Decoder) -> None:
        """Runs a step as `launch` does, with the same padding, but eagerly on `model`'s kernels."""
        self._run_uncounted(self._stage_live(plan), model)

    def _run_uncounted(self, step: _StagedStep, model: Decoder) -> None:
        """Runs a step eagerly, for warm-up and checks. Unlike `_run`, it copies no snapshots."""
        run(self._compute(model, step.shape, step.plan.variant))
        self._score(step, model)
        step.scores()

    def every_logit(self, plan: StepPlan, first: int) -> Iterator[Tensor]:
        """Yields the last step's logits from token `first` on, in slices. Needs `keeps_states`."""
        assert self.keeps_states
        batch = self.inputs.batch(Shape(0, 0, 0))
        return self._scorer.logits(range(first, plan.tokens), batch, self._model)
