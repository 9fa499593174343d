"""How encoding shares steps, memory and time with other requests."""

import itertools
import random
import time
from dataclasses import replace

import pytest

from tailrace.engine.image_scheduler import ImageScheduler
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.kv.paging import Paging
from tailrace.engine.plan import Grid, StepResult
from tailrace.engine.request import Failure, PromptImage, Request
from tailrace.engine.scheduler import Scheduler
from tailrace.telemetry.timeline import split
from tests.support.engines import serve_overlapped
from tests.support.vision import picture, vision_driver, with_images

TILE, PASSES, PASS_COST, BUDGET = Grid(2, 3), 5, 4, 8
SEEDS = 18


class Simulation:
    """A scheduler over a tower that only checks what it is asked to do."""

    filler, grid_rope = 0, False

    def __init__(self, slots=60, sees_ahead=False, blocks=200, paging=None):
        self.slots, self.sees_ahead = slots, sees_ahead
        self.overhang = (TILE.tokens - 1) * sees_ahead
        self.images = ImageScheduler(self)
        self.scheduler = Scheduler(
            BlockPool(blocks, 4, True, paging), 6, BUDGET, images=self.images
        )
        self.written, self.under_way, self.tiles_begun = {}, None, 0
        self.requests, self.finished, self.pending = {}, [], []

    def grids(self, image):
        return [TILE] * len(image.runs)

    def costs(self, grid):
        return [PASS_COST] * PASSES

    def pixels(self, image, tile):
        return image.digest + bytes([tile])

    def add(self, name, *images, tiles=2, text=3, max_tokens=3, choices=1):
        """Each image is a letter, and each request's text is its own."""
        prompt, placed = [len(self.requests) + 2] * text, []
        for image in images:
            starts = range(len(prompt), len(prompt) + 7 * tiles, 7)
            placed.append(PromptImage(image.encode(), tuple((s, s + 6) for s in starts), {}))
            prompt += [1] * 7 * tiles
        prompt = tuple(prompt)
        names = [name] if choices == 1 else [f"{name}{i}" for i in range(choices)]
        asked = [Request(each, prompt, max_tokens, images=tuple(placed)) for each in names]
        for each in asked:
            self.requests[each.id], each.timeline.clock = each, self.scheduler.stats.clock
        self.scheduler.add(*asked)
        return asked[0]

    def launch(self):
        if plan := self.scheduler.plan():
            self.pending.append(plan)
            self.check(self.scheduler._in_flight[-1])
        return plan

    def commit(self):
        plan = self.pending.pop(0)
        result = StepResult(plan.number, [0] * sum(entry.samples for entry in plan.entries))
        self.finished += [
            out.request_id for out in self.scheduler.commit(result) if out.finish_reason
        ]

    def step(self):
        if plan := self.launch():
            self.commit()
        return plan

    def run(self):
        return list(itertools.islice(iter(self.step, None), 10_000))

    def check(self, step):
        assert step.plan.tokens <= BUDGET + self.overhang
        for encoding in step.plan.encodings:
            if encoding.pixels:
                self.under_way, self.tiles_begun = (encoding.pixels, 0), self.tiles_begun + 1
            pixels, done = self.under_way
            assert encoding.first == done
            self.under_way = pixels, encoding.end
            for token in range(TILE.tokens):
                whole = encoding.end == PASSES
                self.written[encoding.slot + token] = (pixels, token) if whole else None
            assert encoding.slot + TILE.tokens <= self.slots
        for entry, sequence in zip(step.plan.entries, step.sequences, strict=True):
            span = range(entry.position, entry.position + entry.length)
            wanted = {
                at: (self.pixels(image, tile), at - start)
                for image in sequence.request.images
                for tile, (start, end) in enumerate(image.runs)
                for at in range(start, end)
            }
            given = {
                span[splice.first + i]: self.written[splice.slot + i]
                for splice in entry.splices
                for i in range(splice.count)
            }
            assert given == {at: wanted[at] for at in span if at in wanted}
            assert not (self.sees_ahead and span[-1] in wanted and span[-1] + 1 in wanted)


