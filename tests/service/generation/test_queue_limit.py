"""What --max-queue counts, and that a request's choices reach the scheduler as one."""

import pytest

from tailrace.engine.errors import BusyError
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.request import Request
from tailrace.engine.scheduler import Scheduler
from tailrace.service.generation.thread_client import ThreadClient
from tests.service.generation.test_engine_client import GatedRunner, admit

ROWS = 4


@pytest.fixture
def start():
    runner, clients = GatedRunner(1), []

    def started(max_queue):
        scheduler = Scheduler(BlockPool(640, 4, True), ROWS, step_tokens=8)
        clients.append(ThreadClient(scheduler, runner, max_queue))
        return clients[0], runner

    yield started
    runner.gate.release(10**6)
    clients[0].close()


def choices(name, count):
    return [Request(f"{name} {index}", (1,), 500) for index in range(count)]


@pytest.mark.parametrize("max_queue", [4096, 100])
async def test_large_requests_fill_the_queue_only_for_large_requests(start, max_queue):
    client, _ = start(max_queue)
    admitted = 0
    with pytest.raises(BusyError, match=f"--max-queue is {max_queue}"):  # noqa: PT012
        for admitted in range(9):
            admit(client, *choices(admitted, 2048))
    assert admitted == {4096: 3, 100: 1}[max_queue]
    client.check_capacity()
    admit(client, *choices("chat", 1))
    admit(client, *choices("a few choices", 8))


@pytest.mark.parametrize("n", [1, 2, 4])
async def test_requests_of_one_size_count_by_their_choices(start, n):
    client, _ = start(12)
    requests = (ROWS + 12) // n
    for name in range(requests):
        admit(client, *choices(name, n), bounded=False)
    with pytest.raises(BusyError):
        admit(client, *choices("refused", n))


async def test_a_chat_gets_a_row_from_a_request_that_holds_them_all(start):
    client, runner = start(100)
    batch = admit(client, *choices("batch", 128))
    runner.gate.release()
    await batch.next()
    chat = admit(client, *choices("chat", 1))
    runner.gate.release(600)
    assert (await chat.next()).token <= 2  # A token is its step's number.
