"""Two network namespaces as two hosts, started by torchrun."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest

from tailrace.engine.loading.checkpoint import Checkpoint
from tests.support.apps import hosting
from tests.support.ranks import assert_gone, logged
from tests.support.requirements import unavailable
from tests.support.servers import wait_for

LIMIT = 10  # The ranks' timeout, which a slow step on a busy machine must not reach.
CHAT = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 12, "temperature": 0}
POST = """
import sys, httpx
print(httpx.post("http://127.0.0.1:8000/v1/chat/completions", content=sys.argv[1], timeout=120,
    trust_env=False).text)
"""
AWAIT_TOKENS = """
import time, httpx
with httpx.Client(base_url="http://127.0.0.1:8000", timeout=120, trust_env=False) as client:
    while client.get("/v1/runtime").json()["tokens"]["generated"] < 10:
        time.sleep(0.01)
"""


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Joined to each other, and to nothing else."""
    names = [f"tailrace-{os.getpid()}-{host}" for host in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or subprocess.call(["ip", "netns", "add", name]):
                unavailable("network namespaces need root and iproute2")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for host, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{host}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


@contextlib.contextmanager
def launched(hosts, folder, model, *flags):
    """Yields each host's torchrun, its log, and all the processes."""
    agents, logs = [], [folder / host for host in hosts]
    for node, (host, log) in enumerate(zip(hosts, logs, strict=True)):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr 10.77.0.1"
        command = ["ip", "netns", "exec", host, sys.executable, *torchrun.split()]
        command += [
            "-m",
            "tailrace",
            "serve",
            model,
            "--max-num-seqs",
            "2",
            "--threads",
            "1",
            *flags,
        ]
        with log.open("w") as output:
            agents.append(subprocess.Popen(command, stdout=output, stderr=output, cwd=folder))

    def ready():
        assert all(agent.poll() is None for agent in agents), [log.read_text() for log in logs]
        return "ready at" in logs[0].read_text()

    def family():
        alive = [psutil.Process(agent.pid) for agent in agents if agent.poll() is None]
        return alive + [child for agent in alive for child in agent.children(recursive=True)]

    try:
        wait_for(ready, 240)
        yield agents, logs, family()
    finally:
        for process in family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for agent in agents:
            agent.wait()


def python_on(host, code):
    return ["ip", "netns", "exec", host, sys.executable, "-c", code]


def post(host, **fields):
    command = [*python_on(host, POST), json.dumps(CHAT | fields)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_two_hosts_serve_a_chat_and_stop_together(hosts, real_model, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    own = {} if "SmolLM" in real_model else {"chat_template": str(template)}
    with hosting(real_model, max_num_seqs=2, **own) as (_, server):
        expected = server.http.post("/v1/chat/completions", json=CHAT).json()["choices"]
    folder = Checkpoint(real_model).location  # The hosts can't reach the hub.
    flags = ["--tensor-parallel", "2", *(["--chat-template", template] * bool(own))]
    with launched(hosts, tmp_path, folder, *flags) as (agents, logs, processes):
        assert json.loads(post(hosts[0]).communicate()[0])["choices"] == expected
        assert "ready at" not in logs[1].read_text()
        agents[0].terminate()
        wait_for(lambda: not any(process.is_running() for process in processes[2:]), 120)
        assert "Tailrace" not in logs[1].read_text(), "rank 1 was asked to stop, and saw no fault"


def test_a_cut_link_is_a_timeout_on_both_hosts(hosts, tiny, tmp_path):
    flags = "--expert-parallel", "2", "--rank-timeout", str(LIMIT)
    with launched(hosts, tmp_path, tiny("granitemoe"), *flags) as (agents, logs, processes):
        with post(hosts[0], max_tokens=16000, ignore_eos=True) as client:
            subprocess.run(python_on(hosts[0], AWAIT_TOKENS), check=True, timeout=120)
            ip(f"-n {hosts[1]} link set wire down")
            message = json.loads(client.communicate()[0])["error"]["message"]
        assert message.startswith("Tailrace timeout (")
        for rank, log in enumerate(logs):
            _, text = logged(log, "Tailrace timeout")
            waited, limit = map(float, re.search(r"waited (\S+) s \(limit (\S+) s", text).groups())
            assert LIMIT <= limit < LIMIT + 2  # A rank that awaits a step also allows a heartbeat.
            assert waited >= limit
            assert f"on rank {rank}," in text
            assert f"rank {1 - rank}" in text.partition("Never arrived")[2].lower()
        assert all(agent.wait(120) for agent in agents)
        assert_gone(processes, 0.1)
