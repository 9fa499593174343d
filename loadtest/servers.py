"""Starts a server on loopback for the length of a benchmark."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from loadtest.client import get

TAILRACE = Path(sys.executable).with_name("tailrace")
_START_SECONDS = 300


@dataclass(frozen=True)
class Server:
    """A running server process, and how long it took to become ready."""

    pid: int
    port: int
    ready_seconds: float


def tailrace(model: str, *flags: str) -> list[str]:
    return [str(TAILRACE), "serve", model, *flags]


def resident(pid: int) -> int:
    """Bytes of anonymous memory, which leaves out mapped libraries and files."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"RssAnon:\s*(\d+) kB", status)[0]) * 1024


def _answers(port: int, probe: str) -> bool:
    try:
        get(port, probe)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def running(
    command: list[str], probe: str = "/ready", variables: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Adds --host and --port to the command, and waits until `probe` answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    started, ready = time.perf_counter(), False
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env={**os.environ, **(variables or {})}
        )
        try:
            while not _answers(port, probe):
                if process.poll() is not None or time.perf_counter() - started > _START_SECONDS:
                    raise RuntimeError(f"{command[0]} did not become ready")
                time.sleep(0.02)
            ready = True
            yield Server(process.pid, port, time.perf_counter() - started)
        finally:
            if process.poll() or not ready:
                log.seek(0)
                print(log.read().decode(errors="replace")[-2000:], file=sys.stderr)
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
