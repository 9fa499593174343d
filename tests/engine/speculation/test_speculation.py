"""Whatever is drafted, the tokens and their logits are those of plain decoding."""

import queue
from dataclasses import astuple, replace
from types import SimpleNamespace

import pytest

from tailrace.engine.core import EngineCore
from tailrace.engine.plan import Drafts
from tailrace.engine.request import Failure
from tailrace.kernels.cpu.backend import CpuKernels
from tests.support.drafts import DRAFTERS, Drafting
from tests.support.engines import (
    END,
    Driver,
    LateRunner,
    Staircase,
    crowd,
    featured,
    request,
    serve_overlapped,
)
from tests.support.kernel_sets import matrix


def without_draft_counts(served):
    def plain(o):
        return o if isinstance(o, Failure) else o._replace(drafted=False, rejected=0)

    return {name: [*map(plain, outputs)] for name, outputs in served.items()}


@pytest.mark.parametrize(("set_name", "drafter"), matrix(DRAFTERS, ["mtp"]))
def test_graphs_on_equals_graphs_off_equals_no_speculation(trained, drafters, set_name, drafter):
    kernels = CpuKernels(set_name, 3)
    expected = Driver(trained, kernels).run(*crowd(20))
    replayed = Drafting(trained, kernels, **drafters[drafter])
    eager = Drafting(trained, kernels, graphs="off", **drafters[drafter])
    assert replayed.run(*crowd(20)) == expected
    assert eager.run(*crowd(20)) == expected
    assert replayed.drafts == eager.drafts
    assert min(replayed.accepted, replayed.rejected) > 30

    phases = ["verify"] if drafter == "ngram" else ["verify", "draft_first", "draft_next"]
    assert {(phase, "general") for phase in phases} <= replayed.replayed
    assert replayed.runner.eager_steps < 10, "only steps with prompts are eager"


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_penalties_grammars_and_logprobs_are_those_of_plain_decoding(trained, drafters, drafter):
    driver = Drafting(trained, **drafters[drafter])
    for temperature in (0.0, 1.0):
        expected = Driver(trained).serve(*featured(reply=90, temperature=temperature))
        requests = featured(reply=90, temperature=temperature)
        served = driver.serve(*requests)
        assert without_draft_counts(served) == expected
        for asked in requests[-2:]:
            assert [*asked.grammar.seen, END] == [output.token for output in served[asked.id]]
        for outputs in served.values():
            assert any(output.drafted for output in outputs)


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "granitemoe", "glm5"])
@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_other_families_verify_with_the_same_bits(tiny, kind, weights):
    driver = Drafting(tiny(kind), weights=weights, speculate="draft", draft_model=tiny(kind))
    assert driver.run(*crowd(6)) == Driver(tiny(kind), weights=weights).run(*crowd(6))
    assert driver.accepted > 30


@pytest.mark.parametrize(("set_name", "drafter"), matrix(DRAFTERS, ["mtp"]))
def test_preemption_and_late_steps_change_nothing(trained, drafters, set_name, drafter):
    kernels = CpuKernels(set_name, 3)

    def requests():
        mixed = crowd(10, longest=120)
        ending = [replace(r, end_tokens=frozenset({70, 95})) for r in mixed[:4]]
        return [*ending, *mixed[4:], *featured(temperature=1.0)]

    expected = Driver(trained, kernels).serve(*requests())
    kernels.asynchronous = True
    sizes = {"kv_cache_tokens": 256, "max_num_batched_tokens": 40}
    driver = Drafting(trained, kernels, **sizes, **drafters[drafter])
    served = serve_overlapped(driver, requests(), LateRunner(driver.runner))
    assert without_draft_counts(served) == expected
    assert driver.scheduler.preemptions
    assert min(driver.accepted, driver.rejected) > 10


def test_steps_overlap_while_no_drafts_are_wanted(trained):
    driver = Driver(trained, speculate="mtp")
    driver.scheduler.strategy.depths.choose = lambda *_: {}
    serve_overlapped(driver, crowd(5), late := LateRunner(driver.runner))
    assert late.depths.count(2) > 0.9 * len(late.depths)


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("most", [40, 41])
def test_min_tokens_and_max_tokens_hold_exactly(trained, drafters, drafter, most):
    asked = request(1, 20, most, logit_bias=((END, 100.0),))
    asked = replace(asked, min_tokens=40, end_tokens=frozenset({END}))
    outputs = Drafting(trained, depth=7, **drafters[drafter]).serve(asked)["r1"]
    assert [output.token == END for output in outputs] == [False] * 40 + [True] * (most - 40)


