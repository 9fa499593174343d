"""Whichever process dies or sticks, open requests fail by name and no process is left."""

import contextlib
import signal
import subprocess

import psutil
import pytest

from tests.support.clusters import reading
from tests.support.faults import FAULTY, arm, disarm
from tests.support.processes import (
    FLAGS,
    engine_of,
    front_ends_of,
    program,
    serving_apart,
    stopped,
    through,
)
from tests.support.ranks import assert_gone
from tests.support.servers import wait_for

TEXT = "/v1/completions"
BODY = {"prompt": [5], "max_tokens": 30, "ignore_eos": True}
KILLED = "was ended by signal 9 (Killed)"


@contextlib.contextmanager
def held_streams(tiny, *flags):
    """Yields a server, its processes with the engine last, and a stream through each front end."""
    flags = "--api-workers=2", "--max-num-seqs=2", "--graphs=off", "--drain-timeout=600", *flags
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serving_apart(tiny(), *flags, program=FAULTY))
        clients = [stack.enter_context(through(server, number)) for number in (0, 1)]
        held = arm(server, "launch", "hold")
        streams = [stack.enter_context(reading(client, BODY)) for client in clients]
        wait_for(held)
        yield server, [*front_ends_of(server), engine_of(server)], streams


def errors(streams):
    return [list(stream)[-1]["error"]["message"] for stream in streams]


def assert_ends(server, processes, error):
    assert server.process.wait(60) == 1
    assert_gone(processes, 0)
    assert server.log.read_text().endswith(f"Error: {error}\n")


def test_a_killed_engine_fails_every_request_by_name(tiny):
    with held_streams(tiny) as (server, processes, streams):
        processes[-1].kill()
        assert errors(streams) == [f"the engine's process {KILLED}"] * 2
        assert_ends(server, processes, f"the engine's process {KILLED}")


def test_a_killed_front_end_lets_the_others_requests_finish(tiny):
    with held_streams(tiny) as (server, processes, streams):
        processes[1].kill()
        wait_for(lambda: "draining" in server.log.read_text())
        disarm(server, "launch")
        assert len(list(streams[0])) == 31
        assert_ends(server, processes, f"front end 1 {KILLED}")


def test_a_killed_command_takes_even_stopped_children_with_it(tiny):
    with held_streams(tiny) as (server, processes, _), stopped(*processes[1:]):
        server.process.kill()
        assert_gone(processes)


def test_a_second_signal_ends_every_front_ends_streams_with_an_error(tiny):
    with held_streams(tiny) as (server, processes, streams):
        for _ in range(2):
            server.process.send_signal(signal.SIGINT)
            wait_for(lambda: "draining" in server.log.read_text())
        assert errors(streams) == ["the server is shutting down"] * 2
        disarm(server, "launch")
        assert server.process.wait(60) == 0
        assert_gone(processes, 0)


def test_a_stuck_engine_fails_its_requests_and_its_health_until_it_goes_on(tiny):
    def unhealthy(cause):
        wait_for(lambda: cause in server.http.get("/health").text)
        refused = server.http.post(TEXT, json=BODY)
        assert (refused.status_code, cause in refused.text) == (503, True)

    def recovers():
        wait_for(lambda: server.http.post(TEXT, json=BODY).status_code == 200)
        wait_for(lambda: server.http.get("/health").status_code == 200)

    flags = "--stall-timeout=1", "--max-num-seqs=2", "--graphs=off"
    with serving_apart(tiny(), *flags, program=FAULTY) as server:
        arm(server, "launch", "hold")
        assert "(--stall-timeout is 1)" in server.http.post(TEXT, json=BODY).text
        unhealthy("has finished no step")
        disarm(server, "launch")
        recovers()
        with stopped(engine := engine_of(server)):
            assert "the engine's process has been silent" in server.http.post(TEXT, json=BODY).text
            unhealthy("has been silent")
            assert server.http.get("/metrics").status_code == 503
        recovers()
        server.wait_until_idle()
        with stopped(engine):
            unhealthy("has been silent")
            server.process.terminate()
            assert server.process.wait(60) == 0
            assert_gone([engine], 0)


def test_an_engine_that_cannot_go_on_fails_its_requests_and_exits_1(tiny):
    code = """
from tailrace.engine.runner.runner import Runner
def launch(*_):
    raise RuntimeError("the device fell off")
Runner.launch = launch
"""
    with serving_apart(tiny(), "--graphs=off", program=program(code)) as server:
        engine = engine_of(server)
        assert "fell off" in server.http.post(TEXT, json=BODY).text
        assert_ends(server, [engine], "the engine failed: the device fell off")


HELD_IN_LOADING = """
import time
from tailrace.service.generation import model
model.load = lambda *_: time.sleep(600)
"""


@pytest.mark.parametrize("fault", ["setting", "killed", "signal"])
def test_a_start_that_fails_or_is_stopped_says_so_once(tiny, tmp_path, fault):
    words = "serve", tiny(), "--port=0", *FLAGS, "--api-workers=2", "--max-model-len=1000000"
    command = program() if fault == "setting" else program(HELD_IN_LOADING)
    with (
        (log := tmp_path / "log").open("w") as output,
        subprocess.Popen([*command, *words], stdout=output, stderr=output) as process,
    ):
        try:
            if fault != "setting":
                wait_for(lambda: "loading the tokenizer" in log.read_text())
                parent = psutil.Process(process.pid)
                wait_for(lambda: len(parent.children()) == 2)
                children = parent.children()
                [engine] = (each for each in children if not each.net_connections("inet"))
                engine.kill() if fault == "killed" else process.terminate()
            assert process.wait(240) == (fault != "signal")
        finally:
            process.kill()
    said = [line for line in log.read_text().splitlines() if " INFO " not in line]
    if fault == "setting":
        assert said == ["Error: --max-model-len 1000000 is above the model's 16384"]
    else:
        assert_gone(children, 0)
        assert said == [f"Error: the engine's process {KILLED} while it was loading"] * (
            fault == "killed"
        )
