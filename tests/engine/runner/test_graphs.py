import pickle
from dataclasses import astuple

import pytest

from tailrace.engine.kv.blocks import BlockUse
from tailrace.engine.runner.graphs import Buckets
from tailrace.engine.sampling.params import Sampling
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.checkpoints import VOCAB
from tests.support.engines import Driver, crowd, request


def replays(driver):
    return {(k.size, k.sampling): c.replays for k, c in driver.runner.graphs.items() if c.replays}


@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_replay_equals_eager_in_mixed_batches(tiny, kernels, weights):
    replayed = Driver(tiny(), kernels, weights=weights)
    results = replayed.run(*crowd(25))
    eager = Driver(tiny(), kernels, weights=weights, graphs="off")
    assert results == eager.run(*crowd(25))
    assert not eager.runner.graphs
    assert len(replays(replayed)) > 8
    assert sum(replays(replayed).values()) + replayed.runner.eager_steps == eager.runner.eager_steps


def test_native_generation_equals_the_reference_kernels(tiny, kernels):
    ours = Driver(tiny(), kernels).run(*crowd(5, longest=30))
    theirs = Driver(tiny(), ReferenceKernels(), graphs="off").run(*crowd(5, longest=30))
    assert [tokens for tokens, _ in ours.values()] == [tokens for tokens, _ in theirs.values()]


def test_the_captures_parameters_never_reach_a_live_request(tiny):
    """The capture's top_k is 50, so a leak would keep every token among the 50 likeliest."""
    driver = Driver(tiny())
    tokens, logits = driver.run(request(1, 1, 200, temperature=50.0))["r1"]
    rows = [memoryview(row).cast("f") for row in logits]
    ranks = [sum(x > row[token] for x in row) for token, row in zip(tokens, rows, strict=True)]
    assert replays(driver) == {(1, "general"): 200}
    assert sum(rank >= 50 for rank in ranks) > 140


def test_a_step_is_greedy_only_while_all_its_requests_are(tiny):
    driver = Driver(tiny())
    driver.run(request(1, 5, 10), request(2, 5, 4, temperature=1.0), request(3, 5, 6))
    assert replays(driver) == {(3, "general"): 3, (2, "greedy"): 2, (1, "greedy"): 4}
    assert driver.runner.eager_steps == 1


def test_padding_writes_to_no_live_block(tiny, kernels):
    def run(graphs):
        driver = Driver(tiny(), kernels, graphs=graphs, max_num_seqs=10)
        long = driver.run(*(request(seed, 70, 40, temperature=1.0) for seed in range(10)))
        short = driver.run(*(request(seed, 3, 9) for seed in range(20, 29)))
        cache = driver.runner.caches.paged[0]
        return driver, (long, short, cache[1:].numpy().tobytes())

    driver, replayed = run("auto")
    assert replays(driver)[10, "greedy"] == 8, "nine requests should run in the graph for ten"
    assert replayed == run("off")[1]


def test_capture_leaves_nothing_behind(tiny):
    driver = Driver(tiny())
    runner, scheduler = driver.runner, driver.scheduler
    assert len(runner.graphs) == 2 * 12
    assert {(runner.captures[key], c.replays) for key, c in runner.graphs.items()} == {(1, 0)}
    assert not any(tensor.any() for tensor in astuple(runner.inputs.state))
    assert not runner.caches.paged[0].any()
    assert (runner.eager_steps, scheduler.running, scheduler.waiting) == (0, 0, 0)
    assert scheduler.blocks.use == BlockUse(scheduler.blocks.total, 0, 0)


def test_dummy_requests_reach_each_variant_by_their_parameters():
    plans = [(p.variant, {a.sampling for a in p.admissions}) for _, p in Buckets(1).dummy_steps()]
    assert plans == [("greedy", {Sampling()}), ("general", {Sampling(0.7, 50, 0.9)})]


@pytest.mark.parametrize("largest", [1, 9, 64, 250])
def test_padding_is_under_a_quarter_of_any_batch(largest):
    sizes = Buckets(largest).sizes
    assert sizes[-1] == largest
    assert all(min(s for s in sizes if s >= n) < 1.25 * n for n in range(1, largest + 1))


def test_another_runner_can_follow_serialized_plans(tiny):
    leader, follower = Driver(tiny()), Driver(tiny()).runner
    for asked in crowd(6):
        leader.scheduler.add(asked)
    while plan := leader.scheduler.plan():
        result = leader.runner.launch(plan)()
        assert follower.launch(pickle.loads(pickle.dumps(plan)))() == result
        leader.scheduler.commit(result)


def test_head_rows_beyond_the_tokenizer_are_never_sampled(tiny):
    tokens, _ = Driver(tiny("llama-wide-head")).run(request(1, 5, 100, temperature=5.0))["r1"]
    assert max(tokens) < VOCAB


def test_a_chunk_that_samples_nothing_stops_at_the_last_cache(tiny, kernels, monkeypatch):
    expected = Driver(tiny(), kernels).run(request(1, prompt=90))
    driver, attended = Driver(tiny(), kernels, max_num_batched_tokens=40), []
    attend = kernels.attend
    monkeypatch.setattr(
        kernels, "attend", lambda out, *a: attended.append(len(out)) or attend(out, *a)
    )
    assert driver.run(request(1, prompt=90)) == expected
    assert attended == [40, 40, 10, 10]  # The model has two layers.
