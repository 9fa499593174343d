"""Fits images into steps: first the vision tower's passes, and then the prompt's chunks.

An image is encoded when a chunk first reaches it, so one that the prefix cache covers never is.
Passes take from the step's budget, as many tokens as would cost the text model the same.

A sequence holds an image from then until its last token is planned. Steps run in order, so a later
one may overwrite its slots at once. The cache has room for the largest image. While a sequence
waits for room, no other takes a new hold, and those that have one can always go on.
"""

import math
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Protocol

from tailrace.engine.kv.image_cache import CachedImage, ImageCache
from tailrace.engine.plan import Encoding, Entry, Grid, Splice
from tailrace.engine.request import PromptImage
from tailrace.engine.sequence import PlacedImage, Run, Sequence
from tailrace.engine.step import Step


class ImageModel(Protocol):
    """What the scheduler knows of a vision tower, and of how the text model takes its outputs."""

    slots: int  # The size of the image cache, in tokens.
    filler: int  # The token that is looked up in a placeholder's place.
    grid_rope: bool  # A tile takes as many rope positions as its longer side has tokens.
    sees_ahead: bool  # A tile's tokens attend to each other, so no chunk may end among them.

    @property
    def overhang(self) -> int:
        """The tokens by which a step may pass its budget for that."""

    def grids(self, image: PromptImage) -> list[Grid]:
        """Each tile's size. Raises ValueError if the image does not suit the tower or its runs."""

    def costs(self, grid: Grid) -> Items[float]:
        """What each of a tile's passes costs, in tokens of the text model."""

    def pixels(self, image: PromptImage, tile: int) -> bytes: ...


@dataclass(frozen=True, slots=True)
class _Job:
    """An image as one of its holders has it."""

    sequence: Sequence
    placed: PlacedImage
    cached: CachedImage


