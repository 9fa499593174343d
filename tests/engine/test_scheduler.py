"""The scheduler and the block accounting, against a device that only remembers what it was told."""

import random
from collections import defaultdict, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.plan import StepResult
from tailrace.engine.request import Failure, Request
from tailrace.engine.scheduler import Scheduler

BLOCK = 4
END = 0


def next_token(history):
    return hash(tuple(history)) % 23


def expected_reply(request):
    reply = []
    while len(reply) < request.max_tokens and not set(reply[-1:]) & request.end_tokens:
        reply.append(next_token([*request.prompt, *reply]))
    return reply


class Device:
    """A slot holds the whole prefix that it was computed from, as real keys and values do."""

    def __init__(self):
        self.slots, self.lengths, self.last, self.tables = {}, {}, {}, defaultdict(dict)

    def run(self, plan):
        for admission in plan.admissions:
            self.lengths[admission.row] = admission.length
            self.tables[admission.row], self.last[admission.row] = {}, None
        for grant in plan.grants:
            self.tables[grant.row].update(enumerate(grant.blocks, grant.first))
        samples = []
        for entry in plan.entries:
            table, history = self.tables[entry.row], ()
            for at in range(self.lengths[entry.row]):
                stored = self.slots[table[at // BLOCK], at % BLOCK]
                assert stored[:-1] == history, "a block holds another sequence's tokens"
                history = stored
            for token in entry.tokens or [self.last[entry.row]]:
                block, offset = divmod(len(history), BLOCK)
                self.slots[table[block], offset] = history = (*history, token)
            self.lengths[entry.row] = len(history)
            if entry.samples:
                samples.append(next_token(history))
                self.last[entry.row] = samples[-1]
        return StepResult(plan.number, samples)


class Simulation:
    def __init__(self, blocks=12, rows=4, budget=16, depth=1, prefix_cache=True):
        self.pool = BlockPool(blocks, BLOCK, prefix_cache)
        self.scheduler = Scheduler(self.pool, rows, budget)
        self.rows, self.budget, self.depth = rows, budget, depth
        self.device, self.in_flight, self.plans = Device(), deque(), []
        self.replies, self.finished = defaultdict(list), []

    def tick(self):
        """One turn of the engine's loop, with steps that run as late as they can."""
        if plan := self.scheduler.plan():
            assert sum(len(entry.tokens or [0]) for entry in plan.entries) <= self.budget
            assert all(1 <= entry.row <= self.rows for entry in plan.entries)
            assert all(1 <= b <= self.pool.total for grant in plan.grants for b in grant.blocks)
            self.in_flight.append(plan)
            self.plans.append(plan)
        busy = bool(self.in_flight)
        if busy and (not plan or len(self.in_flight) == self.depth):
            for output in self.scheduler.commit(self.device.run(self.in_flight.popleft())):
                assert output.request_id not in self.finished
                self.replies[output.request_id].append(output.token)
                if output.finish_reason:
                    self.finished.append(output.request_id)
        return busy

    def run(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        for _ in range(20_000):
            if not self.tick():
                return
        pytest.fail("the scheduler makes no progress")

    def assert_everything_is_back(self):
        assert (self.scheduler.running, self.scheduler.waiting, self.scheduler.paused) == (0, 0, 0)
        assert self.pool.use.active == 0
        table = self.pool.open([-1] * (self.pool.total * BLOCK))
        assert sorted(table.blocks) == list(range(1, self.pool.total + 1))
        assert not self.pool.grow(table, self.pool.total * BLOCK + 1)
        self.pool.release(table)
        for row in range(self.rows):
            self.scheduler.add(Request(f"probe {row}", (1,), 1))
        rows = [entry.row for entry in self.scheduler.plan().entries]
        assert len(set(rows)) == len(rows) == min(self.rows, self.budget, self.pool.total)


def test_planning_asks_no_more_of_a_long_queue_than_of_a_shorter_one():
    class Compiling:
        asked = 0

        @property
        def ready(self):
            self.asked += 1
            return False

    def questions(queue):
        simulation, grammar = Simulation(), Compiling()
        for index in range(queue):
            simulation.scheduler.add(Request(str(index), (1, 2), 1, grammar=grammar))
        assert simulation.scheduler.plan() is None
        return grammar.asked

    assert questions(3000) == questions(300) > questions(30)


@settings(max_examples=400)
@given(
    seed=st.integers(0, 2**32),
    blocks=st.integers(2, 24),
    rows=st.integers(1, 6),
    budget=st.integers(1, 24),
    depth=st.integers(1, 2),
    prefix_cache=st.booleans(),
)
def test_no_leak_double_free_or_starvation(seed, blocks, rows, budget, depth, prefix_cache):
    rng, simulation = random.Random(seed), Simulation(blocks, rows, budget, depth, prefix_cache)
    context = blocks * BLOCK
    stems = [rng.choices(range(3), k=context) for _ in range(2)]
    requests, cancelled, paused = [], set(), set()
    for _ in range(150):
        if rng.random() < 0.2:
            prompt = [*rng.choice(stems)[: rng.randrange(context - 1)], rng.randrange(3)]
            ends = frozenset([END] if rng.random() < 0.5 else [])
            most = rng.randint(1, context - len(prompt))
            requests.append(Request(str(len(requests)), tuple(prompt), most, end_tokens=ends))
            simulation.scheduler.add(requests[-1])
        if requests and rng.random() < 0.1:
            cancelled.add(victim := rng.choice(requests).id)
            simulation.scheduler.cancel(victim)
        if requests and rng.random() < 0.2:
            paused.add(slow := rng.choice(requests[-6:]).id)
            simulation.scheduler.pause(slow)
        if paused and rng.random() < 0.2:
            paused.remove(ready := rng.choice(sorted(paused)))
            simulation.scheduler.resume(ready)
        simulation.tick()
    simulation.run()

    # Those that are paused hold nothing, and have held up no one.
    unfinished = {request.id for request in requests} - cancelled - set(simulation.finished)
    assert unfinished <= paused
    assert (simulation.scheduler.paused, simulation.pool.use.active) == (len(unfinished), 0)
    for name in sorted(paused):
        simulation.scheduler.resume(name)
    simulation.run()

    for request in requests:
        reply, expected = simulation.replies[request.id], expected_reply(request)
        assert reply == (expected[: len(reply)] if request.id in cancelled else expected)
        assert request.id in cancelled or request.id in simulation.finished
    simulation.assert_everything_is_back()


@pytest.mark.parametrize("depth", [1, 2])
def test_a_long_request_finishes_under_an_endless_stream_of_short_ones(depth):
    simulation = Simulation(depth=depth)
    for tick in range(200):
        if tick == 5:
            simulation.scheduler.add(Request("long", (1,) * 38, 10))
        simulation.scheduler.add(Request(f"short {tick}", (tick,) * 3, 6))
        simulation.tick()
    assert simulation.finished.index("long") <= 5


def test_a_long_prompt_shares_each_step_with_running_requests():
    simulation = Simulation(budget=8)
    simulation.run(Request("short", (1,), 20), Request("long", (2,) * 20, 1))
    shares = [[len(e.tokens or [0]) for e in plan.entries] for plan in simulation.plans[:4]]
    assert shares == [[1, 7], [1, 7], [1, 6], [1]]


def test_blocks_outlive_the_last_step_that_touches_them():
    simulation = Simulation(depth=2)
    simulation.scheduler.add(Request("a", (1,) * 6, 20))
    simulation.tick()
    simulation.scheduler.cancel("a")
    assert simulation.pool.use.active == 2
    simulation.tick()
    assert simulation.pool.use.active == 0
    assert not simulation.replies


@pytest.mark.parametrize("depth", [1, 2])
def test_a_paused_request_lends_its_row_and_resumes_ahead_of_the_queue(depth):
    simulation, slow = Simulation(rows=1, depth=depth), Request("slow", (1,) * 6, 20)
    simulation.scheduler.add(slow)
    for _ in range(3):
        simulation.tick()
    simulation.scheduler.pause("slow")
    simulation.run(Request("other", (2,), 5))
    assert (simulation.finished, len(simulation.replies["slow"])) == (["other"], 3)
    simulation.scheduler.add(Request("queued", (3,), 1))
    simulation.scheduler.resume("slow")
    simulation.run()
    assert simulation.finished == ["other", "slow", "queued"]
    assert simulation.replies["slow"] == expected_reply(slow)


def test_a_later_turn_reuses_the_prompt_and_the_reply():
    simulation, first = Simulation(), Request("first", (1, 2, 3, 4, 5), 9)
    second = Request("second", (*first.prompt, *expected_reply(first), 7), 1)
    simulation.run(first)
    simulation.run(second)
    assert second.timeline.cached_tokens == 12


def test_equal_hashes_and_equal_blocks_after_other_prefixes_are_not_hits():
    assert hash((-1, 5, 5, 5)) == hash((-2, 5, 5, 5))
    simulation = Simulation()
    simulation.run(Request("a", (-1, 5, 5, 5, 6, 6, 6, 6, 0), 1))
    others = [Request("b", (-2, 5, 5, 5, 0), 1), Request("c", (6, 6, 6, 6, 0), 1)]
    simulation.run(*others)
    assert [other.timeline.cached_tokens for other in others] == [0, 0]


def test_the_least_recently_used_prefix_is_evicted_tail_first():
    simulation = Simulation(blocks=6)
    for name, token in (("old", 1), ("recent", 2)):
        simulation.run(Request(name, (token,) * 9, 1))
    simulation.run(Request("evicts one", (3,) * 9, 1))
    table = simulation.pool.open((1,) * 9)
    assert table.known == 1
    simulation.pool.release(table)


def test_bad_logits_fail_only_their_own_request():
    scheduler = Scheduler(BlockPool(4, BLOCK, True), 2, 8)
    for name in "ab":
        scheduler.add(Request(name, (1, 2), 5))
    failed, fine = scheduler.commit(StepResult(scheduler.plan().number, [-1, 9]))
    assert failed == Failure("a", "the model's logits at position 2 are not finite")
    assert (fine.token, scheduler.running, scheduler.blocks.use.active) == (9, 1, 1)
