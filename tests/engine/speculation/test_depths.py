"""The choice of draft lengths, on a made-up machine whose clock the tests keep."""

import random

import pytest

from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.costs import Costs
from tailrace.engine.speculation.depths import Depths
from tailrace.engine.step import DraftOffer
from tests.support.engines import request


class Machine:
    """A step takes 1 + `slope` for each token, give or take, and a drafter's pass `share` of it."""

    def __init__(self, slope=0.05, share=0.0, seed=0):
        self.slope, self.share, self.random = slope, share, random.Random(seed)
        self.costs = Costs(share / 2)
        self.depths = Depths(self.costs)

    def seconds(self, tokens):
        return 1 + self.slope * tokens

    def noisy(self, seconds):
        return seconds * self.random.gauss(1, 0.03) * (3 if self.random.random() < 0.05 else 1)

    def serve(self, *chances, tokens=256, prompt=64, most=None):
        """The speed-up over plain steps, and each request's drafts for each of its steps.

        A chance of acceptance is a number, or a function of the tokens so far.
        """
        batch = [Sequence(request(0, prompt, most or 10 * tokens), [0] * prompt) for _ in chances]
        backlog, drafted = dict.fromkeys(batch, prompt), [[] for _ in batch]
        self.costs.saw_prompt(prompt, prompt * 0.1)
        total = 0
        while (made := sum(s.generated for s in batch) / len(batch)) < tokens:
            offers = {s: DraftOffer(7, backlog=backlog[s] * bool(self.share)) for s in batch}
            depths = self.depths.choose(offers, len(batch), 64 - len(batch))
            passes = [
                sum(d > i for d in depths.values()) for i in range(max([0, *depths.values()]))
            ]
            drafting = self.share * sum(map(self.seconds, passes))
            size = len(batch) + sum(passes)
            total += (
                self.seconds(size) + drafting + self.share * 0.1 * sum(map(backlog.get, depths))
            )
            self.costs.saw_drafts(passes, self.noisy(drafting))
            self.costs.saw_decode(size, self.noisy(self.seconds(size)))
            if not depths:
                self.depths.saw_plain(self.seconds(size))
            self.depths.saw_backlog(sum(map(backlog.get, depths)))
            for sequence, chance, history in zip(batch, chances, drafted, strict=True):
                chance = chance(sequence.generated) if callable(chance) else chance
                history.append(depth := depths.get(sequence, 0))
                accepted = 0
                while accepted < depth and self.random.random() < chance:
                    accepted += 1
                if depth:
                    self.depths.saw_round(sequence, 0, depth, accepted)
                backlog[sequence] = 0 if depth else backlog[sequence] + 1
                sequence.tokens += [0] * (1 + accepted)
        for sequence in batch:
            self.depths.saw_end(sequence)
        return made * self.seconds(len(batch)) / total, drafted


@pytest.mark.parametrize(("slope", "share"), [(0.02, 0), (0.3, 0), (0.05, 0.1), (0.05, 0.4)])
@pytest.mark.parametrize("streams", [1, 8])
def test_drafts_that_always_fail_soon_cost_next_to_nothing(slope, share, streams):
    machine = Machine(slope, share)
    first, *later = (machine.serve(*[0.0] * streams)[0] for _ in range(5))
    assert first > 0.94
    assert min(later) > 0.975


@pytest.mark.parametrize("chance", [0.3, 0.6, 0.8, 1.0])
@pytest.mark.parametrize(("slope", "share"), [(0.02, 0), (0.3, 0), (0.05, 0.4)])
def test_it_comes_close_to_the_best_fixed_length(chance, slope, share):
    machine = Machine(slope, share)
    best = max(
        sum(chance**i for i in range(depth + 1))
        * machine.seconds(1)
        / (machine.seconds(1 + depth) + depth * share * machine.seconds(1))
        for depth in range(8)
    )
    assert machine.serve(chance, tokens=4000)[0] > 0.92 * best


@pytest.mark.parametrize("seed", range(14))
def test_neither_early_bad_luck_nor_one_slow_step_ends_drafting(seed):
    assert Machine(0.05, 0.4, seed).serve(0.8, tokens=2000)[0] > 1.2


def test_the_room_goes_to_the_requests_whose_drafts_are_accepted():
    _, (good, bad) = Machine(0.2).serve(0.95, 0.0)
    assert sum(good) > 4 * len(good)
    assert sum(bad) < 0.5 * len(bad)


@pytest.mark.parametrize(("slope", "share", "tokens"), [(0.2, 0, 600), (0.05, 0.1, 900)])
def test_a_request_that_begins_to_copy_is_drafted_for_again(slope, share, tokens):
    _, (drafts,) = Machine(slope, share).serve(lambda made: float(made > 300), tokens=tokens)
    assert sum(drafts[200:300]) < 15
    assert drafts[-10:] == [7] * 10


def test_a_long_prompt_is_not_drafted_through_for_a_short_reply():
    assert not any(Machine(share=0.4).serve(0.9, tokens=10, prompt=4000)[1][0])
    assert any(Machine(share=0.4).serve(0.9, tokens=10, prompt=4)[1][0])


def test_replies_that_end_long_before_max_tokens_cost_no_catching_up():
    machine = Machine(share=0.4)
    short, long = {"tokens": 8, "prompt": 300, "most": 4000}, {"tokens": 600, "prompt": 300}
    machine.serve(0.9, **short)
    assert not any(machine.serve(0.9, **short)[1][0])
    assert machine.serve(0.9, **long)[0] > 1.25
    assert not any(any(machine.serve(0.9, **short)[1][0]) for _ in range(5))
    assert any(machine.serve(0.9, **long)[1][0][:10])
