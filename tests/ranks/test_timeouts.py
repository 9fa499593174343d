"""The text of a failed wait, from readings and from real connections."""

import contextlib
import pickle
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tailrace.engine.errors import RankError
from tailrace.engine.parallel import commands
from tailrace.engine.parallel.experts import announcement_counters, delivery_counters
from tailrace.engine.parallel.group import Group
from tailrace.engine.parallel.local import LocalTransport
from tailrace.engine.parallel.timeouts import Counters, Wait, timed_out
from tailrace.engine.parallel.transport import (
    GlooTransport,
    PeerClosedError,
    PeerTimeoutError,
    wait_for_gpu,
)
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import Sampling
from tests.support.engines import request
from tests.support.ranks import groups, on_ranks, ranked
from tests.support.servers import wait_for


def message(counters, operation="dispatch"):
    return str(timed_out(Wait(operation, "a.py:7", 2.04, 2, 0, 41, 3, 4), counters))


def test_the_prefixes_are_pinned():
    counters = Counters(-1, {1: -1})
    assert [
        message(counters, op).split(" a.py")[0]
        for op in ("dispatch", "combine", "all-reduce", "step")
    ] == [
        "Tailrace timeout (dispatch):",
        "Tailrace timeout (combine):",
        "Tailrace timeout (all-reduce):",
        "Tailrace timeout (step):",
    ]


def test_it_names_the_counters_that_never_arrived_and_no_others():
    table = [[1, 0, 0, 2], [0, 0, 2, 3], [4, 0, 1, 0]]  # Rank 2 has tokens for experts 0 and 2.
    counters = delivery_counters(0, table, {1: torch.zeros(5)})
    assert (counters.total, counters.experts) == (-1, [-1, 0, -1, 5])
    assert message(counters) == (
        "Tailrace timeout (dispatch): a.py:7 waited 2.0 s (limit 2 s) on rank 0, step 41, layer 3, "
        "with 4 local experts. Never arrived: the total; rank 2; local experts 0, 2. "
        "Rank 2 had announced 5 tokens. Verdict: some arrived (partial)."
    )


@pytest.mark.parametrize(
    ("heard", "missing", "verdict"),
    [
        ([], "the total; ranks 1, 2; local experts 0, 1", "nothing arrived (dead transport)"),
        ([2], "the total; rank 1; local experts 0, 1", "some arrived (partial)"),
        ([1, 2], "none", "all were there when the error was raised (a race)"),
    ],
)
def test_the_verdict_follows_from_the_counters(heard, missing, verdict):
    counters = announcement_counters([1, 0], [1, 2], dict.fromkeys(heard, torch.tensor([0, 0])))
    assert message(counters).endswith(f"Never arrived: {missing}. Verdict: {verdict}.")


def test_tokens_that_were_announced_show_that_the_transport_lived():
    assert delivery_counters(0, [[1], [2]], {}).verdict == "partial"


def connected(size, limit=0.3):
    made = groups(size)
    for group in made:
        group.data.reserve(64)
        group.position.limit = limit
    return made


def test_a_silent_peer_is_named_with_the_line_that_waited():
    first, _silent = connected(2)
    start = time.monotonic()
    with pytest.raises(RankError) as raised:
        first.all_reduce(torch.ones(2, 2))
    assert time.monotonic() - start >= 0.3
    found = re.fullmatch(
        r"Tailrace timeout \(all-reduce\): (\S+):(\d+) waited \d+\.\d s \(limit 0.3 s\) on rank 0, "
        r"step none, layer none, with 0 local experts. Never arrived: the total; rank 1. "
        r"Verdict: nothing.*",
        str(raised.value),
    )
    source = (Path(__file__).parents[2] / found[1]).read_text().splitlines()
    assert 'exchange("all-reduce"' in source[int(found[2]) - 1]


def test_gloos_waits_together_get_no_more_than_the_limit(monkeypatch):
    now, timeouts = 100, []

    def wait(timeout):
        nonlocal now
        timeouts.append(timeout.total_seconds())
        now += 3

    def post(*_):
        return SimpleNamespace(wait=wait)

    first, *_ = connected(3, limit=7)
    monkeypatch.setattr(first.data.transport, "_group", SimpleNamespace(send=post, recv=post))
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("tailrace.engine.parallel.transport.time", clock)
    first.all_reduce(torch.ones(2, 2))
    assert timeouts == pytest.approx([7, 4, 1, 0], abs=0.01)
    assert timeouts[-1] >= 0.001, "gloo takes zero milliseconds for no deadline"


def test_a_peer_that_takes_nothing_is_no_race():
    first, _silent = connected(2)
    with pytest.raises(
        RankError, match=r"Rank 1 had not taken this rank's message. Verdict: nothing"
    ):
        first.data.exchange("step", torch.float32, {1: torch.ones(2)}, {})


