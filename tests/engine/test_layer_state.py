"""Models with windows or recurrent state give the same bits however they are served."""

from dataclasses import replace

import pytest

from tailrace import StartupError
from tailrace.engine.plan import Drafts
from tailrace.engine.step import DraftOffer
from tests.support.checkpoints import VOCAB
from tests.support.drafts import Drafting, always_draft
from tests.support.engines import Driver, LateRunner, crowd, request, run_overlapped
from tests.support.transfers import transferred

RECURRENT = [("qwen3.5", "int8"), ("nemotron-h", "auto"), ("lfm2-moe", "int8")]
RECURRENT += [("deepseek-v4", "auto")]
WINDOWED = [("gemma4", "int8"), ("mistral", "auto")]


def subject():
    return request(7, prompt=101, max_tokens=70, temperature=0.9, top_k=80, top_p=0.95)


@pytest.fixture(scope="module", params=RECURRENT + WINDOWED, ids=str)
def driver(request, tiny):
    kind, weights = request.param
    return lambda **settings: Driver(tiny(kind), weights=weights, **settings)


@pytest.fixture(scope="module")
def alone(driver):
    result = driver(threads=1, graphs="off", prefix_cache=False).run(subject())["r7"]
    assert len(set(result[0])) > 20, "a repetitive reply would hide differences"
    return result


def test_in_a_crowd(driver, alone):
    others = crowd(20)
    assert driver().run(*others[:9], subject(), *others[9:])["r7"] == alone


@pytest.mark.parametrize("budget", [1, 7, 33])
def test_chunked_differently(driver, alone, budget):
    assert driver(max_num_seqs=1, max_num_batched_tokens=budget).run(subject())["r7"] == alone


def test_from_a_warm_cache_and_in_a_second_turn(driver, alone):
    engine, again = driver(), subject()
    engine.run(subject(), *crowd(3))
    assert engine.run(again)["r7"] == alone
    assert again.timeline.cached_tokens == 96

    turn = request(8, prompt=12, max_tokens=9, temperature=1.0)
    turn = replace(turn, prompt=(*again.prompt, *alone[0], *turn.prompt))
    warm = engine.run(turn)
    assert turn.timeline.cached_tokens == (101 + 70) // 32 * 32
    assert warm == driver(prefix_cache=False).run(turn)


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_after_preemption(driver, prefix_cache):
    cramped = driver(kv_cache_tokens=256, prefix_cache=prefix_cache)
    # Each takes five blocks, and the room for large snapshots holds many of those.
    count = 8 if cramped.loaded.limits.blocks < 30 else 16

    def requests():
        return [request(seed, 30, 120, temperature=1.0) for seed in range(count)]

    pressed = requests()
    assert cramped.run(*pressed) == driver().run(*requests())
    assert sum(r.timeline.preemptions > 0 for r in pressed) >= 3


def test_with_two_steps_in_flight(driver, alone):
    engine = driver(max_num_batched_tokens=40)
    served = run_overlapped(engine, [subject(), *crowd(4)], LateRunner(engine.runner))
    assert served["r7"] == alone[0]
    assert engine.run(subject())["r7"] == alone


class Cribbing:
    """Drafts the known replies, with every fifth token wrong."""

    name, cost_ratio = "crib", 0

    def __init__(self, replies):
        self._replies = replies

    def offer(self, sequence):
        return DraftOffer(7)

    def draft(self, step, depths):
        def guess(sequence, depth):
            right = enumerate(self._replies[sequence.request.id][0])
            tokens = [(token + (at % 5 == 0)) % VOCAB for at, token in right]
            return tokens[sequence.generated :][:depth]

        return Drafts([guess(*pair) for pair in depths.items()])


@pytest.mark.parametrize("graphs", ["auto", "off"])
def test_speculated(driver, alone, graphs):
    turn = replace(request(8), prompt=(*subject().prompt, *alone[0]))
    expected = driver().run(*crowd(4)) | {"r7": alone}
    following = driver().run(replace(request(8), prompt=turn.prompt))
    engine = driver(speculate="ngram", graphs=graphs)
    engine.scheduler.strategy.drafter = Cribbing(expected | following)
    always_draft(engine.scheduler)
    assert engine.run(subject(), *crowd(4)) == expected
    assert min(engine.scheduler.stats.tokens[kind] for kind in ("accepted", "rejected")) > 30
    assert engine.run(turn) == following
    assert turn.timeline.cached_tokens == 160


def test_beside_a_draft_model(driver, alone, tiny):
    engine = driver(speculate="draft", draft_model=str(tiny("qwen3")))
    always_draft(engine.scheduler)
    assert engine.run(subject())["r7"] == alone
    assert engine.scheduler.stats.tokens["rejected"] > 30


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_disaggregated(driver, alone, prefix_cache):
    prefill, decode = (driver(prefix_cache=prefix_cache, max_num_batched_tokens=50) for _ in "pd")
    assert transferred(subject(), prefill, decode)[0] == alone
    assert decode.scheduler.stats.tokens["prompt"] <= 101 % 32
    longer = replace(request(8), prompt=(*subject().prompt, *request(9, 91).prompt))
    assert transferred(longer, prefill, decode)[0] == driver().run(longer)["r8"]


def test_choices_share_their_prompt(driver):
    engine, first = driver(), request(1, prompt=250, max_tokens=3)
    choices = [replace(request(i, 1, 3, temperature=1.0), prompt=first.prompt) for i in range(8)]
    engine.scheduler.add(*choices)
    engine.run()
    assert engine.scheduler.stats.tokens["prompt"] == 250 + 7 * (250 % 32)
    apart = driver(prefix_cache=False).run(*choices)
    assert {c.id: (engine.tokens[c.id], engine.logits[c.id]) for c in choices} == apart


def test_a_recurrent_draft_model_is_refused(tiny):
    with pytest.raises(StartupError, match="--draft-model has recurrent layers"):
        Drafting(tiny(), speculate="draft", draft_model=str(tiny("qwen3.5")))
