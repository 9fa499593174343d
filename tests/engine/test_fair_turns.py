"""Client requests take turns, however many choices they have. Waits are counted in steps."""

import itertools
import random
import sys
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tailrace.engine.kv.transfers import TransferResult
from tailrace.engine.plan import StepResult
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import Sampling
from tailrace.telemetry import timeline
from tests.engine.test_scheduler import BLOCK, END, Simulation, expected_reply
from tests.support.engines import Driver, Staircase, request

both_depths = pytest.mark.parametrize("depth", [1, 2], ids=["one step in flight", "two"])


def ask(name, prompt, reply, **fields):
    return Request(name, tuple(random.Random(name).choices(range(999), k=prompt)), reply, **fields)


def prompts(name, count, prompt, reply):
    return [ask(f"{name} {index}", prompt, reply) for index in range(count)]


def choices(name, count, prompt, reply):
    return [replace(ask(name, prompt, reply), id=f"{name} {index}") for index in range(count)]


class Counting(Simulation):
    """A simulation whose device checks nothing, so that it is quick at a real server's sizes."""

    def __init__(self, blocks=20_000, rows=32, budget=256, **more):
        super().__init__(blocks, rows, budget, **more)
        self.device, self.committed = self, 0

    def run(self, plan):
        self.committed += 1
        return StepResult(plan.number, [1 for entry in plan.entries if entry.samples])

    def advance(self, steps):
        until = self.committed + steps
        while self.committed < until and self.tick():
            pass

    def steps_of(self, *requests):
        """Adds separate requests. For each, the steps until each token, those in flight too."""
        start, steps = self.committed, {asked.id: [] for asked in requests}
        for asked in requests:
            self.scheduler.add(asked)
        while not set(self.finished) >= steps.keys():
            assert self.tick()
            for name, seen in steps.items():
                seen += [self.committed - start] * (len(self.replies[name]) - len(seen))
        return list(steps.values())


def assert_prompt_and_steady(steps):
    assert steps[0] <= 5
    assert steps == list(range(steps[0], steps[0] + len(steps)))


NEIGHBOURS = {
    "128 short prompts": lambda: [prompts("a", 128, 12, 60)],
    "128 long prompts": lambda: [prompts("a", 128, 700, 60)],
    "128 prompts to score": lambda: [prompts("a", 128, 256, 1)],
    "32 choices": lambda: [choices("a", 32, 40, 90)],
    "32 choices of a long prompt": lambda: [choices("a", 32, 900, 90)],
    "several": lambda: [prompts(str(n), 40, 30 * n, 60) for n in range(1, 9)],
    "more batches than rows": lambda: [choices(str(n), 8, 30, 90) for n in range(40)],
    "one very long prompt": lambda: [[ask("a", 30_000, 5)]],
}
MACHINES = {
    "roomy": {},
    "a full KV cache": {"blocks": 500},
    "no prefix cache": {"prefix_cache": False},
    "four rows": {"rows": 4},
    "as many rows as tokens": {"rows": 32, "budget": 32},
}


