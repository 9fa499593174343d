"""Penalties, biases and masks: what they draw, and that nothing else changes tokens or scores."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tailrace.engine.request import Failure
from tests.support.checkpoints import VOCAB
from tests.support.engines import END, Driver, Staircase, crowd, featured, request, scorer
from tests.support.sampling import bits, intended

STYLES = {"greedy": {}, "general": {"temperature": 0.9, "top_k": 80, "top_p": 0.95}}


def tokens_of(outputs):
    return [output.token for output in outputs]


def ending(seed, max_tokens, **fields):
    """A request that ends as soon as it may."""
    asked = request(seed, max_tokens=max_tokens, logit_bias=((END, 100.0),))
    return replace(asked, end_tokens=frozenset({END}), **fields)


def test_each_token_is_the_best_under_the_intended_rules(tiny, kernels):
    served, score = Driver(tiny(), kernels).serve(*featured()), scorer(tiny(), kernels)
    for asked in featured():
        reply = tokens_of(served[asked.id])
        rows = score([*asked.prompt, *reply])[len(asked.prompt) - 1 : -1]
        assert reply != rows.argmax(1).tolist()
        for count, (token, row) in enumerate(zip(reply, rows, strict=True)):
            allowed = asked.grammar.choices if asked.grammar else set(range(VOCAB))
            allowed -= asked.end_tokens if count < asked.min_tokens else set()
            best = intended(row, asked.sampling, asked.prompt, reply[:count], allowed).argmax()
            assert token == best
            if asked.grammar:
                asked.grammar.advance(token)
    assert [len(outputs) for outputs in served.values()] == [30, 30, 29, 29, 30]


@pytest.fixture(params=STYLES, scope="module")
def variant(request):
    return request.param


@pytest.fixture
def subjects(variant):
    return lambda: featured(**STYLES[variant])


@pytest.fixture(scope="module")
def alone(tiny, variant):
    """Tokens, and scores to the bit, from a fresh engine for each request and without graphs."""
    requests = featured(**STYLES[variant])
    return {r.id: Driver(tiny(), graphs="off", threads=1).serve(r)[r.id] for r in requests}


def test_same_outputs_from_replayed_graphs(tiny, variant, subjects, alone):
    driver = Driver(tiny())
    assert driver.serve(*subjects()) == alone
    replays = {(k.size, k.sampling): c.replays for k, c in driver.runner.graphs.items()}
    assert (driver.runner.eager_steps, replays[5, variant], replays[3, variant]) == (1, 28, 1)


def test_same_outputs_in_a_crowd(tiny, subjects, alone):
    others = crowd(25)
    served = Driver(tiny(), threads=3).serve(*others[:13], *subjects(), *others[13:])
    assert served == alone | Driver(tiny()).serve(*crowd(25))


@pytest.mark.parametrize(("rows", "budget"), [(1, 1), (2, 7), (5, 33)])
def test_same_outputs_chunked_differently(tiny, subjects, alone, rows, budget):
    driver = Driver(tiny(), max_num_seqs=rows, max_num_batched_tokens=budget)
    assert driver.serve(*subjects()) == alone


def test_same_outputs_from_a_warm_cache(tiny, subjects, alone):
    driver, again = Driver(tiny()), subjects()
    driver.serve(*subjects())
    assert driver.serve(*again) == alone
    # A prompt that is scored has to be computed again.
    assert [r.timeline.cached_tokens for r in again] == [0, 32, 32, 32, 0]


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_same_outputs_after_preemption(tiny, subjects, alone, prefix_cache):
    driver = Driver(tiny(), kv_cache_tokens=128, max_model_len=128, prefix_cache=prefix_cache)
    for asked in subjects():
        # The older request needs a third block while the subject holds the other two.
        assert driver.serve(request(1, 55, 20), asked)[asked.id] == alone[asked.id]
        assert asked.timeline.preemptions == 1


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_same_outputs_after_pauses(tiny, subjects, alone, prefix_cache):
    driver = Driver(tiny(), max_num_batched_tokens=36, prefix_cache=prefix_cache)
    scheduler, paused = driver.scheduler, []

    def between(step):
        paused.append(scheduler.paused)
        for name in alone:
            (scheduler.resume if step % 13 else scheduler.pause)(name)

    assert driver.serve(*subjects(), between=between) == alone
    assert paused.count(5) >= 3


def test_a_plain_request_inherits_nothing_from_its_rows_last_holder(tiny):
    def plain():
        return request(3, prompt=2, max_tokens=25)

    driver, expected = Driver(tiny(), max_num_seqs=1), Driver(tiny()).serve(plain())
    # Its mask would still be in force, and bans all that the plain request draws.
    held = replace(ending(4, 30, min_tokens=30), end_tokens=frozenset(tokens_of(expected["r3"])))
    for asked in (*featured(), held):
        driver.serve(asked)
        assert driver.serve(plain()) == expected


@pytest.mark.parametrize(
    ("least", "length", "reason"),
    [(0, 1, "stop"), (1, 2, "stop"), (39, 40, "stop"), (40, 40, "length")],
)
def test_an_end_token_waits_for_min_tokens(tiny, least, length, reason):
    outputs = Driver(tiny()).serve(ending(1, 40, min_tokens=least))["r1"]
    assert (len(outputs), outputs[-1].finish_reason) == (length, reason)
    assert tokens_of(outputs).count(END) == (reason == "stop")


@pytest.mark.parametrize("unknown", [[], [VOCAB, 2 * VOCAB]], ids=["exact", "wider"])
def test_a_grammar_that_can_only_end_overrules_min_tokens(tiny, unknown):
    finished = SimpleNamespace(ready=True, error=None, allowed=bits([END, *unknown]))
    outputs = Driver(tiny()).serve(ending(1, 9, min_tokens=5, grammar=finished))["r1"]
    assert tokens_of(outputs) == [END]


def test_a_bias_on_an_id_that_is_never_sampled_changes_nothing(tiny):
    driver = Driver(tiny("llama-wide-head"))
    assert driver.serve(request(1, logit_bias=((VOCAB + 5, 100.0),))) == driver.serve(request(1))


def test_a_grammar_error_fails_only_its_request(tiny, subjects, alone):
    served = Driver(tiny()).serve(replace(request(1), grammar=Staircase(fails_at=4)), *subjects())
    assert served.pop("r1")[5:] == [Failure("r1", "no way on after 4 tokens", by_grammar=True)]
    assert served == alone


@pytest.mark.parametrize("allowed", [b"", bytes(40)], ids=["empty", "zeros"])
def test_a_grammar_that_allows_nothing_fails_its_request(tiny, allowed):
    stuck = replace(
        request(1),
        grammar=SimpleNamespace(ready=True, error=None, allowed=allowed, advance=lambda _: None),
    )
    served = Driver(tiny()).serve(stuck, request(2))
    assert ([type(output) for output in served["r1"]], len(served["r2"])) == ([Failure], 20)