def test_a_stream_gets_a_token_in_every_step_of_an_encoding():
    simulation = Simulation()
    simulation.add("stream", max_tokens=100)
    simulation.step()
    simulation.add("seeing", "a", tiles=5)
    plans = [plan for plan in simulation.run() if plan.encodings]
    assert all([entry.tokens for entry in plan.entries] == [None] for plan in plans)
    passes = [sum(each.end - each.first for each in plan.encodings) for plan in plans]
    assert (max(passes), sum(passes)) == (BUDGET // PASS_COST, 5 * PASSES)


@pytest.mark.parametrize("images", ["", "b"])
def test_a_small_request_overtakes_a_large_image(images):
    simulation = Simulation()
    simulation.add("large", "a", tiles=8)
    simulation.step()
    simulation.add("small", *images, tiles=1)
    while not simulation.finished:
        simulation.step()
    assert (simulation.finished, simulation.images.encoded) == (["small"], len(images))


def test_a_stream_of_small_images_does_not_starve_one_whose_tiles_must_stay_whole():
    simulation = Simulation(sees_ahead=True)
    simulation.add("cached", "b", tiles=1)
    simulation.run()
    simulation.add("large", "a", tiles=8)
    for turn in range(200):  # Each of these overtakes it, and wants the step's overhang.
        if not simulation.scheduler.waiting:
            simulation.add(str(turn), "b", tiles=1, max_tokens=1)
        simulation.step()
    assert "large" in simulation.finished
    assert len(simulation.finished) > 30


def test_choices_and_other_requests_share_one_encoding():
    simulation = Simulation()
    simulation.add("choices", "a", "a", choices=4)
    simulation.add("other", "a")
    simulation.run()
    simulation.add("later", "a")
    simulation.run()
    assert (len(simulation.finished), simulation.tiles_begun) == (6, 2)


def test_the_least_recently_used_image_is_evicted():
    simulation, encoded = Simulation(slots=24), []
    for name, image in enumerate("abacab"):
        simulation.add(str(name), image)
        simulation.run()
        encoded.append(simulation.images.encoded)
    assert encoded == [1, 2, 2, 3, 3, 4]


def test_cancelling_stops_the_tower_and_frees_its_slots():
    simulation = Simulation(slots=12)
    simulation.add("cancelled", "a")
    simulation.step()
    simulation.scheduler.cancel("cancelled")
    assert (simulation.run(), simulation.images.cache.held) == ([], 0)
    simulation.add("again", "a")
    simulation.run()
    assert (simulation.finished, simulation.tiles_begun) == (["again"], 3)


def test_a_failed_step_fails_its_encoder_and_leaves_nothing_cached():
    simulation = Simulation()
    simulation.add("first", "a", tiles=1)
    while not simulation.images.encoded:
        if simulation.pending:
            simulation.commit()
        simulation.launch()
    assert simulation.scheduler.abort("broken") == [Failure("first", "broken")]
    simulation.pending.clear()
    simulation.add("second", "a", tiles=1)
    simulation.run()
    assert (simulation.finished, simulation.tiles_begun) == (["second"], 2)


@pytest.mark.parametrize("sees_ahead", [False, True])
def test_every_request_ends_with_the_right_slots_though_one_image_fills_the_cache(sees_ahead):
    for seed in range(SEEDS):
        draws, paging = random.Random(seed), Paging((None, 6)[: 1 + bool(seed % 3)])
        simulation = Simulation(24, sees_ahead, paging.needed(113, 13, 4), paging)
        scheduler, cancelled = simulation.scheduler, set()
        for turn in range(120):
            name = draws.choice([*simulation.requests, "nobody"])
            match draws.randrange(14):
                case 0 | 1:
                    tiles = draws.randint(1, 4)
                    images = [f"{tiles}{x}" for x in draws.choices("ab", k=draws.randrange(4))]
                    sizes = {"text": draws.randint(1, 9), "max_tokens": draws.randint(1, 20)}
                    simulation.add(f"{turn}-", *images, tiles=tiles, choices=1 + turn % 2, **sizes)
                case 2 if name not in simulation.finished:
                    scheduler.cancel(name)
                    cancelled.add(name)
                case 3:
                    scheduler.pause(name)
                case 4 | 5:
                    scheduler.resume(name)
            overlaps = bool(simulation.launch()) and seed % 2
            if len(simulation.pending) > overlaps:
                simulation.commit()
        while simulation.pending:
            simulation.commit()
        for name in simulation.requests:
            scheduler.resume(name)
        simulation.run()
        assert set(simulation.finished) == simulation.requests.keys() - cancelled
        assert simulation.images.cache.held == scheduler.blocks.use.active == 0


def test_encoding_is_the_requests_image_time_and_others_wait_for_it(monkeypatch):
    simulation, now = Simulation(), [0]
    monkeypatch.setattr(time, "time_ns", lambda: now[0])
    stream, seeing = simulation.add("stream", max_tokens=30), None
    while simulation.launch():
        plan = simulation.pending[0]
        passes = sum(each.end - each.first for each in plan.encodings)
        now[0] += (plan.tokens + passes * PASS_COST) * 10**9  # A second for each token's worth.
        simulation.commit()
        seeing = seeing or simulation.add("seeing", "a", "b", max_tokens=1)
    spans = [i.attributes for i in seeing.timeline.intervals(now[0]) if i.stage == "image.encode"]
    assert spans == [{"image.index": i, "image.tokens": 12, "image.tiles": 2} for i in (0, 1)]
    tower = 4 * PASSES * PASS_COST
    own, others = (split(now[0], 0, each.timeline.intervals(now[0])) for each in (seeing, stream))
    assert tower <= own["image"] <= tower + 12  # With the stream's token in each of those steps.
    assert (others["image"], others["decode"]) == (0, pytest.approx(29))
    assert others["others_prefill"] == pytest.approx(tower + len(seeing.prompt))


def test_an_image_that_does_not_suit_the_model_fails_only_its_request(seeing):
    good = with_images("qwen3-vl", 3, picture(1), 3, max_tokens=2)
    [image] = good.images
    [(start, end)] = image.runs
    faults = {
        "room for [69]": replace(image, runs=((start, end - 1),)),
        "has no image_grid_thw": replace(image, inputs={}),
        "not 280 patches": replace(
            image, inputs=image.inputs | {"pixel_values": image.inputs["pixel_values"][:9]}
        ),
        "ends the prompt": replace(image, runs=((start + 4, end + 4),)),
    }
    bad = [replace(good, id=message, images=(each,)) for message, each in faults.items()]
    served = serve_overlapped(vision_driver(seeing("qwen3-vl"), graphs="off"), [*bad, good])
    assert all(message in served[message][0].message for message in faults)
    assert served[good.id][-1].finish_reason == "length"
