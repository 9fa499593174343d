"""Windows, snapshots and transfers in the scheduler, against a device that checks every read."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.kv.paging import Paging
from tailrace.engine.kv.transfers import Lease, TransferResult
from tailrace.engine.plan import StepResult
from tailrace.engine.request import Request
from tailrace.engine.scheduler import Scheduler
from tests.engine.test_scheduler import BLOCK, END, Simulation, expected_reply, next_token
from tests.support.transfers import ManualPrefill

PAGINGS = {
    "plain": Paging(),
    "one window": Paging((9,)),
    "windows": Paging((None, 6, 6, 13)),
    "recurrent": Paging((None,), 3),
    "both": Paging((None, 5), 2),
}
every_paging = pytest.mark.parametrize("paging", PAGINGS.values(), ids=PAGINGS)


class Device:
    """A slot holds its table and the prefix that it came from, and so does a snapshot's block."""

    def __init__(self, paging):
        self.paging, self.memory = paging, defaultdict(dict)
        self.tables, self.histories, self.last = {}, {}, {}

    def run(self, plan):
        for admission in plan.admissions:
            self.tables[admission.row] = [{} for _ in self.paging.windows]
        for grant in plan.grants:
            self.tables[grant.row][grant.table].update(enumerate(grant.blocks, grant.first))
        for admission in plan.admissions:
            self.histories[admission.row] = self._restored(admission)
        samples = []
        for entry in plan.entries:
            for token in entry.tokens or [self.last[entry.row]]:
                self._compute(entry.row, token)
            if entry.samples:
                self.last[entry.row] = next_token(self.histories[entry.row])
                samples.append(self.last[entry.row])
        for save in plan.saves:
            for part, block in enumerate(save.blocks):
                self.memory[block] = {"state": (part, self.histories[save.row])}
        return StepResult(plan.number, samples)

    def _restored(self, admission):
        if not (length := admission.length):
            return ()
        _, history = self._slot(admission.row, 0, length - 1)
        parts = [self.memory[block].get("state") for block in admission.snapshot]
        assert parts == [(part, history) for part in range(self.paging.snapshot)]
        return history

    def _slot(self, row, table, at):
        return self.memory[self.tables[row][table][at // BLOCK]][at % BLOCK]

    def _compute(self, row, token):
        at = len(self.histories[row])
        self.histories[row] = history = (*self.histories[row], token)
        for table, window in enumerate(self.paging.windows):
            block = self.tables[row][table][at // BLOCK]
            self.memory[block].pop("state", None)
            self.memory[block][at % BLOCK] = table, history
            for seen in range(max(0, at + 1 - window) if window else 0, at):
                assert self._slot(row, table, seen) == (table, history[: seen + 1])


def simulate(paging, blocks=400, rows=4, budget=16, depth=1, prefix_cache=True):
    simulation = Simulation(blocks, rows, budget, depth)
    simulation.pool = BlockPool(blocks, BLOCK, prefix_cache, paging)
    simulation.scheduler, simulation.device = (
        Scheduler(simulation.pool, rows, budget),
        Device(paging),
    )
    return simulation


def computed(simulation, *choices):
    """Serves one request, and returns how many prompt tokens that took."""
    before = simulation.scheduler.stats.tokens["prompt"]
    simulation.scheduler.add(*choices)
    simulation.run()
    assert all(simulation.replies[c.id] == expected_reply(c) for c in choices)
    return simulation.scheduler.stats.tokens["prompt"] - before


def prefill_elsewhere(transfer, prefill, decode):
    job = Request(f"job {len(prefill.finished)}", transfer.tokens, 1, lease=Lease())
    prefill.run(job)
    for theirs, ours in zip(
        job.lease.table.transferred(transfer.first), transfer.blocks, strict=True
    ):
        decode.device.memory[ours] = dict(prefill.device.memory[theirs])
    prefill.scheduler.cancel(job.id)
    decode.scheduler.finish_transfer(transfer, TransferResult())


def text(seed, length):
    return tuple(random.Random(seed).choices(range(1, 99), k=length))


@every_paging
@pytest.mark.parametrize("seed", range(4))
def test_any_traffic_reads_only_its_own_state_and_gives_everything_back(paging, seed):
    for case in range(15):
        play_at_random(paging, random.Random(f"{seed} {case}"))


def play_at_random(paging, rng):
    context, budget = rng.randint(8, 60), rng.randint(1, 24)
    least = paging.needed(context, budget, BLOCK)
    sizes = rng.choice([least, least + rng.randrange(2 * least)]), rng.randint(1, 5), budget
    simulation = simulate(paging, *sizes, rng.randint(1, 2), rng.random() < 0.8)
    prefill = simulate(paging, least, 1, budget, rng.randint(1, 2), rng.random() < 0.8)
    scheduler, stems = simulation.scheduler, [rng.choices(range(3), k=context) for _ in range(2)]
    requests, cancelled, remote = [], set(), ManualPrefill()
    for tick in range(10_000):
        if tick < 100 and rng.random() < 0.2:
            earlier = [[*r.prompt, *expected_reply(r)] for r in requests[-2:]]
            stem = rng.choice(stems + earlier)[: rng.randrange(context - 1)]
            prompt, ends = (*stem, rng.randrange(3)), frozenset([END] * rng.randrange(2))
            asked = Request("", prompt, rng.randint(1, context - len(prompt)), end_tokens=ends)
            asked = replace(asked, source=remote if rng.random() < 0.4 else None)
            choices = [replace(asked, id=f"{tick} {i}") for i in range(rng.choice([1, 1, 3]))]
            requests += choices
            scheduler.add(*choices)
        if tick < 100 and requests and rng.random() < 0.05:
            cancelled.add(victim := rng.choice(requests).id)
            scheduler.cancel(victim)
        if remote.busy and rng.random() < 0.5:
            if rng.random() < 0.8:
                prefill_elsewhere(remote.transfers[-1], prefill, simulation)
            else:
                scheduler.finish_transfer(remote.transfers[-1], None)
        if not (simulation.tick() or tick < 100 or scheduler.running or scheduler.waiting):
            break
    for asked in requests:
        reply, expected = simulation.replies[asked.id], expected_reply(asked)
        assert reply == (expected[: len(reply)] if asked.id in cancelled else expected)
    for pool in (simulation.pool, prefill.pool):
        assert pool.use.active == 0
        assert sorted(pool._take(pool.total)) == list(range(1, pool.total + 1))
        assert not pool._cache._prefixes


@every_paging
@pytest.mark.parametrize("depth", [1, 2])
def test_a_second_turn_computes_its_new_tokens_and_at_most_a_block_more(paging, depth):
    for reply in range(1, 3 * BLOCK):
        simulation, first = simulate(paging, depth=depth), Request("a", text(0, 50), reply)
        assert computed(simulation, first) == 50
        second = Request("b", (*first.prompt, *expected_reply(first), *text(1, 7)), 5)
        assert computed(simulation, second) <= 7 + BLOCK


@every_paging
def test_a_prompt_is_found_again_after_a_long_reply(paging):
    simulation, prompt = simulate(paging), text(0, 50)
    computed(simulation, Request("a", prompt, 60))
    assert computed(simulation, Request("b", prompt + text(1, 9), 1)) == 9 + 50 % BLOCK


@every_paging
def test_a_shared_prefix_is_found_once_two_requests_have_left_it(paging):
    simulation, system = simulate(paging), text(0, 40)
    asked = [Request(str(i), system + text(i + 1, 30), 3) for i in range(4)]
    assert [computed(simulation, each) for each in asked][2:] == [30, 30]


@every_paging
@pytest.mark.parametrize("depth", [1, 2])
def test_the_choices_of_a_request_share_their_prompt(paging, depth):
    simulation, first = simulate(paging, 900, 8, 256, depth), Request("0", text(0, 250), 4)
    choices = [replace(first, id=str(i)) for i in range(8)]
    assert computed(simulation, *choices) == 250 + 7 * (250 % BLOCK)


def test_blocks_behind_a_window_are_freed_and_not_kept_in_the_cache():
    paging = Paging((None, 8, 8, 8))
    simulation = simulate(paging, blocks=1000)
    computed(simulation, Request("long", text(0, 800), 1))
    assert simulation.pool.reached <= 800 // BLOCK + 3 * ((8 + 16) // BLOCK + 2)


def test_a_reply_keeps_only_its_latest_snapshot():
    simulation = simulate(Paging((None,), 10))
    computed(simulation, Request("a", text(0, 10), 71))
    assert simulation.pool.use.cached == 80 // BLOCK + 2 * 10


@every_paging
def test_a_second_turn_may_lack_the_end_of_the_first_prompt(paging):
    for length in range(60, 60 + BLOCK):
        simulation, prompt = simulate(paging), text(0, length)
        computed(simulation, Request("a", prompt, 30))
        assert computed(simulation, Request("b", prompt[:-1] + text(1, 9), 1)) < 9 + 2 * BLOCK


@every_paging
@pytest.mark.parametrize("depth", [1, 2])
def test_a_burst_computes_its_shared_prefix_at_most_twice(paging, depth):
    simulation, system = simulate(paging, 2000, 16, 64, depth), text(0, 200)
    simulation.run(*(Request(str(i), system + text(i + 1, 10), 3) for i in range(16)))
    assert simulation.scheduler.stats.tokens["prompt"] <= 2 * 200 + 16 * 10


def test_a_prefix_that_was_computed_again_is_evicted_as_late_as_a_new_one():
    simulation, system = simulate(Paging((None,), 2), blocks=100), text(0, 80)

    def others(first):
        for seed in range(first, first + 4):
            computed(simulation, Request(f"other {seed}", text(seed, 49), 1))

    computed(simulation, Request("a", system + text(1, 10), 1))
    others(10)
    assert computed(simulation, Request("b", system + text(2, 10), 1)) == 90
    others(20)
    assert computed(simulation, Request("c", system + text(3, 10), 1)) == 10


def test_a_model_whose_layers_all_have_one_window_keeps_every_prefix():
    simulation, document = simulate(PAGINGS["one window"]), text(0, 200)
    asked = [Request(str(i), document + text(i + 1, 30), 3) for i in range(2)]
    assert [computed(simulation, each) for each in asked] == [230, 30]


def test_the_snapshots_of_replies_do_not_evict_the_prompts_that_choices_wait_for():
    simulation = simulate(Paging((None,), 12), blocks=200, rows=12, budget=64)
    for seed in range(2):
        first = Request("", text(seed, 99), 12)
        simulation.scheduler.add(*(replace(first, id=f"{seed} {i}") for i in range(24)))
    simulation.run()
    again = simulation.scheduler.stats.tokens["prompt"] - 2 * (99 + 23 * (99 % BLOCK))
    assert again < 99  # The second request's arrival preempts a few choices.
