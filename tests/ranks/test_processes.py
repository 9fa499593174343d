"""A server with its own worker processes: replies, faults, spans and shutdown."""

import contextlib
import os
import signal
import subprocess

import httpx
import psutil
import pytest

from tailrace import Engine, StartupError
from tailrace.kernels.cpu.products import Products
from tests.support.apps import hosting
from tests.support.collectors import attributes
from tests.support.drafts import always_draft
from tests.support.packages import refusal, run
from tests.support.ranks import (
    BY_MESSAGES,
    PATIENT_EXIT,
    assert_gone,
    logged,
    patient_until_fault,
    with_fault,
)
from tests.support.servers import PATIENT_FLUSH, TAILRACE, at_startup, events, serving, wait_for

LIMIT = 3
STEP = "engine.parallel.lockstep._Rank._step"
SMALL = "--max-num-seqs", "2"
TIMED = *SMALL, "--rank-timeout", str(LIMIT)  # With `patient_until_fault`.
UNTIMED = *SMALL, "--rank-timeout", "3600"  # Longer than a test may run.
ASKED = {"prompt": "The quick brown fox", "max_tokens": 16, "ignore_eos": True, "temperature": 0}
# int8 rounds in groups that follow a matrix's width. Its noise can swap experts.
WITHOUT_INT8 = """
from tailrace.kernels.cpu.products import Products
Products.pack = lambda *given, pack=Products.pack, **more: pack(*given, **more | {"int8": False})
"""


def workers_of(server):
    return [psutil.Process(rank["pid"]) for rank in server.runtime()["ranks"][1:]]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("case", "flag"),
    [
        ("dense", "tensor"),
        ("experts", "expert"),
        ("package", "tensor"),
        ("package", "expert"),
        ("mtp", "tensor expert"),
    ],
)
def test_ranks_match_one_rank(tiny, packed, trained, monkeypatch, tmp_path, case, flag, size):
    model = {"dense": tiny(), "mtp": trained}.get(case) or tiny("granitemoe")
    model, settings = packed(model) if case == "package" else model, {"max_num_seqs": 2}
    if (case, flag) == ("package", "tensor"):
        settings["package_activations"] = "a16"
        monkeypatch.setenv("PYTHONPATH", at_startup(tmp_path, WITHOUT_INT8)["PYTHONPATH"])
        monkeypatch.setattr(Products, "pack", Products.pack)  # So that it is restored.
        exec(WITHOUT_INT8, {})

    def logprobs(server):
        body = ASKED | {"echo": True, "logprobs": 1}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]

    with hosting(model, **settings) as (_, server):
        expected = logprobs(server)
    settings |= {f"{kind}_parallel": size for kind in flag.split()}
    with hosting(model, speculate="mtp" if case == "mtp" else "off", **settings) as (state, server):
        if case == "mtp":
            always_draft(state.model.engine.scheduler)
        ours, workers = logprobs(server), workers_of(server)
        assert len({worker.pid for worker in workers} - {os.getpid()}) == size - 1
        assert case != "mtp" or server.runtime()["tokens"]["accepted"] > 3
    assert ours["tokens"] == expected["tokens"]
    assert ours["token_logprobs"][1:] == pytest.approx(expected["token_logprobs"][1:], abs=0.004)
    assert not any(worker.is_running() for worker in workers)


def test_once_the_group_has_ended_health_and_requests_fail_with_its_error(tiny):
    with hosting(tiny(), tensor_parallel=2, max_num_seqs=1) as (state, server):
        assert server.http.get("/health").status_code == 200
        workers_of(server)[0].kill()
        wait_for(lambda: state.model.engine_client.error)
        for reply in server.http.get("/health"), server.http.post("/v1/completions", json=ASKED):
            assert reply.status_code == 503
            assert "Tailrace connection closed (step):" in reply.text


def assert_it_ends(server, workers):
    with contextlib.suppress(httpx.TransportError):  # It may have stopped listening.
        assert server.http.get("/health").status_code == 503
    assert server.process.wait(60) == 1
    assert_gone(workers, 0.1)