def test_messages_that_came_as_the_wait_expired_are_a_race_by_one_reading(monkeypatch):
    pair, transfer, peeked = connected(2, limit=60), GlooTransport.transfer, []

    def transfer_then_expire(*given):
        transfer(*given)
        raise PeerTimeoutError

    def peek(transport, buffer):
        peeked.append(buffer.data_ptr())
        return buffer.clone()

    monkeypatch.setattr(GlooTransport, "transfer", transfer_then_expire)
    monkeypatch.setattr(GlooTransport, "peek", peek)
    for future in on_ranks(
        2, lambda rendezvous: pair[rendezvous.rank].all_reduce(torch.ones(2, 2))
    ):
        assert "Never arrived: none. Verdict: all were there" in str(future.exception())
    assert len(peeked) == len(set(peeked)) == 4


def test_a_closed_connection_blames_no_one_and_quotes_the_first_failure():
    first, second = connected(2, limit=250)
    second.close()
    with pytest.raises(RankError, match=r"^Tailrace connection closed \(all-reduce\)") as raised:
        first.all_reduce(torch.ones(2, 2))
    assert "does not show which rank is at fault" in str(raised.value)
    assert "Never arrived" not in str(raised.value)
    second.rendezvous.report("it timed out")
    with pytest.raises(RankError, match=r"Reported by rank 1: it timed out$"):
        first.all_reduce(torch.ones(2, 2))


def test_the_host_watches_a_wait_on_the_gpu():
    answers = iter([False, False, True])
    wait_for_gpu(lambda: next(answers), 250, bool)
    assert next(answers, None) is None
    with pytest.raises(PeerTimeoutError):
        wait_for_gpu(bool, 0.05, bool)
    with pytest.raises(PeerClosedError):
        wait_for_gpu(bool, 250, lambda: ["rank 1: out of memory"])


def test_an_idle_group_outlasts_its_timeout(tiny, monkeypatch):
    limits, transfer = [], LocalTransport.transfer

    def patiently(transport, sent, received, limit):
        """Notes each wait's limit, without holding a slow machine to it."""
        limits.append(limit)
        transfer(transport, sent, received, 120)

    monkeypatch.setattr(LocalTransport, "transfer", patiently)
    monkeypatch.setattr(Group, "watching", lambda _: contextlib.nullcontext())
    with ranked(tiny(), 2, rank_timeout=0.4, graphs="off") as driver:
        expected, leader = driver.run(request(1, 3, 3)), driver.loaded.leader
        limits.clear()
        first = leader._number
        wait_for(lambda: leader._number > first + 24)  # Heartbeats, for three times the timeout.
        assert 2 * leader._heartbeat_seconds < min(limits) == 0.4
        assert driver.run(request(1, 3, 3)) == expected


def test_a_command_of_any_length_arrives(tiny, monkeypatch):
    monkeypatch.setattr(commands, "_PIECE", 2100)
    biases = tuple((token, token / 7) for token in range(250))
    asked = [Request(str(i), (3,), 2, Sampling(logit_bias=biases[i:])) for i in range(4)]
    with ranked(tiny(), 2, graphs="off") as driver:
        assert all(min(tokens) > 200 for tokens, _ in driver.run(*asked).values())
    assert driver.endings[0].result() is None


def test_a_command_can_hold_nothing_but_plans():
    with pytest.raises(pickle.UnpicklingError, match="a command can't hold a builtins"):
        commands.decode(pickle.dumps(print))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda d: d.others[0].runner.graphs.clear(), "but this rank would run eager/greedy"),
        (lambda d: setattr(d.followers[0], "_number", -5), "command"),
        (lambda d: d.others[0].runner.inputs.state.streams.add_(1), "had sampled other tokens"),
    ],
    ids=["graph", "number", "tokens"],
)
def test_a_mismatch_fails_at_once_and_ends_the_group(tiny, fault, cause):
    asked = request(1, 3, 40, temperature=2.0 * ("tokens" in cause))
    with ranked(tiny(), 2, rank_timeout=250, max_num_seqs=1) as driver:
        with pytest.raises(RankError, match=rf"Tailrace mismatch \(step\): .*{cause}"):
            driver.serve(asked, between=lambda step: step == 2 and fault(driver))
        assert isinstance(wait_for(driver.endings[0].exception), RankError)


def test_a_step_that_fails_on_one_rank_ends_the_group_with_its_cause(tiny):
    with ranked(tiny(), 2, graphs="off") as driver:
        driver.others[0].runner.launch = lambda _: 1 / 0
        with pytest.raises(RankError, match="Reported by rank 1: rank 1 failed: division by zero"):
            driver.run(request(1))
