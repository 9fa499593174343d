"""Runs a draft model's passes, sharing the target model's rows, blocks and sampling noise."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tailrace.engine.limits import Limits
from tailrace.engine.models.caches import Caches, StateLayout
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.lazy_memory import lazy_zeros
from tailrace.engine.models.streams import StreamMerge
from tailrace.engine.models.sublayer import Collective
from tailrace.engine.plan import DraftPlan, Drafts, Feed
from tailrace.engine.runner.graphs import (
    Buckets,
    Captured,
    GraphKey,
    Phase,
    dummy_plans,
    launch_attentions,
    run,
)
from tailrace.engine.runner.handover import Handover, PagedStates, RecentStreams
from tailrace.engine.runner.inputs import Inputs, Shape
from tailrace.engine.sampling.params import Variant


class DraftRunner:
    """Owns a draft model's KV cache and buffers, and runs its draft plans."""

    def __init__(
        self,
        model: Decoder,
        limits: Limits,
        vocab: int,
        inputs: Inputs,
        buckets: Buckets,
        graphs: dict[GraphKey, Captured],
        ring: Tensor | None,
    ) -> None:
        """`ring` is the target model's, if the draft model is an MTP layer with a window."""
        kernels, spec, device = model.kernels, model.spec, model.kernels.device
        layout = StateLayout(spec, kernels, slides=False)  # It uses the target's first table.
        self.caches = Caches(layout, kernels, limits.blocks + 1, limits.rows + 1, held=0)
        self.handover: Handover | None = None
        if isinstance(model.merge, StreamMerge) and ring is not None:
            self.handover = RecentStreams(ring, model.merge)
        elif model.merge:
            self.handover = PagedStates(kernels.allocate_slots(limits.blocks + 1, spec.hidden))
        self.memory = self.caches.paged + (self.handover.paged if self.handover else [])
        self.busy_seconds = 0.0
        self.logits = lazy_zeros((limits.picks, spec.vocab), torch.float32, device)
        self._samples = torch.zeros(limits.picks, dtype=torch.int32, device=device)
        self._activations = model.allocate_buffers(limits.picks)
        self._first = replace(inputs.state, lengths=torch.zeros_like(inputs.state.lengths))
        # A grammar's mask is known only for the first draft.
        self._later = replace(self._first, masked_until=torch.zeros_like(self._first.lengths))
        self._model, self._vocab, self._inputs = model, vocab, inputs
        self._buckets, self._graphs = buckets, graphs

    @property
    def buffer_bytes(self) -> int:
        return self.logits.nbytes + self._activations.nbytes

    def dummy_passes(self) -> Iterator[tuple[GraphKey, Iterator[Collective]]]:
        """Stages a dummy pass for each draft graph, and yields the region to run or capture."""
        for plan in dummy_plans(1):
            self._inputs.update_rows(plan)
            feeds = [Feed(entry.row, 0, entry.tokens or []) for entry in plan.entries]
            for key in self._buckets.draft_keys(plan.variant):
                yield key, self._compute(key, self._stage(key, feeds))

    def run(self, plan: DraftPlan) -> Drafts:
        """Launches every pass of the plan, then waits once for all their samples."""
        kernels, variant = self._model.kernels, plan.step.variant
        passes: list[tuple[str, int]] = []
        downloads: list[Callable[[], list[int]]] = []

        def work() -> None:
            for chunk in plan.backlog:
                passes.append(self._launch("draft_prompt", chunk, variant))
            for depth in range(max(plan.depths, default=0)):
                # Feeds are sorted deepest first, so a pass's inputs are a prefix of the previous
                # pass's samples.
                going_on = plan.feeds[: sum(wanted > depth for wanted in plan.depths)]
                feeds = [Feed(feed.row, 0, [0]) for feed in going_on] if depth else going_on
                passes.append(
                    self._launch("draft_next" if depth else "draft_first", feeds, variant)
                )
                downloads.append(kernels.download(self._samples[: len(feeds)]))

        self._inputs.update_rows(plan.step)
        seconds = kernels.timed(work)
        samples = [download() for download in downloads]
        self.busy_seconds += seconds()
        tokens = [[line[i] for line in samples[:depth]] for i, depth in enumerate(plan.depths)]
        return Drafts(tokens, passes, sum(count for _, count in passes[: len(plan.backlog)]))

    def _launch(self, phase: Phase, feeds: list[Feed], variant: Variant) -> tuple[str, int]:
        tokens = sum(len(feed.tokens) for feed in feeds)
        key = self._buckets.draft_key(phase, tokens, variant)
        if self._graphs:
            self._stage(key, feeds)
            self._graphs[key].replay()
            self._graphs[key].replays += 1
        else:
            key = key._replace(size=tokens)
            run(self._compute(key, self._stage(key, feeds)))
        self._model.paths.ran_eagerly(phase)
        return key.name if self._graphs else "eager", tokens

    def _stage(self, key: GraphKey, feeds: list[Feed]) -> Shape:
        if key.phase != "draft_next":  # A draft_next pass continues from the previous pass.
            lengths = [0] * len(self._first.lengths)
            for feed in feeds:
                lengths[feed.row] = feed.start
            self._model.kernels.upload(self._first.lengths, 0, lengths)
        return self._inputs.stage_feeds(feeds, key.size)

    def _compute(self, key: GraphKey, shape: Shape) -> Iterator[Collective]:
        model, kernels, buffers = self._model, self._model.kernels, self._activations
        batch = replace(self._inputs.batch(shape), state=self._first, lead=int(bool(model.merge)))
        samples, later = self._samples[: key.size], key.phase == "draft_next"
        if later:
            batch = replace(batch, tokens=samples, state=self._later)
        kernels.prepare(batch)
        queries = self._inputs.entry_per_token(batch)
        if self.handover:
            self.handover.fetch(kernels, buffers.first(key.size), batch, later)
        yield from launch_attentions(model.trunk(batch, self.caches, buffers), queries)
        if key.sampling:
            yield from model.score(logits := self.logits[: key.size], batch, buffers)
            kernels.sample(samples, logits, self._vocab, batch, key.sampling == "greedy")
            if self.handover:
                self.handover.carry(kernels, buffers.first(key.size), batch)
