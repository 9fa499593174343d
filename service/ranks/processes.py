"""The followers' processes, which are rank 0's children on one host or are started by torchrun."""

import contextlib
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from tailrace.engine.errors import StartupError
from tailrace.service.settings import SECRETS, TYPES, Settings

_log = logging.getLogger(__name__)
_FLUSH_SECONDS, _TERM_SECONDS, _KILL_SECONDS = 5, 1, 2


def on_signals(handler: Callable[[int, Any], None] | signal.Handlers) -> None:
    """Installs `handler` for the signals that ask a rank to stop."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def launched_rank(settings: Settings) -> int | None:
    """This process's rank, if torchrun has started it as one of several."""
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if settings.ranks == 1 or not (rank.isdecimal() and size and "MASTER_ADDR" in os.environ):
        return None
    if size != str(settings.ranks):
        raise StartupError(
            f"torchrun started {size} processes, but the model is divided among {settings.ranks}; "
            "make --nnodes times --nproc-per-node match"
        )
    return int(rank)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


class FollowerProcesses:
    """Rank 0's child processes, one for each follower.

    Each reads a pipe from this process, and exits when that pipe closes.
    """

    def __init__(self, settings: Settings) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._folder, self.ready = "", False
        try:
            self._folder = tempfile.mkdtemp(prefix="tailrace-")
            self.store = os.path.join(self._folder, "store")
            for rank in range(1, settings.ranks):
                self._start(settings, rank)
        except OSError as error:
            self.close()
            raise StartupError(f"the other ranks could not be started: {error}") from None

    def _start(self, settings: Settings, rank: int) -> None:
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *sys.path]))
        self._processes[rank] = process = subprocess.Popen(
            # The child uses this process's module path, not the working folder.
            [sys.executable, "-P", "-m", "tailrace.service.ranks.follower", str(rank), self.store],
            stdin=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "PYTHONPATH": path},
            process_group=0,  # Ctrl-C reaches only the server, which then stops the followers.
        )
        assert process.stdin
        given = {name: getattr(settings, name) for name in TYPES if name not in SECRETS}
        process.stdin.write(json.dumps(given).encode() + b"\n")

    def exits(self) -> list[str]:
        statuses = {rank: process.poll() for rank, process in self._processes.items()}
        return [f"rank {rank} {describe_exit(s)}" for rank, s in statuses.items() if s is not None]

    def close(self) -> None:
        """Ends the processes.

        If they were `ready`, they have been asked to stop or have seen the group end, so they first
        get time to exit by themselves.
        """
        if self.ready:
            self._wait(_FLUSH_SECONDS)
            self._signal(signal.SIGTERM, _TERM_SECONDS)
        self._signal(signal.SIGKILL, _KILL_SECONDS)
        for rank, process in self._processes.items():
            if self.ready and process.returncode:
                _log.warning("rank %d %s", rank, describe_exit(process.returncode))
            assert process.stdin
            process.stdin.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _signal(self, number: signal.Signals, seconds: float) -> None:
        for rank, process in self._processes.items():
            if self.ready and process.poll() is None:
                _log.warning("rank %d has not exited, and gets %s", rank, number.name)
            process.send_signal(number)  # Popen skips a reaped process, whose id may be reused.
        self._wait(seconds)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
