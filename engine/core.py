"""The engine thread: it plans, launches and commits steps."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, cast

from tailrace.engine.errors import EngineError, RankError, one_line
from tailrace.engine.kv.transfers import PendingTransfer, TransferResult
from tailrace.engine.plan import Entry, SamplerPlan, StepPlan, StepResult
from tailrace.engine.request import Failure, Output, Request
from tailrace.engine.scheduler import Pending, Scheduler
from tailrace.engine.turns import Turns

_log = logging.getLogger(__name__)
_EMPTY_STEP = StepPlan(-1, [], [], [Entry(0, [0], samples=True)], "greedy")  # Uses the padding row.

IdleTask = Callable[[], bool]
"""Does one short piece of work while the engine is idle. Returns False if there was none to do."""


def no_idle_task() -> bool:
    return False


class StepRunner(Protocol):
    """Launches step plans on the device, with up to `steps_in_flight` unfinished at a time."""

    steps_in_flight: int

    def launch(self, plan: StepPlan) -> Pending: ...


class OverlappingRunner(StepRunner, Protocol):
    """A runner with two steps in flight. Only those get deferred plans."""

    def launch_forward(self, plan: StepPlan) -> Callable[[SamplerPlan], Pending]:
        """Launches a step up to its sampler. Nothing else may be launched before that."""


class Listener(Protocol):
    """Receives the engine's outputs.

    Its methods run on the engine thread, so they should only pass the data on.
    """

    def on_step(self, outputs: list[Output | Failure]) -> None: ...

    def on_exit(self, error: EngineError) -> None:
        """Reports that the engine thread has ended, so open requests will never finish."""


@dataclass(frozen=True, slots=True)
class Job:
    """Work for the engine thread between steps. Until it starts, `done` can be cancelled."""

    name: str
    work: Callable[[], None]
    done: Future[None] = field(default_factory=Future)

    def run(self) -> None:
        if self.done.set_running_or_notify_cancel():
            try:
                self.work()
            except Exception as error:
                self.done.set_exception(error)
            else:
                self.done.set_result(None)


@dataclass(slots=True)
class _Exclusive:
    """A job that waits for the open requests to end, and the later requests that wait for it."""

    job: Job | None = None
    _held: list[tuple[Request, ...]] = field(default_factory=list)

    def begin(self, job: Job) -> None:
        self.job = job

    def hold(self, choices: tuple[Request, ...]) -> bool:
        """Keeps a new request's choices back. False if there is no job to wait for."""
        if not self.job:
            return False
        for choice in choices:
            choice.timeline.enter("queue", {"held_for": self.job.name})
        self._held.append(choices)
        return True

    def cancel(self, request_id: str) -> None:
        kept = (tuple(c for c in choices if c.id != request_id) for choices in self._held)
        self._held = [choices for choices in kept if choices]

    def end(self) -> list[tuple[Request, ...]]:
        """Returns the held requests, in order of arrival."""
        held, self._held, self.job = self._held, [], None
        return held