@pytest.mark.parametrize(
    ("flags", "function", "when", "operation", "details"),
    [
        (
            ["--tensor-parallel", "2"],
            "engine.parallel.group.Group.all_reduce",
            "(self.position.step, self.position.layer) == (2, 1)",
            "all-reduce",
            "step 2, layer 1, with 0 local experts. Never arrived: the total; rank 1. "
            "Verdict: nothing arrived (dead transport).",
        ),
        (
            ["--expert-parallel", "3"],
            "engine.parallel.experts.Dispatcher._announce",
            "self._group.position.layer == 1",
            "dispatch",
            "step 0, layer 1, with 3 local experts. Never arrived: the total; rank 2; "
            "local experts 0, 1, 2. Verdict: some arrived (partial).",
        ),
        (
            ["--expert-parallel", "2"],
            "engine.parallel.layers.Dispatched._mix",
            "True",
            "combine",
            "step 0, layer 0, with 4 local experts. Never arrived: the total; rank 1. ",
        ),
        (
            ["--tensor-parallel", "2"],
            STEP,
            "given[0].number == 2",
            "all-reduce",
            "step 2, layer none, with 0 local experts. Never arrived: the total; rank 1. "
            "Verdict: nothing arrived (dead transport).",
        ),
    ],
    ids=["all-reduce", "dispatch", "combine", "in a graph"],
)
def test_a_rank_that_stops_in_a_step_is_named(
    tiny, tmp_path, collector, flags, function, when, operation, details
):
    patient = PATIENT_FLUSH + patient_until_fault(tmp_path, function, when)
    patient += BY_MESSAGES * (function != STEP)
    env = with_fault(tmp_path, last := int(flags[1]) - 1, function, when=when, also=patient)
    with serving(tiny("granitemoe"), *flags, *TIMED, env=env) as server:
        workers = workers_of(server)
        reply = server.http.post("/v1/completions", json=ASKED | {"stream": True})
        assert_it_ends(server, workers)
        message, log = (
            events(reply)[-1]["error"]["message"]
            if reply.is_success
            else reply.json()["error"]["message"],
            server.log.read_text(),
        )
    assert message.startswith(f"Tailrace timeout ({operation}): tailrace/engine/parallel/")
    assert f"(limit {LIMIT} s) on rank 0, {details}" in message
    assert f'ERROR {message} operation="{operation}"' in log
    sigterm = log.index(f"rank {last} has not exited, and gets SIGTERM")
    assert log.index(message) < sigterm < log.index("gets SIGKILL")
    (span,) = [span for span in collector.named("worker.dispatch") if span.status.message]
    facts = attributes(span)
    assert (span.status.message, facts["tailrace.wait.operation"]) == (message, operation)
    assert [value.int_value for value in facts["tailrace.wait.missing_ranks"].values] == [last]
    assert len(collector.children(span)) == last, "each rank that lived tells its own side"


@pytest.mark.parametrize(
    ("number", "flags", "start", "details"),
    [
        (
            signal.SIGSTOP,
            TIMED,
            rf"Tailrace timeout \(step\):.*\(limit {LIMIT} s\)",
            "Never arrived: the total; rank 1.",
        ),
        (
            signal.SIGKILL,
            UNTIMED,
            r"Tailrace connection closed \(step\):",
            "does not show which rank",
        ),
    ],
    ids=["stopped", "killed"],
)
def test_a_rank_is_missed_even_while_idle(tiny, tmp_path, number, flags, start, details):
    heartbeat, armed = "engine.parallel.commands.CommandChannel.broadcast", tmp_path / "armed"
    patient = patient_until_fault(tmp_path, heartbeat, f"os.path.exists('{armed}')")
    env = at_startup(tmp_path, patient)
    with serving(tiny(), "--tensor-parallel", "2", *flags, env=env) as server:
        (worker,) = workers_of(server)
        armed.touch()
        wait_for((tmp_path / "held").exists)
        worker.send_signal(number)
        (tmp_path / "fault").touch()
        assert details in logged(server.log, start)[1]
        assert_it_ends(server, [worker])
        assert "rank 1 was ended by signal 9" in server.log.read_text()


def test_a_rank_that_is_killed_in_a_step_is_not_blamed_for_the_close(tiny, tmp_path):
    env = with_fault(tmp_path, 2, STEP, "SIGKILL", also=PATIENT_EXIT)
    with serving(tiny(), "--tensor-parallel", "3", *UNTIMED, env=env) as server:
        workers = workers_of(server)
        message = server.http.post("/v1/completions", json=ASKED).json()["error"]["message"]
        assert_it_ends(server, workers)
        assert "gets SIG" not in server.log.read_text(), "rank 1 should have ended by itself"
    assert message.startswith("Tailrace connection closed (all-reduce):")
    assert "does not show which rank is at fault" in message


