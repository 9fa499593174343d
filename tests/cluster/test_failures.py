"""Workers that die, stop or lose their client, with each transceiver."""

import asyncio
import contextlib
import itertools
import json
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import msgspec
import pytest

from tailrace.service.cluster.messages import LENGTH_BYTES, Confirmation, Heartbeat
from tailrace.service.cluster.prefill_worker import _HEARTBEAT_SECONDS
from tailrace.service.cluster.rpc import RpcResponse
from tests.support.clocks import skip_waits
from tests.support.clusters import (
    TEXT,
    TRANSCEIVERS,
    answer,
    assert_no_leak,
    essence,
    reading,
    router,
    states,
    together,
    transfers,
    watching,
    worker,
)
from tests.support.faults import FAULTY, arm, counting_heartbeats, disarm, impatient
from tests.support.servers import wait_for

LIMIT = 2
NUMBERS = itertools.count()
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "pattern": "^[a-z]{30}$"} for name in ("a", "b", "c")},
    "required": ["a", "b", "c"],
    "additionalProperties": False,
}


def fresh(**fields):
    return {"prompt": f"{next(NUMBERS)} {TEXT}", "seed": 3, "max_tokens": 30, **fields}


def workers(model, transceiver, *roles):
    flags = "--kv-transceiver", transceiver, "--kv-transfer-timeout", str(LIMIT), "--graphs", "off"
    return together(*(worker(model, role, *flags, program=FAULTY) for role in roles))


@pytest.fixture(scope="module", params=TRANSCEIVERS)
def transceiver(request):
    return request.param


@pytest.fixture(scope="module")
def shared_workers(tiny, transceiver):
    with workers(tiny(), transceiver, "prefill", "decode") as started:
        yield started


@pytest.fixture
def pair(shared_workers):
    """A prefill and a decode worker that outlive the test, after which their faults are undone."""
    yield shared_workers
    for process in shared_workers:
        for function in ("launch", "pack", "unpack"):
            disarm(process, function)
        process.process.send_signal(signal.SIGCONT)
    assert_no_leak(*shared_workers)


def test_a_request_outlives_its_prefill_workers(tiny, transceiver, pair):
    """The first dies in the prompt, the second between two blocks, and the third delivers."""
    prefill, decode = pair
    with workers(tiny(), transceiver, "prefill", "prefill") as doomed:
        with router([*doomed, prefill], [decode]) as gateway:
            arm(doomed[0], "launch", "SIGKILL")
            arm(doomed[1], "pack", "SIGKILL", after=2)
            before, body = transfers(decode), fresh(logprobs=2, stream=True)
            assert answer(gateway, body) == answer(prefill, body)
            assert [process.process.wait(60) for process in doomed] == [-signal.SIGKILL] * 2
            after = transfers(decode)
            assert [after[kind] - before[kind] for kind in ("failed", "finished")] == [2, 1]
            wait_for(lambda: states(gateway) == ["unreachable"] * 2 + ["ready"] * 2)
        # With no prefill worker left, the decode worker computes the prompt.
        with router(doomed, [decode]) as gateway:
            assert answer(gateway, body := fresh()) == answer(prefill, body)
    assert "Never arrived: blocks 2 to 7; the confirmation. Cause:" in decode.log.read_text()


