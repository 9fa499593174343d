"""The engine client over a real engine thread, with a runner that the test steps by hand."""

import asyncio
import threading

import pytest

from tailrace import EngineError
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.plan import StepResult
from tailrace.engine.request import Request
from tailrace.engine.scheduler import Scheduler
from tailrace.service.generation.engine_client import TokenStream
from tailrace.service.generation.thread_client import ThreadClient
from tests.support.servers import wait_for


def admit(client, *requests, bounded=True):
    client.admit(stream := TokenStream(client, [r.id for r in requests]), requests, bounded)
    return stream


class GatedRunner:
    """A step samples its own number, once the test lets it finish."""

    def __init__(self, steps_in_flight):
        self.steps_in_flight = steps_in_flight
        self.gate, self.plans, self.fail_at = threading.Semaphore(0), [], ()

    def launch(self, plan):
        self.plans.append(plan)

        def result():
            assert self.gate.acquire(timeout=60)
            if plan.number in self.fail_at:
                raise RuntimeError("the device\nfell off")
            return StepResult(plan.number, [plan.number for e in plan.entries if e.samples])

        return result


@pytest.fixture(params=[1, 2], ids=["one step in flight", "two"])
def runner(request):
    return GatedRunner(request.param)


@pytest.fixture
def scheduler():
    return Scheduler(BlockPool(64, 4, True), rows=1, step_tokens=8)


@pytest.fixture
def engine_client(scheduler, runner):
    yield (engine_client := ThreadClient(scheduler, runner, max_queue=2))
    runner.gate.release(1000)
    engine_client.close()


async def test_each_token_arrives_before_the_next_step_ends(engine_client, runner):
    stream = admit(engine_client, Request("a", (1,), 3))
    for token, reason in enumerate([None, None, "length"]):
        assert not stream.outputs
        runner.gate.release()
        output = await stream.next()
        assert (output.token, output.finish_reason) == (token, reason)


async def test_an_endless_idle_task_runs_only_while_there_is_no_step(scheduler, runner):
    calls = []
    engine_client = ThreadClient(scheduler, runner, 2, lambda: not calls.append(scheduler.running))
    try:
        wait_for(lambda: calls)
        stream = admit(engine_client, Request("a", (1,), 3))
        runner.gate.release(3)
        assert [(await stream.next()).token for _ in range(3)] == [0, 1, 2]
        done = len(calls)
        wait_for(lambda: len(calls) > done)
    finally:
        engine_client.close()
    assert not any(calls)


async def test_steps_are_launched_ahead_up_to_the_runners_limit(engine_client, runner):
    stream = admit(engine_client, Request("a", (1,), 50))
    runner.gate.release()
    await stream.next()
    wait_for(lambda: len(runner.plans) == 1 + runner.steps_in_flight)
    assert [entry.tokens for entry in runner.plans[-1].entries] == [None]


@pytest.mark.parametrize("prompt", [1, 100], ids=["decode", "prefill"])
async def test_a_released_request_gets_no_further_step(engine_client, runner, scheduler, prompt):
    admit(engine_client, Request("running", (1,) * prompt, 50))
    admit(engine_client, Request("queued", (2,), 50))
    wait_for(lambda: len(runner.plans) == runner.steps_in_flight)
    engine_client.release("queued")
    engine_client.release("running")
    runner.gate.release(100)
    wait_for(lambda: not (scheduler.blocks.use.active or scheduler.waiting))
    assert len(runner.plans) == runner.steps_in_flight


async def test_a_reader_that_stalls_holds_up_no_one(engine_client, runner):
    stalled, reader = (admit(engine_client, Request(name, (1,), 20)) for name in "ab")
    runner.gate.release(100)
    assert [await reader.next() for _ in range(20)][-1].finish_reason == "length"
    assert [(await stalled.next()).token for _ in range(20)] == list(range(20))


async def test_a_failed_step_fails_its_own_requests_and_caches_nothing(
    engine_client, runner, scheduler
):
    failing, queued = (
        admit(engine_client, Request(name, (1,) * size, 1)) for name, size in (("a", 30), ("b", 1))
    )
    runner.fail_at = (0,)
    runner.gate.release(100)
    with pytest.raises(EngineError, match="a step failed: the device fell off"):
        await failing.next()
    assert (await queued.next()).finish_reason == "length"
    assert (scheduler.blocks.use.active, scheduler.blocks.use.cached) == (0, 0)


async def test_if_an_empty_step_fails_too_so_do_all_open_and_later_requests(engine_client, runner):
    running, queued = (admit(engine_client, Request(name, (1,), 20)) for name in "ab")
    runner.fail_at = (1, -1)
    runner.gate.release(3)
    assert (await running.next()).token == 0
    for stream in (running, queued):
        with pytest.raises(EngineError, match="failed: the device fell off"):
            await stream.next()
    with pytest.raises(EngineError, match="fell off"):
        admit(engine_client, Request("late", (1,), 1))


async def test_a_request_whose_loop_has_closed_harms_no_other(engine_client, runner):
    async def abandon():
        admit(engine_client, Request("abandoned", (1,), 2))

    await asyncio.to_thread(asyncio.run, abandon())
    stream = admit(engine_client, Request("a", (1,), 1))
    runner.gate.release(3)
    assert (await stream.next()).token == 2
