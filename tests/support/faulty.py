"""Runs `tailrace` with faults that a test orders through files in the working folder.

`tests.support.faults` writes the files. A transfer buffer holds one block, so that a fault can
strike between any two blocks.
"""

import itertools
import os
import signal
import time
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

from tailrace.engine.core import EngineCore
from tailrace.engine.runner.runner import Runner
from tailrace.engine.transfer import buffers
from tailrace.service.cli.main import main
from tailrace.service.cluster import pairing, rpc
from tailrace.service.cluster.kv_receiver import PrefillPeers
from tailrace.service.cluster.messages import Heartbeat
from tailrace.service.cluster.role import Role
from tailrace.service.structured import grammars

counts, returned = defaultdict(itertools.count), Counter()


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def count_returns(owner, name, weight=lambda given: 1):
    right = getattr(owner, name)

    def counted(*given):
        result = right(*given)
        returned[name] += weight(given) * (result is not False)
        return result

    setattr(owner, name, counted)


def trap(owner, name):
    right, path = getattr(owner, name), Path(name)

    def obey(fault):
        serial, after, action, requests = fault.split()
        call = next(counts[name, serial]) - int(after)
        if int(requests):
            wait_until(lambda: returned["submit"] >= int(requests))
            wait_until(lambda: returned["finish_transfer"] >= returned["fetch"])
        if call >= 0:
            Path(f"entered-{serial}").touch()
        if action == "hold" and call >= 0:
            wait_until(lambda: path.read_text() != fault)
        elif action.startswith("SIG") and call == 0:
            os.kill(os.getpid(), getattr(signal, action))
            time.sleep(0.2)  # The signal may reach another thread first.
        elif action in ("slow", "hold"):
            time.sleep(0.01)

    def trapped(*given):
        if path.exists():
            obey(path.read_text())
        return right(*given)

    setattr(owner, name, trapped)


def receive(link, response, sinks, limit, right=pairing.Link.receive):
    """Only a NIXL read that the test expects to hang gets a short limit."""
    deaf = Path("deaf").read_text().split() if Path("deaf").exists() else []
    hangs = link.transceiver.name == "nixl" and link.peer.url in deaf
    return right(link, response, sinks, 0.5 if hangs else limit)


def call(client, url, message, limit, right=rpc.RpcClient.call):
    return right(client, url, message, 120 if Path("heartbeats").exists() else limit)


def decode_frame(data, right=rpc._FRAMES.decode):
    if isinstance(frame := right(data), Heartbeat) and Path("heartbeats").exists():
        Path(f"heartbeat-{next(counts['heartbeats'])}").touch()
    return frame


# --kv-transfer-timeout applies only while a test asks for it, so healthy work need not beat it.
Role.limit = property(
    lambda role: role.given_limit if Path("impatient").exists() else 120,
    lambda role, limit: setattr(role, "given_limit", limit),
)
grammars._PATIENCE_SECONDS = 60  # A constrained request is in every step.
pairing._RETRIAL_SECONDS, pairing._TRIAL_SECONDS = 2, 120
pairing.Link.receive, rpc.RpcClient.call = receive, call
rpc._FRAMES = SimpleNamespace(decode=decode_frame)
buffers._BUFFER_BYTES["cpu"] = 1
count_returns(EngineCore, "submit", lambda given: len(given) - 1)
count_returns(EngineCore, "finish_transfer")
count_returns(PrefillPeers, "fetch")
trap(Runner, "launch")
trap(buffers.TransferBuffers, "pack")
trap(buffers.TransferBuffers, "unpack")
main()
