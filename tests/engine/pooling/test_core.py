"""The step loop of embedders, over a stand-in whose layers a test lets through one at a time."""

import contextlib
import threading

import numpy as np
import pytest

from tailrace.engine.errors import BusyError, EngineError
from tailrace.engine.pooling import core
from tailrace.engine.pooling.core import PoolingCore
from tailrace.engine.pooling.interface import PoolingInput, Usage
from tailrace.engine.turns import Turns
from tailrace.telemetry.timeline import PromptClock
from tests.support.servers import wait_for

LAYERS = 3


class Summing:
    """An input's vector is the sum of its tokens. A batch with the token 13 fails."""

    usage, step_tokens, step_inputs = Usage(task="embed", context=64, dimensions=1), 8, 4

    def __init__(self):
        self.batches, self.layers, self.broken = [], 0, False
        self.permits = threading.Semaphore(0)

    def open(self):
        self.permits.release(10_000)

    def run(self, inputs):
        self.batches.append([each.tokens[0] for each in inputs])
        for _ in range(LAYERS):
            assert self.permits.acquire(timeout=60)
            self.layers += 1
            if self.broken or 13 in self.batches[-1]:
                raise RuntimeError("the device\nfell off")
            yield
        return np.array([[sum(each.tokens)] for each in inputs], np.float32)

    def laps(self):
        return list


@pytest.fixture
def start():
    def start(max_queue=100, turns=None):
        running = PoolingCore(pooler := Summing(), max_queue, turns)
        stack.callback(running.close)
        stack.callback(pooler.open)
        return running, pooler

    with contextlib.ExitStack() as stack:
        yield start


def submit(running, *inputs):
    return running.submit([PoolingInput(tokens) for tokens in inputs], None)


def result(job):
    job.done.result(60)
    return job.vectors[:, 0].tolist()


def test_batches_keep_to_both_limits_and_a_long_input_runs_alone(start):
    running, pooler = start()
    pooler.open()
    inputs = [[1], [2], [3], [4], [5] * 4, [6] * 4, [7], [8] * 20, [9]]
    assert result(submit(running, *inputs)) == [*map(sum, inputs)]
    assert pooler.batches == [[1, 2, 3, 4], [5, 6], [7], [8], [9]]
    assert running.counts().tokens == {"prompt": sum(map(len, inputs))}


def test_a_query_joins_the_next_batch_of_a_corpus(start):
    running, pooler = start()
    corpus = submit(running, *[[1]] * 100)
    wait_for(lambda: pooler.batches)
    query = submit(running, [2])
    pooler.permits.release(2 * LAYERS)
    assert result(query) == [2]
    assert not corpus.done.done()
    assert [interval.stage for interval in query.timeline.intervals(2**63)] == [
        "queue",
        "prefill",
        "send",
    ]


def test_a_cancelled_job_stops_within_its_batch(start):
    running, pooler = start()
    dropped = submit(running, *[[1]] * 100)
    wait_for(lambda: pooler.batches)
    running.release(dropped)
    pooler.open()
    assert result(submit(running, [2])) == [2]
    assert (pooler.batches, pooler.layers) == ([[1] * 4, [2]], 1 + LAYERS)


def test_a_failed_step_fails_its_jobs_alone(start):
    running, pooler = start()
    pooler.open()
    with pytest.raises(EngineError, match="a step failed: the device fell off"):
        result(submit(running, [13], *[[1]] * 10))
    assert result(submit(running, [2])) == [2]
    assert not running.error


def test_a_device_that_stays_broken_stops_the_engine(start):
    running, pooler = start()
    pooler.broken = True
    pooler.open()
    submit(running, [1])
    wait_for(lambda: running.error)
    with pytest.raises(EngineError, match="the engine failed"):
        submit(running, [1])


def test_open_jobs_are_limited_in_number_and_in_size(start, monkeypatch):
    monkeypatch.setattr(core, "MAX_OPEN_VALUES", 10)
    running, _ = start(max_queue=2)
    large = submit(running, *[[1]] * 11)  # Any size is taken while nothing else is open.
    with pytest.raises(BusyError, match="over 10 values"):
        submit(running, [1])
    running.release(large)
    submit(running, [1]), submit(running, [1])
    with pytest.raises(BusyError, match="--max-queue is 2"):
        submit(running, [1])


def test_open_jobs_are_limited_in_tokens(start, monkeypatch):
    monkeypatch.setattr(core, "MAX_OPEN_TOKENS", 10)
    running, _ = start()
    submit(running, [1] * 4, [1] * 4), submit(running, [1] * 2)
    with pytest.raises(BusyError, match="over 10 tokens"):
        submit(running, [1])


@pytest.mark.parametrize(("share", "needed"), [(0, LAYERS + 1), (2**62, 1)])
def test_a_batch_keeps_the_device_for_its_share(start, share, needed):
    class Counted:
        turns = 0

        def taking(self, clock):
            self.turns += 1
            return contextlib.nullcontext(share)

    running, pooler = start(turns=(counted := Counted()))
    pooler.open()
    assert (result(submit(running, [1])), counted.turns) == ([1], needed)


def test_an_engine_that_waited_for_one_other_may_run_half_as_long():
    turns, clock, shares = Turns(), PromptClock(), []

    def other():
        with turns.taking(clock) as share:
            shares.append(share)

    with turns.taking(PromptClock()) as unopposed:
        (thread := threading.Thread(target=other)).start()
        wait_for(lambda: len(turns._line) > 1)
    thread.join()
    assert unopposed == 0 < shares[0] == clock.running // 2


def test_another_engine_gets_the_device_between_two_layers(start):
    running, pooler = start(turns=(turns := Turns()))
    job, seen, clock = submit(running, [1]), [], PromptClock()
    wait_for(lambda: pooler.batches)

    def other():
        with turns.taking(clock):
            seen.append(pooler.layers)

    (thread := threading.Thread(target=other)).start()
    wait_for(lambda: len(turns._line) > 1)
    pooler.open()
    thread.join()
    assert (seen, result(job)) == ([1], [1])
    assert clock.running > 0