@both_depths
@pytest.mark.parametrize(
    ("neighbours", "machine"),
    [
        pair
        for pair in itertools.product(NEIGHBOURS, MACHINES)
        # The prompt would not fit; and each of 32 requests has a right to a token.
        if pair != ("one very long prompt", "a full KV cache")
        and pair != ("more batches than rows", "as many rows as tokens")
    ],
)
def test_a_short_chat_starts_within_five_steps_and_never_skips_one(neighbours, machine, depth):
    simulation = Counting(depth=depth, **MACHINES[machine])
    for group in NEIGHBOURS[neighbours]():
        simulation.scheduler.add(*group)
    for turn, pause in enumerate([0, 3, 20]):
        simulation.advance(pause)
        assert simulation.scheduler.waiting or simulation.scheduler.running
        chat = ask(f"chat {turn}", min(36, simulation.budget // 2), 12)
        assert_prompt_and_steady(*simulation.steps_of(chat))


@both_depths
def test_chats_that_come_together_start_together(depth):
    simulation = Counting(depth=depth)
    simulation.scheduler.add(*prompts("batch", 128, 12, 60))
    simulation.advance(9)
    for steps in simulation.steps_of(*prompts("chat", 12, 36, 9)):
        assert_prompt_and_steady(steps)
    assert simulation.scheduler.preemptions == 12


def test_a_chat_with_a_long_cached_history_is_short():
    simulation, history = Counting(), ask("history", 6000, 1)
    simulation.steps_of(history)
    simulation.scheduler.add(ask("long", 8000, 1))
    simulation.advance(1)
    assert_prompt_and_steady(*simulation.steps_of(Request("next", history.prompt + (7,) * 30, 9)))


@both_depths
@pytest.mark.parametrize(("prompt", "reply"), [(12, 20), (300, 8), (256, 1)])
def test_a_batch_alone_gets_the_steps_that_separate_requests_get(prompt, reply, depth):
    together, apart = Counting(depth=depth), Counting(depth=depth)
    together.scheduler.add(*prompts("a", 128, prompt, reply))
    together.advance(10_000)
    apart.steps_of(*prompts("a", 128, prompt, reply))
    assert together.plans == apart.plans
    assert not together.scheduler.preemptions


def test_a_batch_takes_back_the_rows_that_it_lent():
    simulation = Counting()
    simulation.scheduler.add(*prompts("batch", 128, 12, 60))
    simulation.advance(9)
    simulation.steps_of(ask("chat", 36, 3))
    simulation.advance(1)
    assert len(simulation.plans[-1].entries) == 32


@both_depths
def test_batches_settle_on_equal_shares_with_no_needless_preemption(depth):
    simulation = Counting(rows=30, depth=depth)
    for name in "abc":
        simulation.scheduler.add(*prompts(name, 64, 12, 500))
        simulation.advance(10)
    simulation.replies.clear()
    simulation.advance(50)
    assert sorted(name[0] for name in simulation.replies) == sorted("abc" * 10)
    assert simulation.scheduler.preemptions == 15 + 10


def test_batches_take_turns_at_the_budget_whichever_holds_more_rows():
    simulation = Counting()
    simulation.scheduler.add(*prompts("scored", 128, 500, 1))
    simulation.scheduler.add(*prompts("written", 128, 500, 500))
    simulation.advance(40)
    started = [name[0] for name, reply in simulation.replies.items() if reply]
    assert started == ["s", "w"] * 10 or started == [*"sw" * 9, "s"]


def test_prompts_of_like_size_keep_their_order_and_their_whole_steps():
    simulation = Counting(budget=100)
    sizes = [500, 400, 600, 400]
    steps = simulation.steps_of(*(ask(str(i), size, 1) for i, size in enumerate(sizes)))
    assert steps == [[total // 100] for total in itertools.accumulate(sizes)]


@both_depths
@pytest.mark.parametrize("long", [prompts("long", 1, 640, 4), prompts("long", 4, 160, 4)], ids=len)
def test_an_overtaken_request_keeps_a_quarter_of_the_budget(long, depth):
    simulation = Counting(budget=64, depth=depth)
    simulation.scheduler.add(*long)
    for tick in range(1000):
        simulation.scheduler.add(ask(f"short {tick}", 60, 1))
        simulation.tick()
        if long[0].id in simulation.finished:
            break
    assert simulation.committed <= len(long[0].prompt) // 16 + 4 + depth


@pytest.mark.parametrize("requests", [1, 60])
def test_the_choices_of_a_prompt_share_its_prefix_even_in_a_long_line(requests):
    simulation = Counting(blocks=300, rows=4, budget=16)
    for name in range(requests):
        simulation.scheduler.add(*choices(str(name), 4, 200, 2))
    simulation.advance(10_000)
    assert len(simulation.finished) == 4 * requests
    # The last few requests are in a short line, where a turn is one choice.
    assert simulation.scheduler.stats.tokens["prompt"] < 1.6 * 200 * requests


def test_choices_that_cannot_start_hide_no_other_request():
    simulation, waits = Counting(), SimpleNamespace(ready=False)
    simulation.scheduler.add(*(ask(str(i), 5, 5, grammar=waits) for i in range(2048)))
    assert simulation.steps_of(ask("chat", 36, 2)) == [[1, 2]]


@both_depths
def test_a_batch_that_waits_for_remote_prefills_gives_up_a_row(depth):
    simulation, transfers = Counting(rows=8, depth=depth), []
    source = SimpleNamespace(busy=False, fetch=lambda transfer: not transfers.append(transfer))
    simulation.scheduler.add(*(ask(str(i), 99, 5, source=source) for i in range(20)))
    simulation.tick()
    assert simulation.steps_of(ask("chat", 36, 2)) == [[1, 2]]
    assert [transfer.closed for transfer in transfers[:8]] == [False] * 7 + [True]
    while simulation.tick() or not all(transfer.closed for transfer in transfers):
        for transfer in transfers:
            simulation.scheduler.finish_transfer(transfer, TransferResult())
    assert len(simulation.finished) == 21


@pytest.mark.parametrize("size", [1, 4, 10_000], ids=["singles", "small groups", "one batch"])
def test_a_step_runs_no_more_code_beside_a_longer_queue(size):
    def calls(queue):
        simulation, count = Counting(rows=8, budget=16), itertools.count()
        waiting = [Request(str(index), (index,) * 40, 3) for index in range(queue)]
        for first in range(0, queue, size):
            simulation.scheduler.add(*waiting[first : first + size])
        sys.setprofile(lambda *_: next(count))
        try:
            simulation.advance(12)
        finally:
            sys.setprofile(None)
        return next(count)

    assert calls(4000) == calls(1200)


def test_the_latency_split_names_what_each_request_waited_for(monkeypatch):
    simulation = Counting(rows=4, budget=64)
    monkeypatch.setattr("time.time_ns", lambda: simulation.committed * 10**9)

    def submit(*group):
        for asked in group:
            asked.timeline.clock = simulation.scheduler.stats.clock
            asked.timeline.own = group[0].timeline.own
            asked.timeline.enter("queue")
        simulation.scheduler.add(*group)
        return group

    def cause(asked):
        intervals = asked.timeline.intervals(simulation.committed * 10**9)[:-1]  # Not `send`.
        return timeline.slowest(timeline.split(0, 0, intervals))

    batch = submit(*prompts("batch", 5, 8, 40))
    simulation.advance(2)
    (chat,) = submit(ask("chat", 8, 60))
    simulation.advance(1000)
    assert [cause(chat), *map(cause, batch[:3])] == ["decode"] * 4
    lent = timeline.split(0, 0, batch[3].timeline.intervals(simulation.committed * 10**9))
    assert (lent["preempted"], cause(batch[4])) == (39, "queued")

    (long,), (chat,) = submit(ask("long", 4000, 1)), submit(ask("behind", 8, 20))
    simulation.advance(1000)
    assert (cause(long), cause(chat)) == ("prefill", "others_prefill")


@pytest.mark.parametrize("seed", range(6))
def test_any_traffic_gets_its_own_tokens_and_gives_everything_back(seed):
    for case in range(25):
        play_at_random(random.Random(f"{seed} {case}"))


def play_at_random(rng):
    blocks, rows, budget = rng.randint(2, 30), rng.randint(1, 8), rng.randint(1, 24)
    simulation = Simulation(blocks, rows, budget, rng.randint(1, 2), rng.random() < 0.7)
    scheduler, context = simulation.scheduler, min(blocks * BLOCK, 40)
    stems = [rng.choices(range(3), k=context) for _ in range(2)]
    groups, cancelled, paused = [], set(), deque()

    def prompt():
        return (*rng.choice(stems)[: rng.randrange(context - 1)], rng.randrange(3))

    for _ in range(100):
        if rng.random() < 0.15:
            shared, ends = rng.random() < 0.5 and prompt(), frozenset([END][: rng.randrange(2)])
            groups.append(group := [])
            for index in range(rng.choice([1, 1, 2, 3, 9])):
                tokens = shared or prompt()
                most = rng.randint(1, context - len(tokens))
                group.append(Request(f"{len(groups)} {index}", tokens, most, Sampling(), ends))
            scheduler.add(*group)
        if groups and rng.random() < 0.1:
            cancelled.add(name := rng.choice(rng.choice(groups)).id)
            scheduler.cancel(name)
        if groups and rng.random() < 0.05:
            paused.extend(names := [asked.id for asked in rng.choice(groups)])
            for name in names:
                scheduler.pause(name)
        while paused and rng.random() < 0.3:
            scheduler.resume(paused.pop())
        running = list(scheduler._queue.running.values())
        simulation.tick()
        if running and not (running[0].ended or running[0].paused):
            assert running[0].row, "the oldest was preempted"
    simulation.run()
    assert (scheduler.waiting, simulation.pool.use.active) == (0, 0)
    for name in paused:
        scheduler.resume(name)
    simulation.run()
    for asked in itertools.chain(*groups):
        reply, expected = simulation.replies[asked.id], expected_reply(asked)
        assert reply == (expected[: len(reply)] if asked.id in cancelled else expected)
    simulation.assert_everything_is_back()


@pytest.mark.parametrize("speculate", ["off", "ngram"])
def test_a_real_engine_takes_turns_and_gives_the_same_logits(tiny, speculate):
    settings = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "kv_cache_tokens": 256}
    driver = Driver(tiny(), graphs="off", speculate=speculate, **settings)

    def traffic():
        batch = [request(i, 50, 24, temperature=0.8, frequency_penalty=0.3) for i in range(6)]
        guided = [replace(request(i, 9, 12), grammar=Staircase()) for i in range(6, 10)]
        return batch, guided, [request(20, 20, 8), replace(request(21, 9, 8), grammar=Staircase())]

    alone = {}
    for asked in itertools.chain(*traffic()):
        alone |= driver.run(asked)
    batch, guided, chats = traffic()
    for group in (batch, guided):
        driver.scheduler.add(*group)
        for _ in range(5):
            driver.step()
    for chat in chats:
        driver.scheduler.add(chat)
        counts = []
        while len(driver.tokens[chat.id]) < chat.max_tokens:
            driver.step()
            counts.append(len(driver.tokens[chat.id]))
        assert counts[4]
        assert all(after > before for before, after in itertools.pairwise(counts) if before)
    driver.run()
    assert driver.scheduler.preemptions
    assert {name: (driver.tokens[name], driver.logits[name]) for name in alone} == alone
