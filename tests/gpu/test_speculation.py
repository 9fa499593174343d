"""Drafts and verify steps on the GPU back end."""

from types import SimpleNamespace

import pytest

from tailrace import StartupError
from tailrace.engine.runner import selfcheck
from tailrace.engine.runner.graphs import Captured
from tailrace.engine.runner.runner import Runner
from tests.conftest import ON_GPU
from tests.gpu.conftest import open_device
from tests.support.drafts import Drafting
from tests.support.engines import Driver, crowd, request, run_overlapped

pytestmark = pytest.mark.timeout(900)

SIZES = {"deterministic": True, "max_num_seqs": 16, "max_num_batched_tokens": 64}
if not ON_GPU:  # The interpreter is slow, so its steps are small.
    SIZES |= {"max_num_seqs": 2, "max_num_batched_tokens": 4}


@pytest.fixture(autouse=True)
def short_self_check(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(
            selfcheck, "_REQUESTS", [(1, 1, s) for *_, s in selfcheck._REQUESTS[:2]]
        )


def traffic():
    if ON_GPU:
        return crowd(20)
    return [request(1, 6, 8, temperature=1.0, presence_penalty=0.5), request(2, 2, 5)]


@pytest.mark.parametrize("drafter", ["ngram", "draft", "mtp"] if ON_GPU else ["mtp"])
def test_replayed_drafts_give_the_bits_of_plain_eager_decoding(trained, drafters, drafter):
    expected = Driver(trained, gpu=open_device(), graphs="off", **SIZES).run(*traffic())
    driver = Drafting(trained, gpu=open_device(), **SIZES, **drafters[drafter])
    assert driver.run(*traffic()) == expected
    assert min(driver.accepted, driver.rejected) > 0
    assert driver.runner.eager_steps == 0
    phases = {"verify"} if drafter == "ngram" else {"verify", "draft_first", "draft_next"}
    assert {phase for phase, _ in driver.replayed} >= phases
    first = traffic()[0]
    assert run_overlapped(driver, [first]) == {first.id: expected[first.id][0]}


def test_a_stale_verify_graph_is_refused_and_named(tiny, monkeypatch):
    capture = Runner.capture

    def capture_and_swap(runner, *_):
        capture(runner)
        runner.graphs["verify", 2, "general"] = Captured([SimpleNamespace(replay=lambda: None)])

    monkeypatch.setattr(Runner, "capture", capture_and_swap)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 2}
    with pytest.raises(StartupError, match="the graph for general verify steps of size 2"):
        Driver(tiny(), gpu=open_device(), speculate="ngram", **sizes)
