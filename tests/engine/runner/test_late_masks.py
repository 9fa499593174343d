"""With two steps in flight, a grammar's mask is computed while the forward pass runs."""

import itertools
from dataclasses import replace

import pytest

from tailrace.engine.request import Failure
from tailrace.kernels.cpu.backend import CpuKernels, runnable_sets
from tests.support.apps import hosting
from tests.support.drafts import Drafting
from tests.support.engines import (
    Driver,
    LateRunner,
    SlowStaircase,
    Staircase,
    request,
    run_overlapped,
    serve_overlapped,
)

REPLY = 40


def guided(seed, grammar, prompt=20):
    asked = request(seed, prompt, REPLY, temperature=1.0, frequency_penalty=0.7)
    return replace(asked, grammar=grammar, logprobs=2)


def start(folder, **settings):
    """An engine with a GPU's graphs, whose steps run as late as they can."""
    kernels = CpuKernels(runnable_sets()[0], 1)
    kernels.asynchronous = True
    driver = Driver(folder, kernels, max_num_seqs=4, max_num_batched_tokens=32, **settings)
    return driver, LateRunner(driver.runner)


def in_turn(folder, *requests):
    return Driver(folder, graphs="off", threads=1).serve(*requests)


def test_a_grammar_gets_a_token_in_every_step(tiny):
    driver, late = start(tiny())
    served = serve_overlapped(driver, [guided(1, Staircase())], late)
    assert served == in_turn(tiny(), guided(1, Staircase()))
    assert late.depths == [1] + [2] * (REPLY - 1)
    assert driver.runner.graphs["deferred", 1, None].replays == REPLY - 1


def test_a_slow_grammar_costs_the_others_no_step(tiny):
    driver, late = start(tiny())
    launch, rows = late.launch, []
    late.launch = lambda plan: rows.append({e.row for e in plan.entries}) or launch(plan)
    requests = [request(1, 5, REPLY), guided(2, Staircase(), 5)]
    serve_overlapped(driver, [*requests, guided(3, SlowStaircase(lambda _: 4), 5)], late)
    assert all({1, 2} <= each for each in rows[:REPLY])
    assert sum(3 in each for each in rows[:REPLY]) < REPLY / 3


@pytest.mark.parametrize(
    ("kind", "kv_cache_tokens"),
    [("llama", None), ("llama", 256), ("gemma3", None), ("qwen3.5", None), ("deepseek-v4", None)],
)
def test_a_row_whose_mask_is_late_samples_later_with_the_same_bits(tiny, kind, kv_cache_tokens):
    def requests(grammar):
        delays = [lambda n: n % 3, lambda n: 3 * (n % 5 == 0), lambda _: 1, lambda n: n % 2]
        asked = [guided(i, grammar(delays[i % 4]), 20 + 13 * i) for i in range(5)]
        return [*asked, request(9, 100, 10, temperature=1.0)]

    driver, late = start(tiny(kind), kv_cache_tokens=kv_cache_tokens)
    served = serve_overlapped(driver, requests(SlowStaircase), late)
    assert served == in_turn(tiny(kind), *requests(lambda _: Staircase()))
    assert sum(len(sampler.resumed) for sampler in late.samplers) > 2 * REPLY
    assert bool(driver.scheduler.preemptions) == bool(kv_cache_tokens)
    assert driver.scheduler.blocks.use.active == 0


def test_a_late_mask_for_the_contexts_last_token_needs_no_block(tiny):
    driver, late = start(tiny(), max_model_len=64, kv_cache_tokens=64)
    served = serve_overlapped(driver, [guided(1, SlowStaircase(lambda _: 2), 65 - REPLY)], late)
    assert served == in_turn(tiny(), guided(1, Staircase(), 65 - REPLY))


@pytest.mark.parametrize("delay", [0, 2])
def test_a_grammar_that_fails_does_so_at_the_same_token(tiny, delay):
    driver, late = start(tiny())
    served = serve_overlapped(driver, [guided(1, SlowStaircase(lambda _: delay, fails_at=6))], late)
    assert served == in_turn(tiny(), guided(1, Staircase(fails_at=6)))
    assert isinstance(served["r1"][-1], Failure)


def test_a_step_that_fails_before_its_sampler_fails_only_its_requests(tiny):
    class Broken(Staircase):
        @property
        def allowed(self):
            return super().allowed if len(self.seen) < 3 else 1 / 0

    driver, _ = start(tiny())
    served = serve_overlapped(driver, [guided(1, Broken())])
    assert served["r1"][3:] == [Failure("r1", "a step failed: division by zero")]
    assert driver.serve(request(2)) == in_turn(tiny(), request(2))


@pytest.mark.parametrize("delay", [0, 1])
def test_a_request_can_be_paused_between_its_forward_pass_and_its_sampler(tiny, delay):
    driver, _ = start(tiny())
    scheduler, runner = driver.scheduler, driver.runner
    scheduler.add(guided(1, SlowStaircase(lambda n: delay * (n == 1)), prompt=31))
    first = runner.launch(scheduler.plan())
    launch_sampler = runner.launch_forward(scheduler.plan())
    outputs = scheduler.commit(first())
    scheduler.pause("r1")
    outputs += scheduler.commit(launch_sampler(scheduler.plan_sampler())())
    assert (len(outputs), scheduler.paused, scheduler.blocks.use.active) == (2 - delay, 1, 0)
    scheduler.resume("r1")
    assert outputs + driver.serve()["r1"] == in_turn(tiny(), guided(1, Staircase(), 31))["r1"]


def test_steps_with_late_masks_and_steps_with_drafts_can_alternate(tiny):
    def requests(grammar):
        return [guided(1, grammar), request(2, 9, 2 * REPLY)]

    driver = Drafting(tiny(), speculate="draft", draft_model=tiny(), max_num_seqs=2)
    late, depths, asked = (
        LateRunner(driver.runner),
        driver.scheduler.strategy.depths,
        itertools.count(),
    )
    choose = depths.choose
    depths.choose = lambda *given: choose(*given) if next(asked) % 7 < 3 else {}
    served = run_overlapped(driver, requests(SlowStaircase(lambda n: n % 3)), late)
    expected = in_turn(tiny(), *requests(Staircase()))
    assert served == {name: [o.token for o in outputs] for name, outputs in expected.items()}
    assert driver.accepted
    assert any(sampler.resumed for sampler in late.samplers)


def test_a_server_that_overlaps_steps_follows_a_schema_with_the_same_tokens(tiny, monkeypatch):
    schema = {"name": "numbers", "schema": {"type": "array", "minItems": 60}}
    body = {"prompt": "a", "n": 2, "seed": 1, "max_tokens": 30}
    body["response_format"] = {"type": "json_schema", "json_schema": schema}

    def served():
        with hosting(tiny(), max_num_seqs=2, max_num_batched_tokens=16, threads=1) as (_, server):
            choices = server.http.post("/v1/completions", json=body).json()["choices"]
            graphs = server.http.get("/v1/runtime").json()["graphs"]
        return [choice["text"] for choice in choices], {g["phase"] for g in graphs if g["replays"]}

    expected, _ = served()
    monkeypatch.setattr(CpuKernels, "asynchronous", True)
    texts, phases = served()
    assert texts == expected
    assert "deferred" in phases