def test_requests_outlive_their_decode_workers(tiny, transceiver, pair):
    """The first dies within a transfer, and the second in the middle of every kind of reply."""
    prefill, decode = pair
    long = {"max_tokens": 150, "min_tokens": 120, "stream": True}
    long |= {"stream_options": {"include_usage": True}}
    chat = [{"role": "user", "content": TEXT}]
    function = {"name": "f", "parameters": SCHEMA}
    seeded = [
        fresh(n=2, echo=True, logprobs=2, frequency_penalty=1.0, repetition_penalty=1.3, **long),
        fresh(**long | {"stream": False}, logprobs=1),
        fresh(**long | {"min_tokens": 0}, regex="(é日){16}END.+", stop=["é日" * 15 + "END"]),
        {"messages": chat, "seed": 5, **long, "min_tokens": 0, "max_tokens": 250}
        | {"tools": [{"type": "function", "function": function}]}
        | {"tool_choice": {"type": "function", "function": {"name": "f"}}},
    ]
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    unseeded = {"messages": chat, "response_format": form, "max_tokens": 250, "stream": True}
    with workers(tiny(), transceiver, "decode", "decode") as doomed:
        with router([prefill], [doomed[0], decode]) as gateway:
            arm(doomed[0], "unpack", "SIGKILL", after=2)
            assert answer(gateway, body := fresh()) == answer(prefill, body)
            assert doomed[0].process.wait(60) == -signal.SIGKILL

        decode.process.send_signal(signal.SIGSTOP)  # So that all go to the other one.
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(5) as pool:
            stack.callback(decode.process.send_signal, signal.SIGCONT)
            launch = router([prefill], [doomed[1], decode], program=watching(decode))
            gateway = stack.enter_context(launch)
            held = arm(doomed[1], "launch", "hold", after=25, requests=6)
            replies = [pool.submit(answer, gateway, body) for body in (*seeded, unseeded)]
            wait_for(held)
            assert doomed[1].runtime()["requests"]["running"] == 6
            wait_for(lambda: not transfers(doomed[1])["open"])
            doomed[1].process.kill()
            assert doomed[1].process.wait(60) == -signal.SIGKILL
            decode.process.send_signal(signal.SIGCONT)
            *resumed, (choices, rest) = (reply.result() for reply in replies)
            sent = re.findall(r"lost its worker .* tokens=(\d+)", gateway.log.read_text())
            assert sorted(int(count) > 9 for count in sent) == [False, *[True] * 4]  # One is whole.
            assert gateway.runtime()["requests"]["finished"] == 5
    assert resumed == [answer(prefill, body) for body in seeded]
    text = "".join(choice["delta"].get("content", "") for choice, _ in choices[0])
    jsonschema.validate(json.loads(text), SCHEMA)
    assert (choices[0][-1][0]["finish_reason"], rest) == ("stop", ["[DONE]"])


def test_a_stream_leaves_a_silent_worker_which_is_then_taken_back(tiny, transceiver, pair):
    prefill, decode = pair
    with (
        workers(tiny(), transceiver, "decode") as (other,),
        router([prefill], [other, decode], program=watching(other)) as gateway,
    ):
        arm(other, "launch", "SIGSTOP", after=10)
        assert answer(gateway, body := fresh(stream=True, ignore_eos=True)) == answer(prefill, body)
        assert states(gateway) == ["ready", "silent", "ready"]
        other.process.send_signal(signal.SIGCONT)
        wait_for(lambda: states(gateway) == ["ready"] * 3)
        assert_no_leak(other)

        # It drains, and what it can't finish in time moves on.
        arm(other, "launch", "hold", after=10)
        with reading(gateway, body := fresh(max_tokens=100, ignore_eos=True)) as stream:
            first = next(stream)
            assert other.runtime()["requests"]["running"] == 1
            other.process.terminate()
            wait_for(lambda: states(gateway)[1] == "draining")
            other.process.terminate()
            assert essence([first, *stream]) == answer(prefill, body | {"stream": True})
        disarm(other, "launch")
        assert other.process.wait(60) == 0
        assert gateway.log.read_text().count("a request lost its worker") == 2