def test_a_reply_is_drafted_up_to_the_end_of_the_context(tiny):
    asked = request(1, 30, 34, temperature=1.0)
    sizes = {"max_model_len": 64, "kv_cache_tokens": 64}
    driver = Drafting(tiny(), depth=7, speculate="draft", draft_model=tiny(), **sizes)
    assert driver.run(asked) == Driver(tiny()).run(asked)
    assert (driver.accepted, driver.rejected) == (28, 0)


def test_a_grammar_that_fails_does_so_at_the_same_token(tiny):
    def asked():
        return replace(request(1, 5, 30), grammar=Staircase(fails_at=10))

    served = Drafting(tiny(), depth=7, speculate="draft", draft_model=tiny()).serve(asked())
    assert without_draft_counts(served) == Driver(tiny()).serve(asked())
    assert isinstance(served["r1"][-1], Failure)


def test_rejected_drafts_never_reach_the_prefix_cache(tiny):
    """A draft ends the first block, and the request is cancelled before it overwrites it."""
    asked, wrong = request(1, 30, 50), [7] * 7
    driver = Drafting(tiny(), depth=7, speculate="draft", draft_model=tiny())
    driver.scheduler.strategy.drafter.draft = lambda *_: Drafts([wrong])
    driver.scheduler.add(asked)
    driver.step()
    driver.step()
    driver.scheduler.cancel("r1")
    assert (driver.accepted, driver.rejected) == (0, 7)
    assert driver.scheduler.blocks.use.cached == 0

    reply = Driver(tiny()).run(replace(asked, max_tokens=45))["r1"][0]
    driver.run(replace(asked, id="whole", max_tokens=45))
    later = replace(request(2), prompt=(*asked.prompt, *reply))
    assert driver.run(later) == Driver(tiny()).run(replace(request(2), prompt=later.prompt))
    assert later.timeline.cached_tokens == 64


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_pauses_and_a_neighbours_cancellation_change_nothing(trained, drafters, drafter):
    def staying():
        return request(1, 40, 90, temperature=1.0, frequency_penalty=0.1)

    driver = Drafting(trained, **drafters[drafter])
    driver.scheduler.add(staying())
    driver.scheduler.add(request(2, 20, 200))
    for act, name in [("pause", "r1"), ("resume", "r1"), ("cancel", "r2")]:
        for _ in range(4):
            driver.step()
        getattr(driver.scheduler, act)(name)
    assert len(driver.tokens["r1"]) < 90
    driver.run()
    assert driver.tokens["r1"] == Driver(trained).run(staying())["r1"][0]
    assert driver.accepted


def test_the_policy_learns_reply_lengths_and_what_catching_up_costs(tiny):
    driver = Drafting(tiny(), speculate="draft", draft_model=tiny(), max_num_seqs=1, depth=1)
    speculator, seen = driver.scheduler.strategy, []
    speculator.costs.saw_backlog = lambda tokens, _: seen.append(tokens)
    speculator.depths.saw_end = lambda sequence: seen.append(sequence.generated)
    driver.run(request(1, 150, 9))
    assert seen == [128, 9]
    assert driver.runner.graphs["draft_prompt", 64, None].replays == 2


@pytest.mark.parametrize("drafter", ["draft", "mtp"])
def test_every_phase_has_its_own_graphs_and_capture_leaves_nothing(trained, drafters, drafter):
    runner = Driver(trained, **drafters[drafter]).runner
    sampled = {(key.phase, key.sampling) for key in runner.graphs if key.size == 4}
    phases = ("decode", "verify", "draft_first", "draft_next")
    assert sampled == {(phase, variant) for phase in phases for variant in ("greedy", "general")}
    assert set(runner.captures.values()) == {1}
    assert not any(tensor.any() for tensor in astuple(runner.inputs.state))
    assert not any(cache.any() for cache in (*runner.caches.paged, *runner.drafts.caches.paged))


def test_a_drafter_that_raises_fails_its_step_and_the_engine_goes_on(trained):
    driver, outputs = Drafting(trained, depth=2, speculate="mtp"), queue.SimpleQueue()
    driver.scheduler.strategy.drafter.draft = lambda *_: 1 / 0
    listener = SimpleNamespace(on_step=outputs.put, on_exit=outputs.put)
    (core := EngineCore(driver.scheduler, driver.runner, listener)).start()
    try:
        core.submit(request(1))
        assert outputs.get(timeout=60)[0].finish_reason is None
        assert outputs.get(timeout=60) == [Failure("r1", "a step failed: division by zero")]
        core.submit(request(2, max_tokens=1))
        assert outputs.get(timeout=60)[0].finish_reason == "length"
    finally:
        core.stop()
    assert driver.scheduler.blocks.use.active == 0