class ImageScheduler:
    """The scheduler's hooks for prompts with images."""

    def __init__(self, model: ImageModel) -> None:
        self.cache, self.overhang = ImageCache(model.slots), model.overhang
        self.encoded = 0  # Counts images.
        self._model = model
        self._held: dict[Sequence, dict[PlacedImage, CachedImage]] = {}
        # Each of these was refused, and now goes before any other sequence.
        self._wants_room: Sequence | None = None
        self._wants_overhang: Sequence | None = None
        self._under_way: _Job | None = None  # The tower's buffers hold a part of its tile.
        # A plan may be abandoned after passes were allotted. They then join the next one.
        self._unsent: list[tuple[Sequence, Encoding, float]] = []

    @property
    def has_passes(self) -> bool:
        return bool(self._unsent)

    def place(self, sequence: Sequence) -> None:
        """Finds a new sequence's images in its prompt. Raises ValueError if one can't be served."""
        model, placed, lag, end = self._model, [], 0, 0
        keys = list(sequence.tokens)
        for index, image in enumerate(sequence.request.images):
            try:
                grids = model.grids(image)
            except ValueError as error:
                raise ValueError(f"image {index + 1} does not suit the model: {error}") from None
            runs, offset, key = [], 0, -1 - int.from_bytes(b"\1" + image.digest)
            for (start, stop), grid in zip(image.runs, grids, strict=True):
                if start < end or stop >= len(sequence.request.prompt):
                    raise ValueError(f"image {index + 1} is out of order, or ends the prompt")
                corner, end = start - lag, stop
                lag += (grid.tokens - max(grid)) * model.grid_rope
                runs.append(Run(start, stop, grid, offset, corner, lag))
                offset += grid.tokens
                keys[start:stop] = [key] * grid.tokens
            cost = math.ceil(sum(sum(model.costs(grid)) for grid in grids))
            placed.append(PlacedImage(image, index, tuple(runs), offset, cost))
        sequence.images = tuple(placed)
        sequence.set_keys(keys)

    def allow(self, step: Step, sequence: Sequence, share: int, budget: int) -> int:
        """Returns the share that a prompt gets in place of `share`.

        If its chunk would reach an image that is not encoded, up to `budget` goes to that instead.
        """
        start, had = sequence.planned, step.shares.get(sequence, 0)
        for placed in sequence.images:
            if placed.end <= start or placed.start >= start + share:
                continue
            if not (cached := self._hold(sequence, placed)):
                share, step.held_back = max(had, placed.start - start), True
            elif not cached.encoded:
                self._encode(step, _Job(sequence, placed, cached), budget)
                return had
        if sequence.fresh:
            sequence.request.timeline.enter("prefill")
        return self._whole_tiles(step, sequence, share) if self._model.sees_ahead else share

    def write(self, step: Step) -> None:
        """Completes a step's plan, once its entries are written."""
        for sequence, encoding, cost in self._unsent:
            step.plan.encodings.append(encoding)
            step.encoders[sequence] = step.encoders.get(sequence, 0) + cost
        self._unsent.clear()
        entries = step.plan.entries
        for index, sequence in enumerate(step.sequences):
            if not (entry := entries[index]).tokens:  # Other steps share a decode's entry.
                entries[index] = Entry(entry.row, None, True, sequence.planned - 1, entry.top)
            if sequence.images:
                self._splice(entries[index], sequence)

    def release(self, sequence: Sequence) -> None:
        """Called when a sequence gives up its row."""
        for cached in self._held.pop(sequence, {}).values():
            self.cache.release(cached)
        if self._wants_room is sequence:
            self._wants_room = None
        if self._wants_overhang is sequence:
            self._wants_overhang = None
        if (job := self._under_way) and job.sequence is sequence:
            job.cached.passes, self._under_way = 0, None

    def abort(self) -> None:
        """Called when steps have failed, which may have left any image unwritten."""
        self.cache.invalidate()
        self._unsent.clear()
        self._under_way = None

    def _whole_tiles(self, step: Step, sequence: Sequence, share: int) -> int:
        """Extends a chunk that would end inside a tile, or if the step has no room, shortens it."""
        start, first = sequence.planned, self._wants_overhang in (None, sequence)
        runs = (run for placed in sequence.images for run in placed.runs)
        cut = next((run for run in runs if run.start < start + share < run.end), None)
        extra = cut.end - start - share if cut and share else 0
        if cut and extra > (self.overhang - step.overhang) * first:
            self._wants_overhang, step.held_back = self._wants_overhang or sequence, True
            return max(step.shares.get(sequence, 0), cut.start - start)
        if first:
            self._wants_overhang = None
        step.overhang += extra
        step.budget += extra
        return share + extra

    def _hold(self, sequence: Sequence, placed: PlacedImage) -> CachedImage | None:
        held = self._held.setdefault(sequence, {})
        if placed not in held and self._wants_room in (None, sequence):
            cached = self.cache.hold(placed.image.digest, placed.tokens, len(placed.runs))
            self._wants_room = None if cached else sequence
            if cached:
                held[placed] = cached
        return held.get(placed)

    def _encode(self, step: Step, wanted: _Job, budget: int) -> None:
        """Another image's tile that is under way is finished first. The last pass may overrun."""
        placed, spent = wanted.placed, 0.0
        if wanted.sequence.fresh:
            sizes = {"image.tokens": placed.tokens, "image.tiles": len(placed.runs)}
            wanted.sequence.request.timeline.stay(
                "image.encode", {"image.index": placed.index, **sizes}
            )
        while spent < budget and not wanted.cached.encoded:
            spent += self._advance(self._under_way or wanted, budget - spent)
        step.budget -= min(budget, math.ceil(spent))

    def _advance(self, job: _Job, budget: float) -> float:
        """Allots passes of the job's current tile, and returns their cost."""
        cached, run, cost = job.cached, job.placed.runs[job.cached.tile], 0.0
        costs, first = self._model.costs(run.grid), cached.passes
        pixels = None if first else self._model.pixels(job.placed.image, cached.tile)
        while cost < budget and cached.passes < len(costs):
            cost += costs[cached.passes]
            cached.passes += 1
        encoding = Encoding(run.grid, first, cached.passes, cached.slot + run.offset, pixels)
        self._unsent.append((job.sequence, encoding, cost))
        self._under_way = job
        if cached.passes == len(costs):
            cached.tile, cached.passes, self._under_way = cached.tile + 1, 0, None
            self.encoded += cached.encoded
        return cost

    def _splice(self, entry: Entry, sequence: Sequence) -> None:
        start, end = entry.position, entry.position + entry.length
        if start >= (last := sequence.images[-1]).end:
            entry.lag = last.runs[-1].lag
            return
        assert entry.tokens
        held, splices = self._held.get(sequence, {}), []
        for placed in sequence.images:
            for run in placed.runs:
                first, stop = max(start, run.start), min(end, run.end)
                if run.end <= start:
                    entry.lag = run.lag
                elif first < stop:
                    skipped, count = first - run.start, stop - first
                    slot = held[placed].slot + run.offset + skipped
                    place = skipped, run.grid.width, run.corner, run.lag
                    splices.append(Splice(first - start, count, slot, *place))
                    entry.tokens[first - start : stop - start] = [self._model.filler] * count
            if placed.end <= end and placed in held:
                self.cache.release(held.pop(placed))
        entry.splices = splices
