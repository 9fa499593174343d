"""The collectives of CPU ranks on one host: their results, their failures and their memory."""

import os
import re
import socket
import stat
from functools import reduce
from pathlib import Path

import pytest
import torch

from tailrace.engine.devices import cpu_device
from tailrace.engine.errors import RankError
from tailrace.engine.models.shard import scaled, spans
from tailrace.engine.parallel.commands import Command, CommandChannel, Status
from tailrace.engine.settings import EngineSettings
from tests.ranks.test_sharding import assert_near
from tests.support.engines import Driver, request
from tests.support.ranks import mapped_groups, on_each, ranked


@pytest.fixture(scope="module")
def three():
    return mapped_groups(3, lambda rank: cpu_device(EngineSettings(threads=1 + rank % 2)))


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (401, 1001)], ids=str)
def test_every_rank_gets_the_sum_in_order_of_rank(three, shape):
    terms = torch.randn(3, *shape) * torch.tensor([1e4, 1, -1e4])[:, None, None]
    expected = reduce(torch.add, terms)
    errors = on_each(three, lambda g: g.mapped.all_reduce("all-reduce", 0, terms[g.rank]))
    assert errors == [None] * 3
    assert all(own.equal(expected) for own in terms)


@pytest.mark.parametrize("shape", [(1, 3), (5, 259), (9, 151_937)], ids=str)
def test_every_rank_gets_all_ranks_columns(three, shape):
    whole, outs = torch.randn(shape), torch.zeros(3, *shape)
    parts = [whole[:, scaled(span)].contiguous() for span in spans(shape[1], 3)]
    assert on_each(three, lambda g: g.mapped.all_gather(outs[g.rank], parts[g.rank])) == [None] * 3
    assert all(out.equal(whole) for out in outs)


def test_a_silent_rank_is_named_and_gets_nothing_from_after_the_failure():
    groups, terms = mapped_groups(3), torch.ones(3, 3, 1, 2)  # By rank, then by layer.
    for group in groups:
        group.position.limit, group.position.step = 0.05, 41

    def sum_layers(group):
        for layer, x in enumerate(terms[group.rank]):
            group.mapped.all_reduce("combine", layer, x)

    errors = [on_each([group], sum_layers)[0] for group in groups]
    assert re.fullmatch(
        r"Tailrace timeout \(combine\): tests/ranks/test_shared_memory.py:\d+ waited \d+\.\d s "
        r"\(limit 0.05 s\) on rank 1, step 41, layer 0, with 0 local experts. "
        r"Never arrived: the total; rank 2. Verdict: some arrived \(partial\).",
        str(errors[1]),
    )
    assert "ranks 1, 2. Verdict: nothing arrived" in str(errors[0])
    # The others have run all their layers by now, on sums that they never had.
    assert "layer 1, with 0 local experts. Never arrived: the total; ranks 0, 1." in str(errors[2])
    assert terms[2].flatten().tolist() == [3, 3, 1, 1, 1, 1]


def test_a_closed_connection_ends_the_wait_and_blames_no_one():
    first, second = mapped_groups(2)
    second.rendezvous.report("it ran out of memory")
    second.close()
    (error,) = on_each([first], lambda g: g.mapped.all_reduce("all-reduce", 3, torch.ones(1, 1)))
    assert str(error).startswith("Tailrace connection closed (all-reduce):")
    assert str(error).endswith("Reported by rank 1: it ran out of memory")


def test_a_follower_that_answered_is_not_blamed_for_an_earlier_one():
    groups = mapped_groups(3)
    leader, _, last = map(CommandChannel, groups)
    groups[0].position.limit = groups[2].position.limit = 0.05
    with pytest.raises(RankError, match=r"timeout \(step\).*Never arrived: the total; rank 0"):
        last.receive(Status(0, 0, 0), 0)
    with pytest.raises(RankError, match=r"Never arrived: the total; rank 1. Verdict: some"):
        leader.broadcast(Command(0))


def test_the_memory_has_no_name_and_is_the_users_alone(three):
    assert three[0].path.value == "shared-memory"
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    shared = [path.stat() for path in files if "memfd:tailrace" in os.readlink(path)]
    assert {(stat.S_IMODE(each.st_mode), each.st_nlink) for each in shared} == {(0o600, 0)}


def refuse(*_):
    raise OSError("no room")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [
        (socket.socket, "connect_ex", lambda *_: 111, "rank 1 .* is on another host than rank 0"),
        (os, "geteuid", lambda: 12345, "rank 1 .* belongs to another user"),
        (os, "ftruncate", refuse, "rank 0 could not map the shared memory: no room"),
    ],
    ids=["host", "user", "memory"],
)
def test_ranks_that_cannot_share_use_messages_and_say_why(
    tiny, monkeypatch, owner, name, fault, reason
):
    model, asked = tiny(), request(1, 5, 3)
    expected = Driver(model, graphs="off").run(asked)
    monkeypatch.setattr(owner, name, fault)
    with ranked(model, 2, graphs="off") as driver:
        assert_near(driver.run(asked), expected)
    for rank in driver.loaded.ranks:
        assert rank["collectives"]["value"] == "gloo"
        assert re.match(reason, rank["collectives"]["reason"])
