"""Starts and ends the child processes of a command: the engine's, and any further front ends.

They are forked before the slow imports, so all import at once and none inherits any CUDA state.
Each front end shares a socket pair with the engine, which has no name that others could open.
"""

import contextlib
import ctypes
import logging
import mmap
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.process import BaseProcess

from tailrace.engine.errors import EngineError, StartupError
from tailrace.engine.loading.imports import quick_imports
from tailrace.service.ranks.processes import describe_exit, on_signals
from tailrace.service.settings import MOST_API_WORKERS, Settings
from tailrace.telemetry.records import Phases

_log = logging.getLogger(__name__)
_EXIT_SECONDS = 20  # Enough for a child to stop its ranks and to flush its spans.
_STATUS_SECONDS = 5  # A GPU's driver takes a while to let a process go.
_UNKNOWN = 1 << 16
_PR_SET_PDEATHSIG = 1
_GPU_DRIVERS = "/dev/nvidiactl", "/dev/dxg"  # The second is WSL's.


class Flags(ctypes.Structure):
    """Memory that all the processes share, so that it works even if the engine is stuck."""

    _fields_ = (
        ("loaded", ctypes.c_bool * MOST_API_WORKERS),  # By front end.
        ("draining", ctypes.c_bool),
        ("hurried", ctypes.c_bool),  # Open requests are no longer waited for.
        ("engine_status", ctypes.c_int),  # Its process's exit code, or `_UNKNOWN`.
    )


@dataclass(frozen=True, slots=True)
class FrontEnd:
    """What a front end is started with. The first is the command's own process."""

    number: int
    socket: socket.socket
    flags: Flags
    children: "Children | None" = None  # Only the first has them.

    @property
    def lost_child(self) -> str | None:
        """Names a further front end that has failed, or has ended without being asked to."""
        for process in self.children.front_ends if self.children else ():
            if (status := process.exitcode) is not None and (status or not self.flags.draining):
                return f"{process.name} {describe_exit(status)}"
        return None

    def engine_exit(self) -> str:
        """Call it once the socket has closed. Only the parent can learn a process's status."""
        flags, deadline = self.flags, time.monotonic() + _STATUS_SECONDS
        while flags.engine_status == _UNKNOWN and time.monotonic() < deadline:
            if self.children and (status := self.children.engine.exitcode) is not None:
                flags.engine_status = status
            else:
                time.sleep(0.01)
        known = flags.engine_status != _UNKNOWN
        return (
            f"the engine's process {describe_exit(flags.engine_status) if known else 'has ended'}"
        )


def with_engine_placed(settings: Settings) -> Settings:
    """Decides `engine_process`, unless it was given."""
    if settings.engine_process is not None:
        return settings
    # Asking torch would take seconds, and would start the driver before the fork. A wrong guess
    # costs only speed.
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    found = settings.device == "auto" and not hidden and any(map(os.path.exists, _GPU_DRIVERS))
    if not (found or settings.device == "cuda" or settings.api_workers > 1):
        return replace(settings, engine_process=False)
    origin = settings.origins["api_workers"] if settings.api_workers > 1 else "having a GPU"
    origins = {**settings.origins, "engine_process": origin}
    return replace(settings, engine_process=True, origins=origins)


@contextlib.contextmanager
def first_front_end(
    settings: Settings,
    phases: Phases,
    listener: socket.socket | None = None,
    serve: Callable[[FrontEnd], None] = lambda _: None,
) -> Iterator[FrontEnd | None]:
    """Yields None if the engine is to be a thread. Each further front end calls `serve`."""
    if not settings.engine_process:
        yield None
        return
    with contextlib.closing(children := Children()):
        try:
            first = children.start(settings, phases, listener, serve)
        except OSError as error:
            raise StartupError(
                f"the server's processes could not be started: {error}; raise the limits on "
                "processes and open files, or use --no-engine-process"
            ) from None
        yield first


class Children:
    """The child processes, as their parent holds them."""

    engine: BaseProcess

    def __init__(self) -> None:
        self.front_ends: list[BaseProcess] = []
        self._flags = Flags.from_buffer(mmap.mmap(-1, ctypes.sizeof(Flags)))
        self._flags.engine_status = _UNKNOWN
        self._started: list[BaseProcess] = []
        self._sockets: list[socket.socket] = []

    def start(
        self,
        settings: Settings,
        phases: Phases,
        listener: socket.socket | None,
        serve: Callable[[FrontEnd], None],
    ) -> FrontEnd:
        pairs = [socket.socketpair() for _ in range(settings.api_workers)]
        self._sockets = every = [end for pair in pairs for end in pair]
        fronts, backs = every[::2], every[1::2]
        engine = partial(_run_engine, settings, backs, self._flags, phases)
        self.engine = self._fork("the engine", engine, [*fronts, *filter(None, [listener])])
        for number, own in list(enumerate(fronts))[1:]:
            work = partial(serve, FrontEnd(number, own, self._flags))
            others = [end for end in every if end is not own]
            self.front_ends.append(self._fork(f"front end {number}", work, others))
        for end in every[1:]:
            end.close()
        return FrontEnd(0, fronts[0], self._flags, self)

    def close(self, engine_is_stuck: bool = False) -> None:
        """Ends the front ends, and then the engine."""
        self._flags.draining = self._flags.hurried = True
        _end(self.front_ends, _EXIT_SECONDS)
        for end in self._sockets:
            end.close()
        _end(self._started, 0 if engine_is_stuck else _EXIT_SECONDS)

    def _fork(
        self, name: str, work: Callable[[], None], unneeded: Sequence[socket.socket]
    ) -> BaseProcess:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=_run_child, name=name, args=(work, unneeded, os.getpid()))
        process.start()
        self._started.append(process)
        return process


def _run_child(work: Callable[[], None], unneeded: Sequence[socket.socket], parent: int) -> None:
    def leave(*_: object) -> None:
        on_signals(signal.SIG_IGN)  # After Ctrl-C, the parent's signal must not cut cleanup short.
        sys.exit(0)

    on_signals(leave)
    if sys.platform == "linux":  # A stuck child would not notice that its socket has closed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    for end in unneeded:
        end.close()
    try:
        work()
    except (StartupError, EngineError):
        sys.exit(1)  # The parent meets the same error, and reports it once.


def _run_engine(
    settings: Settings, sockets: Sequence[socket.socket], flags: Flags, phases: Phases
) -> None:
    with quick_imports():
        from tailrace.service.processes.engine_process import run

    run(settings, sockets, flags, phases)


def _end(processes: Sequence[BaseProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.terminate()  # It may still be loading.
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        if process.is_alive():
            _log.warning("%s has not exited, and gets SIGKILL", process.name)
            process.kill()
            process.join(_EXIT_SECONDS)
