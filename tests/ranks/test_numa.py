"""Which CPUs each rank of a host gets, from a made-up sysfs tree."""

import os
import threading

import pytest

from tailrace.engine import host

TWO = ["0-3,8-11", "4-7,12-15"]
FIRST, SECOND = {0, 1, 2, 3, 8, 9, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}


@pytest.mark.parametrize(
    ("lists", "allowed", "threads", "expected"),
    [
        (TWO, 16, 4, [FIRST, SECOND]),
        (TWO, 16, 2, [FIRST, FIRST, SECOND, SECOND]),
        ([*TWO, ""], 16, 4, [FIRST, SECOND]),
        ([str(n) for n in range(12)], 12, 6, [set(range(6)), set(range(6, 12))]),
        (TWO, 8, 4, [{0, 1, 2, 3}, {4, 5, 6, 7}]),
        (TWO, 16, 2, [None] * 3),
        (TWO, 16, 9, [None] * 2),
        (TWO, 6, 3, [None] * 2),
        (TWO, 4, 2, [None] * 2),
        (TWO, 16, 8, [None]),
        ([], 16, 4, [None] * 2),
    ],
    ids=[
        "a node each",
        "two ranks on a node",
        "a node of memory alone",
        "several nodes each",
        "within the affinity",
        "an uneven division",
        "more threads than CPUs",
        "a node with too few allowed",
        "one node allowed",
        "one rank",
        "no nodes",
    ],
)
def test_ranks_divide_the_nodes(tmp_path, monkeypatch, lists, allowed, threads, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
    for node, cpus in enumerate(lists):
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n")
    ranks = len(expected)
    assert [host.cpus_of_rank(i, ranks, threads, tmp_path) for i in range(ranks)] == expected


def test_pinning_moves_threads_that_already_run_and_is_undone():
    if len(before := os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two CPUs")
    done = threading.Event()
    (thread := threading.Thread(target=done.wait, daemon=True)).start()
    with host.pinned_to(one := {max(before)}):
        assert os.sched_getaffinity(0) == os.sched_getaffinity(thread.native_id) == one
    assert os.sched_getaffinity(0) == os.sched_getaffinity(thread.native_id) == before
    done.set()
