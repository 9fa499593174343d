"""Runs a server under a watchdog, which probes /health and kills the server at a memory cap.

The cap is on resident memory, so it needs no root, as a cgroup would. The watchdog reads the
kernel's high-water mark, and so misses no peak between two looks.
"""

import contextlib
import multiprocessing
import os
import re
import signal
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from loadtest.client import get, verdict
from loadtest.servers import running

_CAP_BYTES = 3 * 10**9
_HEALTH_SECONDS = 0.25
_PROBE_SECONDS = 0.05
_SOFT_FILE_LIMIT = 1024  # The usual default, which the server must raise for itself.
_EXIT_SECONDS = 60


@dataclass
class _Findings:
    probes: int = 0
    failures: int = 0
    slowest: float = 0
    peak_bytes: int = 0


def _peak_bytes(pid: int) -> int:
    """Zero once the process has exited."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _watch(pid: int, port: int, pipe: Connection) -> None:
    """Runs in a process of its own, so that busy client threads don't delay the probes."""
    found = _Findings()
    while True:
        if not pipe.poll(_PROBE_SECONDS):
            started = time.perf_counter()
            try:
                get(port, "/health")
            except OSError:
                found.failures += 1
            found.probes += 1
            found.slowest = max(found.slowest, time.perf_counter() - started)
        elif pipe.recv():
            pipe.send(found)
            found = _Findings()
        found.peak_bytes = max(found.peak_bytes, peak := _peak_bytes(pid))
        if peak > _CAP_BYTES:
            print(f"the watchdog kills the server, at {peak / 1e6:.0f} MB", flush=True)
            os.kill(pid, signal.SIGKILL)


@dataclass(frozen=True)
class Watched:
    """A server under the watchdog."""

    pid: int
    port: int
    log: Path
    _pipe: Connection

    def verdict(self, line: str, met: bool) -> bool:
        """Also requires that /health and memory kept their limits since the last verdict."""
        self._pipe.send(True)
        found: _Findings = self._pipe.recv()
        line += f"; /health within {1000 * found.slowest:.0f} ms"
        line += f", and {found.failures} of {found.probes} failed" if found.failures else ""
        healthy = found.slowest < _HEALTH_SECONDS and not found.failures
        peak = max(found.peak_bytes, _peak_bytes(self.pid))
        return verdict(f"{line}; peak {peak / 1e6:.0f} MB", met and healthy and peak <= _CAP_BYTES)

    def stop(self) -> float:
        """Sends SIGTERM, and returns the seconds until the server has exited."""
        started = time.perf_counter()
        os.kill(self.pid, signal.SIGTERM)
        while _peak_bytes(self.pid) and time.perf_counter() - started < _EXIT_SECONDS:
            time.sleep(0.05)
        return time.perf_counter() - started


@contextlib.contextmanager
def watching(command: list[str]) -> Iterator[Watched]:
    print(
        f"A watchdog caps resident memory at {_CAP_BYTES / 1e6:.0f} MB, and /health must answer "
        f"within {1000 * _HEALTH_SECONDS:.0f} ms."
    )
    limited = f'ulimit -Sn {_SOFT_FILE_LIMIT} && exec "$@" 2>"$0"'
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        try:
            with running(["sh", "-c", limited, file.name, *command]) as server:
                context = multiprocessing.get_context("spawn")
                ours, theirs = context.Pipe()
                watchdog = context.Process(target=_watch, args=(server.pid, server.port, theirs))
                watchdog.start()
                try:
                    theirs.close()
                    ours.send(True)
                    ours.recv()  # The watchdog has started.
                    yield Watched(server.pid, server.port, log, ours)
                finally:
                    watchdog.kill()
                    watchdog.join()
        except Exception:
            print(log.read_text(errors="replace")[-2000:])
            raise