class EngineCore:
    """Runs the engine loop on its own thread. Public methods may be called from any thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        listener: Listener,
        idle_task: IdleTask = no_idle_task,
        turns: Turns | None = None,
    ) -> None:
        """`turns` is shared with the engines of any other models on the device."""
        self.working_seconds = 0.0  # Time with a step unfinished, on the host or the device.
        self.weight_version = "0"
        self.refusal: str | None = None  # Why it takes no new request for now.
        self._exclusive = _Exclusive()
        self._scheduler = scheduler
        self._runner = runner
        self._listener = listener
        self._idle_task = idle_task
        self._turns = turns or Turns()
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._in_flight: deque[Pending] = deque()
        # Set while a deferred step has launched only its forward pass.
        self._launch_sampler: Callable[[SamplerPlan], Pending] | None = None
        self._step_began: float | None = None  # None while there is nothing to do.
        self._thread = threading.Thread(target=self._run, name="tailrace-engine", daemon=True)

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has had work without finishing a step."""
        began = self._step_began
        return 0 if began is None else time.monotonic() - began

    def start(self) -> None:
        self._thread.start()

    def submit(self, *choices: Request) -> None:
        """Queues the choices of one client request."""
        self._inbox.put(partial(self._add, *choices))

    def cancel(self, request_id: str) -> None:
        self._inbox.put(partial(self._cancel, request_id))

    def pause(self, request_id: str) -> None:
        self._inbox.put(partial(self._scheduler.pause, request_id))

    def resume(self, request_id: str) -> None:
        self._inbox.put(partial(self._scheduler.resume, request_id))

    def finish_transfer(self, transfer: PendingTransfer, result: TransferResult | None) -> None:
        self._inbox.put(partial(self._scheduler.finish_transfer, transfer, result))

    def call(self, job: Job, alone: bool = False) -> None:
        """Runs a job between steps.

        If `alone`, the requests so far finish first, and later ones are held until it is done or
        cancelled. There may be only one such job at a time.
        """
        self._inbox.put(partial(self._exclusive.begin, job) if alone else job.run)

    def wake(self) -> None:
        self._inbox.put(lambda: None)

    def stop(self, timeout: float = 60) -> None:
        self._inbox.put(None)
        if threading.current_thread() is self._thread:
            return  # The garbage collector may close an engine from any thread.
        self._thread.join(timeout)
        if self._thread.is_alive():
            raise EngineError(f"the engine's current step did not end within {timeout:g} s")

    def _run(self) -> None:
        try:
            self._loop()
        except RankError as error:  # Already logged.
            self._listener.on_exit(error)
        except Exception as error:
            _log.exception("the engine failed")
            self._listener.on_exit(EngineError(f"the engine failed: {one_line(error)}"))
        else:
            self._listener.on_exit(EngineError("the engine is closed"))
        self._in_flight.clear()
        # The listener and the core form a cycle, which would keep the weights and cache alive.
        del self._runner, self._launch_sampler, self._idle_task
        self._exclusive.end()

    def _loop(self) -> None:
        """Each round reads the inbox, plans and launches a step, and commits the oldest one."""
        scheduler, idle = self._scheduler, True
        while self._read_inbox(wait=idle):
            self._step_began = self._step_began or time.monotonic()
            with self._turns.taking(scheduler.stats.clock):
                plan = None if self._launch_sampler else scheduler.plan()
                idle = not (plan or self._stepping)
                try:
                    result = self._advance(plan)
                except Exception as error:
                    self._recover(error)
                    continue
            if result:
                self._commit(result, self._step_began)
            elif idle and not scheduler.owes_a_step:
                self._step_began = None
            if (job := self._exclusive.job) and self._run_exclusive(job):
                idle = False

    @property
    def _stepping(self) -> bool:
        return bool(self._in_flight or self._launch_sampler)

    def _read_inbox(self, wait: bool) -> bool:
        """Returns False when it is time to stop."""
        while wait and self._inbox.empty() and self._idle_task():
            pass
        while wait or not self._inbox.empty():
            wait = False
            if (call := self._inbox.get()) is None:
                return False
            call()
        return True

    def _advance(self, plan: StepPlan | None) -> StepResult | None:
        """Launches what it can, and waits for the oldest step unless more can be launched first.

        A deferred step takes two rounds. Between them, the step before it is committed, so that
        grammars see their tokens and compute their masks while the forward pass runs.
        """
        scheduler, runner, in_flight = self._scheduler, self._runner, self._in_flight
        if launch_sampler := self._launch_sampler:
            self._launch_sampler = None
            in_flight.append(scheduler.launch(lambda _: launch_sampler(scheduler.plan_sampler())))
            return None
        if plan and plan.deferred:
            self._launch_sampler = cast(OverlappingRunner, runner).launch_forward(plan)
        elif plan:
            in_flight.append(scheduler.launch(runner.launch))
            if len(in_flight) < runner.steps_in_flight:
                return None
        return in_flight.popleft()() if in_flight else None

    def _commit(self, result: StepResult, began: float) -> None:
        self._step_began = time.monotonic()
        self.working_seconds += self._step_began - began
        if outputs := self._scheduler.commit(result):
            self._listener.on_step(outputs)

    def _recover(self, error: Exception) -> None:
        """Fails the requests of the steps in flight. Raises if even an empty step fails."""
        if isinstance(error, RankError):
            raise error
        _log.error("a step failed", exc_info=error)
        self._in_flight.clear()
        self._launch_sampler = None
        self._listener.on_step(self._scheduler.abort(f"a step failed: {one_line(error)}"))
        self._runner.launch(_EMPTY_STEP)()

    def _run_exclusive(self, job: Job) -> bool:
        """Once no request is open, runs the job and queues the held requests. False until then."""
        scheduler = self._scheduler
        if not job.done.cancelled():
            if self._stepping or scheduler.running or scheduler.waiting or scheduler.paused:
                return False
            self._step_began = None
            with self._turns.taking(scheduler.stats.clock):
                job.run()
        for choices in self._exclusive.end():
            self._add(*choices)
        return True

    def _add(self, *choices: Request) -> None:
        if self._exclusive.hold(choices):
            return
        if refusal := self.refusal:
            self._listener.on_step([Failure(choice.id, refusal) for choice in choices])
            return
        for choice in choices:
            choice.timeline.weight_version = self.weight_version
        try:
            self._scheduler.add(*choices)
        except ValueError as error:
            self._listener.on_step([Failure(choice.id, str(error)) for choice in choices])

    def _cancel(self, request_id: str) -> None:
        self._exclusive.cancel(request_id)
        self._scheduler.cancel(request_id)
