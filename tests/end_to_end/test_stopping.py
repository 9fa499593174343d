"""Signals and failures, against real processes."""

import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.collectors import attributes
from tests.support.faults import FAULTY, arm, disarm
from tests.support.servers import PATIENT_FLUSH, at_startup, serving, wait_for

FLAGS = ("--max-num-seqs", "1", "--served-model-name", "tiny")


def start(server, length, n=1):
    return server.openai.completions.create(
        model="tiny",
        prompt=[5],
        max_tokens=length,
        n=n,
        stream=True,
        extra_body={"ignore_eos": True},
    )


def test_sigterm_drains_unready_but_live_then_flushes_spans_and_exits_0(tiny, tmp_path, collector):
    flags = (*FLAGS, "--drain-timeout", "600", "--log-format", "json")
    with serving(tiny(), *flags, program=FAULTY, env=at_startup(tmp_path, PATIENT_FLUSH)) as server:
        arm(server, "launch", "hold")
        blocker, stream = start(server, 16000, n=128), start(server, 300)
        server.process.terminate()
        wait_for(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.get("/health").status_code == 200
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        blocker.close()
        wait_for(lambda: "request cancelled" in server.log.read_text())
        disarm(server, "launch")
        assert len(list(stream)) == 300
        assert server.process.wait(60) == 0
        events = [json.loads(line)["message"] for line in server.log.read_text().splitlines()]
    assert "ready at" in events[-5]
    assert events[-4:] == ["draining", "request rejected", "request cancelled", "request finished"]
    outcomes = [attributes(span)["tailrace.outcome"] for span in collector.requests]
    assert outcomes == ["cancelled", "finished", "rejected"]


@pytest.mark.parametrize(("seconds", "signals"), [("0.5", 1), ("600", 2)])
def test_the_deadline_or_a_second_signal_ends_streams_with_an_error(tiny, seconds, signals):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as pool:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        with serving(tiny(), *FLAGS, "--drain-timeout", seconds, env=env) as server:
            reading = pool.submit(list, start(server, 16000, n=128))
            for _ in range(signals):
                server.process.send_signal(signal.SIGINT)
                wait_for(lambda: "draining" in server.log.read_text())
            with pytest.raises(openai.APIError, match="the server is shutting down"):
                reading.result()
            assert server.process.wait(60) == 0  # Though its collector never answers.
            assert "Traceback" not in server.log.read_text()


def test_an_engine_that_cannot_go_on_fails_its_requests_and_exits_1(tiny):
    code = """
from tailrace.engine.runner.runner import Runner
from tailrace.service.cli.main import main
def launch(*_):
    raise RuntimeError("the device fell off")
Runner.launch = launch
main()
"""
    with serving(tiny(), *FLAGS, program=(sys.executable, "-c", code)) as server:
        with pytest.raises(openai.APIError, match="fell off"):
            list(start(server, 5))
        assert server.process.wait(60) == 1
        assert server.log.read_text().endswith("Error: the engine failed: the device fell off\n")


def test_a_server_that_has_imported_triton_logs_nothing_after_it_drains(tiny):
    """A GPU imports it, and so does a vision model on any device."""
    code = "import triton; from tailrace.service.cli.main import main; main()"
    with serving(tiny(), *FLAGS, program=(sys.executable, "-c", code)) as server:
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "draining" in server.log.read_text().splitlines()[-1]
