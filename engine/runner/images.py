"""Runs a step's passes of the vision tower, and gives its outputs to the text model."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tailrace.engine.models.decoder import Decoder, ImageRows
from tailrace.engine.models.vision.passes import Pass
from tailrace.engine.models.vision.tower import TileBuffers, Tower
from tailrace.engine.plan import Encoding, Grid, Splice, StepPlan
from tailrace.kernels.interface import Batch, Kernels

_KERNEL_ROWS = 1, 17, 257  # A GPU's products have a variant for each of these numbers of rows.
_DUMMY_SIDE = 5  # In tokens. Attention then takes its keys in several parts.


class ImageRunner:
    """Owns a tower's buffers and the image cache, and stages what images change in a step."""

    def __init__(self, tower: Tower, model: Decoder, context: int, tokens: int) -> None:
        """A step has at most `tokens`. The rope's table needs so many rows after `context`."""
        kernels, plan, spec = tower.kernels, tower.plan, tower.plan.spec
        self.tower, self._model, self._context = tower, model, context
        self._tile = TileBuffers.allocate(kernels, plan)
        shape = len(spec.mergers), plan.slots, spec.outputs
        self._cache = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
        self._rope_rows, self._horizons = (
            torch.zeros(tokens, dtype=torch.int32, device=kernels.device) for _ in range(2)
        )
        # Each with its first token's index in the step.
        self._splices: list[tuple[int, Splice]] = []
        ends = itertools.accumulate(len(layer.blocks) for layer in model.spec.layers)
        self._depths = [0, *ends]  # The blocks that precede each merger's outputs.

    def encode(self, encoding: Encoding, kernels: Kernels[Any, Any] | None = None) -> None:
        """`kernels` take the place of the tower's own."""
        tower = replace(self.tower, kernels=kernels) if kernels else self.tower
        if encoding.pixels is not None:
            tower.begin(self._tile, encoding.grid, encoding.pixels)
        for each in tower.plan.passes(encoding.grid.tokens)[encoding.first : encoding.end]:
            tower.run(self._tile, each, self._cache[:, encoding.slot :])

    def dummy_encoding(self) -> Encoding:
        """The whole of a small tile of noise."""
        plan, spec = self.tower.plan, self.tower.plan.spec
        grid = Grid(side := min(_DUMMY_SIDE, math.isqrt(spec.tile_tokens)), side)
        noise = np.random.default_rng(0).uniform(
            -1, 1, grid.tokens * spec.group * spec.patches.values
        )
        return Encoding(grid, 0, len(plan.passes(grid.tokens)), 0, np.float32(noise).tobytes())

    def warm_up(self) -> None:
        """Runs the tower at every size that has kernels of its own."""
        for each in self._dummy_passes():
            self.tower.run(self._tile, each, self._cache)
        self.encode(self.dummy_encoding())

    def _dummy_passes(self) -> Iterator[Pass]:
        plan, group = self.tower.plan, self.tower.plan.spec.group
        for rows, each in itertools.product(_KERNEL_ROWS, plan.passes(1)):
            if each.kind == "merge":
                yield each._replace(end=min(rows, plan.slice // group) * group)
            elif each.kind != "attend":
                yield each._replace(end=min(rows, plan.slice))

    def stage(self, plan: StepPlan, tokens: int) -> None:
        """Uploads what `batch` will refer to. The step has `tokens`, with its padding."""
        self._splices, first, spec = [], 0, self.tower.plan.spec
        for entry in plan.entries:
            self._splices += [(first + splice.first, splice) for splice in entry.splices]
            first += entry.length
        if spec.rope_sections:
            self._stage_rope(plan, tokens, spec.rope_sections)
        if spec.sees_ahead and self._splices:
            horizons = [at for e in plan.entries for at in range(e.position, e.position + e.length)]
            for first, splice in self._splices:
                end = first + splice.count
                horizons[first:end] = [horizons[end - 1]] * splice.count
            self.tower.kernels.upload(self._horizons, 0, horizons)

    def _stage_rope(self, plan: StepPlan, tokens: int, sections: tuple[int, int]) -> None:
        """Text takes the table's own rows. Each token of an image gets a spare row."""
        rows: list[int] = []
        upload = self.tower.kernels.upload
        for entry in plan.entries:
            start, end, lag = entry.position, entry.position + entry.length, entry.lag
            for splice in entry.splices:
                rows += range(start - lag, entry.position + splice.first - lag)
                spare = self._context + len(rows)
                self._write_rope(spare, splice, sections)
                rows += range(spare, spare + splice.count)
                start, lag = entry.position + splice.first + splice.count, splice.lag
            rows += range(start - lag, end - lag)
        upload(self._rope_rows, 0, rows + [0] * (tokens - len(rows)))

    def _write_rope(self, row: int, splice: Splice, sections: tuple[int, int]) -> None:
        ropes, rope = self._model.ropes, self._model.spec.rope
        assert ropes
        assert rope
        table = ropes.only_table()
        index = torch.arange(splice.skipped, splice.skipped + splice.count)[:, None]
        positions = torch.full((splice.count, len(rope.frequencies)), splice.corner)
        positions[:, 1 : 3 * sections[0] : 3] += index // splice.width
        positions[:, 2 : 3 * sections[1] : 3] += index % splice.width
        angles = rope.rows(positions, table.shape[1]).flatten().numpy()
        self.tower.kernels.upload(table.view(-1), row * table.shape[1], angles)

    def batch(self, batch: Batch) -> Batch:
        spec, tokens = self.tower.plan.spec, len(batch.tokens)
        if spec.rope_sections:
            batch = replace(batch, rope_rows=self._rope_rows[:tokens])
        if spec.sees_ahead and self._splices:
            batch = replace(batch, horizons=self._horizons[:tokens])
        return batch

    def rows(self) -> dict[int, ImageRows]:
        """What `Decoder.trunk` takes for the staged step."""
        return {
            depth: [(first, outputs[s.slot : s.slot + s.count]) for first, s in self._splices]
            for depth, outputs in zip(
                self._depths, self._cache if self._splices else (), strict=False
            )
        }
