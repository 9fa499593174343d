"""Grammars use a bounded number of threads, and never wait for one that could not be started."""

import threading
from concurrent import futures

import pytest

from tailrace.engine.errors import EngineError
from tailrace.service.structured.threads import ThreadPool
from tests.support.apps import hosting
from tests.support.servers import wait_for


@pytest.fixture
def unstartable(monkeypatch):
    """The names of threads that fail to start, as they do at the system's limit."""
    names, start = set(), threading.Thread.start

    def start_or_fail(thread):
        if thread.name.startswith(tuple(names)):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    return names


def threads_named(name):
    return [thread for thread in threading.enumerate() if thread.name == name]


def test_a_request_gets_a_503_while_no_thread_can_start_and_is_served_afterwards(tiny, unstartable):
    body = {"prompt": "a", "regex": "abc"}
    with hosting(tiny()) as (_, server):
        for name in ("tailrace-grammar", "tailrace-compile", "tailrace-mask"):
            unstartable.add(name)
            response = server.http.post("/v1/completions", json=body)
            assert response.status_code == 503, name
            assert "no thread can be started" in response.json()["error"]["message"]
            unstartable.clear()
        assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "abc"


def test_a_queue_keeps_a_thread_however_long_it_idles(unstartable):
    pool, go = ThreadPool("test-kept", 4), threading.Event()
    queues = [pool.serial_queue() for _ in range(3)]
    jobs = [queue.submit(go.wait, 60) for queue in queues]
    go.set()
    futures.wait(jobs, 60)
    wait_for(lambda: len(threads_named("test-kept")) == 1)
    unstartable.add("test-kept")
    jobs = [queue.submit(str, number) for number, queue in enumerate(queues)]
    assert [job.result(60) for job in jobs] == ["0", "1", "2"]
    queues.clear()
    wait_for(lambda: not threads_named("test-kept"))
    with pytest.raises(EngineError, match="no thread can be started"):
        pool.serial_queue()


def test_slow_queues_delay_others_only_once_they_hold_every_thread():
    pool, first, second = ThreadPool("test-bounded", 2), threading.Event(), threading.Event()
    slow = pool.serial_queue()
    held = [slow.submit(first.wait, 60) for _ in range(10)]
    assert pool.submit(lambda: "quick").result(60) == "quick"
    held.append(pool.serial_queue().submit(second.wait, 60))
    wait_for(lambda: held[0].running() and held[-1].running())
    queued = [pool.submit(int) for _ in range(100)]
    assert (len(threads_named("test-bounded")), any(job.done() for job in queued)) == (2, False)
    second.set()
    assert [job.result(60) for job in queued] == [0] * 100
    assert not held[1].running()
    first.set()
    assert all(job.result(60) for job in held)


def test_queues_take_turns_and_outlive_a_failed_or_cancelled_job():
    pool, go, order = ThreadPool("test-turns", 1), threading.Event(), []
    one, other = pool.serial_queue(), pool.serial_queue()
    one.submit(go.wait, 60)
    jobs = [one.submit(order.append, name) for name in "abc"]
    jobs += [other.submit(order.append, name) for name in "xy"]
    failed = other.submit(int, "no number")
    assert jobs.pop(1).cancel()
    go.set()
    futures.wait([*jobs, failed], 60)
    assert (order, type(failed.exception())) == (list("xayc"), ValueError)