@pytest.mark.parametrize(
    ("function", "after", "missing", "verdict"),
    [
        ("launch", 0, "blocks 0 to 7", "nothing arrived (dead transport)"),
        ("pack", 3, "blocks 3 to 7", "some arrived (partial)"),
    ],
)
def test_a_timeout_names_the_request_the_peer_and_the_blocks(
    transceiver, pair, function, after, missing, verdict
):
    prefill, decode = pair
    with router([prefill], [decode]) as gateway, impatient(decode):
        arm(prefill, function, "SIGSTOP", after)
        try:
            reply = gateway.http.post("/v1/completions", json=(body := fresh()))
        finally:
            prefill.process.send_signal(signal.SIGCONT)
    assert essence([reply.json()]) == answer(prefill, body)
    form = (
        r"Tailrace timeout \(transfer\): tailrace/service/cluster/\w+\.py:\d+ waited (\d+\.\d) s "
        + re.escape(f"(limit {LIMIT} s) on request {reply.json()['id']}/0, peer {prefill.url}, ")
        + re.escape(f"transceiver {transceiver}. Never arrived: {missing}; the confirmation. ")
        + re.escape(f"Verdict: {verdict}.")
    )
    assert float(wait_for(lambda: re.search(form, decode.log.read_text()))[1]) >= LIMIT


def test_a_lease_expires_and_its_blocks_are_never_decoded(pair):
    prefill, decode = pair
    with router([prefill], [decode]) as gateway, impatient(prefill), ThreadPoolExecutor(1) as pool:
        arm(decode, "unpack", "SIGSTOP", after=7)  # With the last block in hand.
        before, expired = decode.runtime(), transfers(prefill)["failed"] + 1
        reply = pool.submit(answer, gateway, body := fresh())
        try:
            wait_for(lambda: transfers(prefill)["failed"] == expired)
            assert_no_leak(prefill)
        finally:
            decode.process.send_signal(signal.SIGCONT)
        assert reply.result() == answer(prefill, body)
    assert decode.runtime()["tokens"]["prompt"] - before["tokens"]["prompt"] > 225
    assert "the lease expired" in prefill.log.read_text()


def test_a_prompt_may_take_longer_than_the_timeout(pair):
    prefill, decode = pair
    with router([prefill], [decode]) as gateway, ThreadPoolExecutor(1) as pool:
        finished, held = transfers(decode)["finished"], arm(prefill, "launch", "hold")
        with impatient(decode), counting_heartbeats(decode) as heartbeats:
            reply = pool.submit(answer, gateway, fresh())
            wait_for(held)
            time.sleep(LIMIT + 0.5)
            wait_for(lambda: heartbeats() >= 4)
        disarm(prefill, "launch")
        reply.result()
    assert transfers(decode)["finished"] == finished + 1


async def test_each_heartbeat_starts_the_timeout_again(monkeypatch):
    skip_waits(monkeypatch)
    loop, stream = asyncio.get_running_loop(), asyncio.StreamReader()
    beats = int(10 * LIMIT / _HEARTBEAT_SECONDS)
    for number, frame in enumerate([*[Heartbeat()] * beats, Confirmation()], 1):
        data = msgspec.msgpack.encode(frame)
        framed = len(data).to_bytes(LENGTH_BYTES, "little") + data
        loop.call_later(number * _HEARTBEAT_SECONDS, stream.feed_data, framed)
    response = RpcResponse(stream, LIMIT)
    assert await response.next(Confirmation) == Confirmation()
    silent_since = loop.time()
    with pytest.raises(TimeoutError):
        await response.next(Confirmation)
    assert loop.time() - silent_since == pytest.approx(LIMIT, abs=0.01)


@pytest.mark.parametrize("function", ["launch", "pack"])
def test_a_client_that_leaves_frees_both_sides(pair, function):
    prefill, decode = pair
    with router([prefill], [decode]) as gateway:
        cancelled = [transfers(process)["cancelled"] + 1 for process in pair]
        entered = arm(prefill, function, "hold")
        with gateway.connect("/v1/completions", fresh(prompt=function * 1000)):
            wait_for(entered)
        wait_for(lambda: transfers(decode)["cancelled"] == cancelled[1])
        if function == "pack":  # A cancellation waits for the copy that is under way.
            disarm(prefill, function)
        wait_for(lambda: [transfers(process)["cancelled"] for process in pair] == cancelled)
        disarm(prefill, function)
        wait_for(lambda: gateway.runtime()["requests"]["cancelled"] == 1)
        assert [each["load"] for each in gateway.runtime()["cluster"]["workers"]] == [0, 0]
        assert answer(gateway, body := fresh()) == answer(prefill, body)
