"""Prefill and decode workers whose engines have processes of their own."""

from tests.cluster.test_same_replies import bodies
from tests.support.apps import hosting
from tests.support.clusters import (
    answer,
    assert_no_leak,
    essence,
    reading,
    router,
    together,
    transfers,
    worker,
)
from tests.support.faults import FAULTY, arm
from tests.support.processes import engine_of
from tests.support.servers import wait_for


def test_they_give_one_servers_replies_and_a_killed_engines_stream_is_taken_over(tiny):
    flags = "--api-workers=2", "--kv-transceiver=nixl", "--graphs=off"
    roles = "prefill", "decode", "decode"
    launches = (worker(tiny(), role, *flags, program=FAULTY) for role in roles)
    with (
        together(*launches) as (prefill, *decodes),
        router([prefill], decodes) as gateway,
        hosting(tiny(), graphs="off") as (_, thread),
    ):
        asked = bodies("apart")
        assert [answer(gateway, body) for body in asked] == [answer(thread, b) for b in asked]
        assert_no_leak(prefill, *decodes)
        assert transfers(prefill)["finished"] == len(asked) + 2, [
            *map(transfers, (prefill, *decodes))
        ]
        assert sum(transfers(each)["bytes"] for each in decodes) == transfers(prefill)["bytes"]

        body = {"prompt": "x", "seed": 3, "max_tokens": 30, "regex": "[a-z]{40}", "stream": True}
        held = [arm(each, "launch", "hold", after=5) for each in decodes]
        with reading(gateway, body) as stream:
            first = next(stream)
            wait_for(lambda: any(each() for each in held))
            busy, spare = decodes if held[0]() else decodes[::-1]
            arm(spare, "launch", "nothing")
            engine_of(busy).kill()
            assert essence([first, *stream]) == answer(thread, body)
