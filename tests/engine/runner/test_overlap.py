"""What only a GPU does by default, on the CPU's exact kernels: late steps, and piecewise graphs."""

from dataclasses import replace

import pytest

from tests.support.engines import (
    END,
    Driver,
    LateRunner,
    crowd,
    featured,
    run_overlapped,
    serve_overlapped,
)


@pytest.mark.parametrize("kv_cache_tokens", [None, 256], ids=["roomy", "preempting"])
def test_steps_that_complete_late_give_the_same_tokens(tiny, kv_cache_tokens):
    # An end token is only seen after the step that follows it has been planned.
    def requests():
        return [replace(r, end_tokens=frozenset(range(5))) for r in crowd(25)]

    expected = {name: tokens for name, (tokens, _) in Driver(tiny()).run(*requests()).items()}
    assert 5 < sum(tokens[-1] < 5 for tokens in expected.values()) < 25
    driver = Driver(tiny(), kv_cache_tokens=kv_cache_tokens, max_num_batched_tokens=40)
    late = LateRunner(driver.runner)
    assert run_overlapped(driver, requests(), late) == expected
    assert late.depths.count(2) > 0.7 * len(late.depths)
    assert bool(driver.scheduler.preemptions) == bool(kv_cache_tokens)


@pytest.mark.parametrize("piecewise", [False, True])
def test_late_steps_keep_grammars_penalties_and_scores_in_step(tiny, kernels, piecewise):
    expected = Driver(tiny(), kernels, graphs="off").serve(*featured(temperature=1.0))
    kernels.asynchronous = piecewise
    driver, requests = Driver(tiny(), kernels, max_num_batched_tokens=24), featured(temperature=1.0)
    late = LateRunner(driver.runner)
    assert serve_overlapped(driver, requests, late) == expected
    assert late.depths.count(2) > 0.5 * len(late.depths)
    assert (driver.runner.eager_steps == 0) == piecewise
    for asked in requests[-2:]:
        assert [*asked.grammar.seen, END] == [output.token for output in expected[asked.id]]


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_piecewise_replay_equals_eager(tiny, kernels, kind):
    expected = Driver(tiny(kind), kernels, graphs="off").run(*crowd(25))
    kernels.asynchronous = True
    driver = Driver(tiny(kind), kernels, max_num_batched_tokens=100)
    assert driver.run(*crowd(25)) == expected
    mixed = {key.size: c for key, c in driver.runner.graphs.items() if key.phase == "mixed"}
    assert sorted(mixed) == [16, 32, 48, 64, 80, 96, 100]
    assert sum(captured.replays > 0 for captured in mixed.values()) > 3
    assert driver.runner.eager_steps == 0


def test_a_step_above_the_largest_graph_runs_eagerly(tiny, kernels):
    kernels.asynchronous = True
    driver = Driver(tiny(), kernels, max_num_seqs=80, max_num_batched_tokens=2500)
    assert driver.run(*crowd(80)) == Driver(tiny(), kernels, graphs="off").run(*crowd(80))
    assert driver.runner.eager_steps == 1