@pytest.mark.parametrize("signalled", ["server", "worker"])
def test_after_sigterm_the_last_spans_of_every_rank_arrive(tiny, tmp_path, collector, signalled):
    env = at_startup(tmp_path, PATIENT_EXIT)
    env["OTEL_BSP_SCHEDULE_DELAY"] = "600000"  # So that only a flush sends them.
    flags = "--expert-parallel", "2", "--trace-detail", "step", "--max-num-seqs", "2"
    with serving(tiny("granitemoe"), *flags, env=env) as server:
        (worker,) = workers_of(server)
        with server.http.stream("POST", "/v1/completions", json=ASKED | {"stream": True}) as reply:
            (worker if signalled == "worker" else server.process).terminate()
            reply.read()
        assert events(reply)[-1] == "[DONE]"
        assert server.process.wait(60) == 0
        assert "WARNING" not in server.log.read_text()
        assert_gone([worker], 0.1)

    steps = collector.named("engine.step")
    assert len(steps) == ASKED["max_tokens"]
    for step in steps:
        (dispatch,) = collector.children(step)
        executions = sorted(
            collector.children(dispatch), key=lambda s: attributes(s)["tailrace.rank"]
        )
        assert [(span.name, span.trace_id) for span in executions] == [
            ("worker.execute", step.trace_id)
        ] * 2
        routed = 0
        for execution, experts in zip(executions, (4, 3), strict=True):
            below = collector.children(execution)
            assert [span.name for span in below] == ["expert.dispatch", "expert.combine"] * 2
            counts = attributes(below[0])["tailrace.tokens_per_expert"].values
            assert len(counts) == experts
            routed += sum(count.int_value for count in counts)
        own = attributes(step)
        assert routed == 3 * (
            own["tailrace.step.prompt_tokens"] + own["tailrace.step.decode_tokens"]
        )


def test_a_step_that_waits_for_a_rank_does_not_hold_up_the_stop(tiny, tmp_path):
    no_wait = "import tailrace.service.ranks.processes as p; p._FLUSH_SECONDS = 0"
    env = with_fault(tmp_path, 1, STEP, also=no_wait)
    flags = "--tensor-parallel", "2", "--drain-timeout", "0", *UNTIMED
    with serving(tiny(), *flags, env=env) as server:
        workers = workers_of(server)
        with server.connect("/v1/completions", ASKED):
            wait_for((tmp_path / "fault").exists)
            server.process.terminate()
            assert server.process.wait(60) == 0
        assert_gone(workers, 0.1)
        assert "so the ranks can't be asked to stop" in server.log.read_text()
        assert "ERROR" not in server.log.read_text()


@pytest.mark.parametrize(
    "function", ["parallel.group.Group.__init__", "loading.weights.WeightLoader.load"]
)
def test_a_worker_that_dies_at_the_start_is_named(tiny, tmp_path, function):
    env = os.environ | with_fault(tmp_path, 1, f"engine.{function}", "SIGKILL")
    command = [TAILRACE, "serve", tiny(), "--port", "0", "--tensor-parallel", "2"]
    command += ["--log-level", "warning"]  # Leaves out the lines about start-up progress.
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    message = "Error: rank 1 was ended by signal 9 (Killed) before it was ready\n"
    assert (done.returncode, done.stderr) == (1, message)


@pytest.mark.parametrize("moment", ["loading", "serving", "stopped"])
def test_workers_exit_when_their_parent_is_killed(tiny, tmp_path, moment):
    command = [TAILRACE, "serve", tiny(), "--port", "0", "--tensor-parallel", "2", *UNTIMED]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as parent:
        try:
            workers = wait_for(psutil.Process(parent.pid).children)
            assert moment == "loading" or b"ready" in parent.stdout.readline()
            if moment == "stopped":
                workers[0].suspend()
                wait_for(lambda: workers[0].status() == psutil.STATUS_STOPPED)
        finally:
            parent.kill()
    assert_gone(workers)


def test_on_one_host_the_ranks_listen_only_on_loopback(tiny):
    with serving(tiny(), "--tensor-parallel", "2", *SMALL) as server:
        ranks = [psutil.Process(server.process.pid), *workers_of(server)]
        assert {c.laddr.ip for rank in ranks for c in rank.net_connections()} == {"127.0.0.1"}


def test_a_start_that_fails_says_why_and_leaves_no_worker(tiny):
    before = psutil.Process().children()
    with pytest.raises(StartupError, match="has no experts"):
        Engine(tiny(), expert_parallel=2)
    assert psutil.Process().children() == before


def test_flags_that_cannot_work_are_refused(tiny):
    flags = "--tensor-parallel", "2", "--expert-parallel", "4"
    assert "they divide the same ranks, so they must be equal" in refusal("doctor", tiny(), *flags)
    assert (
        "only 6 attention heads"
        in run("doctor", tiny(), "--tensor-parallel", "7", "--port", "0").stdout
    )
    env = os.environ | {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run([TAILRACE, "serve", tiny(), *flags[:2]], env=env, capture_output=True)
    assert b"torchrun started 3 processes, but the model is divided among 2" in done.stderr
