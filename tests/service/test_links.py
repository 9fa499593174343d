"""The link between a front end and the engine's process, with both of its ends in this one."""

import asyncio
import contextlib
import queue
import socket
import threading
from concurrent.futures import Future

import pytest

from tailrace import EngineError
from tailrace.service.processes.engine_process import _cancelled_late
from tailrace.service.processes.link import Link
from tests.support.servers import wait_for


@contextlib.contextmanager
def linked(handle):
    """Yields a link, and its peer, whose messages go to `handle`."""
    sockets, ended = socket.socketpair(), threading.Semaphore(0)

    def on_close():
        ended.release()
        return "the peer has gone"

    with sockets[0], sockets[1]:
        links = Link(sockets[0], print, on_close), Link(sockets[1], handle, on_close)
        for link in links:
            link.start()
        yield links
        links[0].close()
        assert all(ended.acquire(timeout=60) for _ in links)


def test_a_peer_that_does_not_read_holds_up_no_sender_and_later_gets_all_in_order():
    go, got = threading.Event(), queue.SimpleQueue()
    messages = [bytes([number]) * (1 << 20 if number % 3 else 5) for number in range(12)]
    with linked(lambda message: go.wait(60) and got.put(message)) as (link, _):
        for message in messages:
            link.tell(message)
        assert got.empty()
        go.set()
        assert [got.get(timeout=60) for _ in messages] == messages


def test_cancelling_a_call_cancels_its_work_and_a_lost_peer_fails_every_call():
    works = {"cancelled": Future(), "open": Future()}
    with linked(works.get) as (link, peer):
        cancelled, unanswered = map(link.call, works)
        cancelled.cancel()
        wait_for(works["cancelled"].cancelled)
        assert not unanswered.done()
        peer.close()
        for call in (lambda: unanswered, lambda: link.call("late")):
            with pytest.raises(EngineError, match="the peer has gone"):
                call().result(60)


async def test_work_whose_last_part_was_written_ends_although_its_peer_hangs_up_at_once():
    written, waiting, ended = asyncio.Future(), asyncio.Event(), []

    async def work():
        waiting.set()
        ended.append(await written)

    task = asyncio.create_task(_cancelled_late(work()))
    await waiting.wait()
    written.set_result("finished")
    task.cancel()
    await asyncio.wait([task])
    assert ended == ["finished"]
