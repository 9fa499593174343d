"""Keeps the ranks in step: rank 0 broadcasts numbered commands, and every rank executes them.

Any failure ends the group, since the other ranks are then halfway through a step.
"""

import contextlib
import logging
import threading
import time
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tailrace.engine.errors import RankError, one_line
from tailrace.engine.parallel.commands import Command, CommandChannel, Status, Work
from tailrace.engine.parallel.group import Group
from tailrace.engine.parallel.timeouts import mismatch
from tailrace.engine.plan import BlockCopy, DraftPlan, Drafts, StepPlan, StepResult
from tailrace.engine.runner.runner import Runner
from tailrace.telemetry.records import DispatchRecord, Execution, Phases, SpanIds, StepRecord

_log = logging.getLogger(__name__)
_STOPPED = "the ranks have stopped"

Record = Callable[[StepRecord | DispatchRecord | Execution], None]


class _Rank:
    """What the leader and the followers share: running a plan, and ending the group."""

    def __init__(self, runner: Runner, group: Group, limit: float) -> None:
        self._runner, self._group, self._commands = runner, group, CommandChannel(group)
        self._limit = limit
        # The longest gap between an idle group's commands.
        self._heartbeat_seconds = min(1, limit / 4)
        self._number = self._token_checksum = 0
        self._on_failure: Callable[[RankError], None] = lambda _: None
        self._parent, self._began = SpanIds.new(), time.time_ns()

    def _graph(self, plan: StepPlan) -> str:
        key = self._runner.key(plan)
        return key.name if key else f"eager/{plan.variant}"

    def _begin(self, work: Work | None, parent: SpanIds) -> None:
        self._parent, self._began, self._group.phases = parent, time.time_ns(), Phases()
        if isinstance(work, StepPlan | DraftPlan):
            self._group.position.step = (work.step if isinstance(work, DraftPlan) else work).number

    def _step(self, plan: StepPlan) -> StepResult:
        if spans := self._group.expert_spans:
            spans.clear(key.size if (key := self._runner.key(plan)) else plan.tokens)
        with self._group.watching():
            result = self._runner.launch(plan)()
        self._token_checksum = zlib.crc32(array("q", result.tokens))
        self._group.position.layer = None
        return result

    def _draft(self, plan: DraftPlan) -> Drafts:
        assert self._runner.drafts
        with self._group.watching():
            drafts = self._runner.drafts.run(plan)
        self._group.position.layer = None
        return drafts

    def _execution(self, error: RankError | None = None) -> Execution:
        group, failure = self._group, (str(error), error.facts) if error else None
        times = self._began, time.time_ns()
        return Execution(
            self._parent, group.rank, group.position.step, *times, group.phases.done, failure
        )

    def _with_expert_spans(self, latest: Execution) -> Execution:
        """Adds what kernels noted in the latest step. Few steps are traced, so it is read late."""
        if not (spans := self._group.expert_spans):
            return latest
        return replace(latest, phases=spans.read(latest.start, latest.end))

    def _end_group(self, cause: Exception) -> RankError:
        group = self._group
        error = cause if isinstance(cause, RankError) else None
        error = error or RankError(f"rank {group.rank} failed: {one_line(cause)}")
        self._on_failure(error)  # Before logging, so that /health fails once the log shows it.
        traceback = None if error is cause else cause
        _log.error("%s", error, exc_info=traceback, extra={"fields": error.facts})
        if error.facts.get("verdict") != "closed":
            group.rendezvous.report(str(error))
        group.close()
        return error


class Leader(_Rank):
    """Rank 0's `StepRunner`. It broadcasts each plan to the followers, and then runs it too."""

    steps_in_flight = 1

    def __init__(self, runner: Runner, group: Group, limit: float) -> None:
        super().__init__(runner, group, limit)
        self.asked_to_stop = False  # True once a follower has got a signal.
        self._kept: int | None = None
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._turnstile = threading.Lock()
        self._ended: RankError | None = None
        self._last_command = 0.0
        self._record: Record = lambda _: None

    def start(self, record: Record, on_failure: Callable[[RankError], None]) -> None:
        self._record, self._on_failure = record, on_failure
        self._group.position.limit = self._limit
        threading.Thread(
            target=self._send_heartbeats, name="tailrace-heartbeat", daemon=True
        ).start()

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        start = time.time_ns()
        with self._leading(plan, self._graph(plan)):
            result = self._step(plan)
            dispatch = DispatchRecord(start, self._group.size, self._execution())
        return lambda: replace(result, cost=replace(result.cost, dispatch=dispatch))

    def draft(self, plan: DraftPlan) -> Drafts:
        with self._leading(plan):
            return self._draft(plan)

    def copy(
        self, sizes: list[int], blocks: Sequence[int], payload: Tensor, to_cache: bool
    ) -> None:
        """`Pages.copy` across all ranks. Any thread may call it.

        `sizes` holds the bytes of one block on each rank.
        """
        own, *others = torch.split(payload, [size * len(blocks) for size in sizes])
        shards, data = dict(enumerate(others, 1)), self._group.data
        shapes = {rank: (len(shard),) for rank, shard in shards.items()}
        with self._leading(BlockCopy(list(blocks), to_cache)):
            self._runner.pages.copy(blocks, own, to_cache)
            data.reserve(max(map(len, others)))
            messages = (shards, {}) if to_cache else ({}, shapes)
            for rank, shard in data.exchange("step", torch.uint8, *messages).items():
                shards[rank].copy_(shard)
            self._runner.pages.wait_for_device()

    def keep(self, step: StepRecord) -> None:
        """Traces the latest step, on this rank and on the followers."""
        self._kept = step.number
        if dispatch := step.dispatch:
            own = self._with_expert_spans(dispatch.own)
            step = replace(step, dispatch=replace(dispatch, own=own))
        self._record(step)

    def stop(self, seconds: float) -> None:
        """Asks the followers to stop, unless that would take more than about `seconds`."""
        self._stopped.set()
        if not self._lock.acquire(timeout=seconds):
            self._ended = RankError(_STOPPED)
            _log.warning(
                "a step did not end within %g s, so the ranks can't be asked to stop", seconds
            )
            return
        try:
            if not self._ended:
                self._ended = RankError(_STOPPED)
                self._group.position.limit = min(self._limit, seconds)
                with contextlib.suppress(RankError):
                    # Only the second status proves that the first command was read.
                    for _ in range(2):
                        self._commands.broadcast(Command(self._number, kept=self._kept, stop=True))
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def _leading(self, work: Work | None, graph: str | None = None) -> Iterator[None]:
        """Takes the lock and broadcasts `work`. A failure inside the block ends the group."""
        with contextlib.ExitStack() as stack:
            # Without the turnstile, a busy engine thread would retake the lock every time and
            # starve the other threads.
            with self._turnstile:
                stack.enter_context(self._lock)
            if self._ended or self._stopped.is_set():
                raise self._ended or RankError(_STOPPED)
            self._begin(work, SpanIds.new())
            start = self._began
            try:
                self._broadcast(Command(self._number, work, graph, self._parent, self._kept))
                self._began = time.time_ns()
                yield
            except Exception as cause:
                if self._ended:  # `stop` has given up on this step.
                    raise self._ended from None
                self._ended = error = self._end_group(cause)
                self._record(DispatchRecord(start, self._group.size, self._execution(error)))
                raise error from None
            self._last_command = time.monotonic()

    def _broadcast(self, command: Command) -> None:
        step = self._group.position.step
        for peer, status in self._commands.broadcast(command).items():
            if status.next_command != command.number:
                cause = f"rank {peer} expected command {status.next_command}, not {command.number}"
                raise mismatch(0, step, cause)
            if status.token_checksum != self._token_checksum:
                raise mismatch(0, step, f"rank {peer} had sampled other tokens than rank 0")
            self.asked_to_stop |= bool(status.wants_to_stop)
        self._number += 1

    def _send_heartbeats(self) -> None:
        """Sends empty commands while the group is idle.

        Followers can thus always wait with a deadline, and a dead rank is soon noticed.
        """
        with contextlib.suppress(RankError):
            while not self._stopped.wait(self._heartbeat_seconds / 2):
                if (
                    not self._lock.locked()
                    and time.monotonic() - self._last_command > self._heartbeat_seconds / 2
                ):
                    with self._leading(None):
                        pass


class Follower(_Rank):
    """A rank other than 0. It executes rank 0's commands on its own shard."""

    def follow(self, record: Record, wants_to_stop: Callable[[], bool] = bool) -> None:
        """Executes commands until told to stop. Raises RankError if the group fails first."""
        self._group.position.limit, latest = self._limit, None
        try:
            while True:
                self._begin(None, self._parent)
                status = Status(self._number, self._token_checksum, wants_to_stop())
                command = self._commands.receive(status, self._heartbeat_seconds)
                # Rank 0 decides whether to trace a step only after the step has ended.
                if latest and latest.step == command.kept:
                    record(self._with_expert_spans(latest))
                    latest = None
                if command.stop:
                    with contextlib.suppress(RankError):
                        self._commands.receive(status, 0)
                    return
                latest = self._execute(command) or latest
        except Exception as cause:
            error = self._end_group(cause)
            record(self._execution(error))
            raise error from None

    def _execute(self, command: Command) -> Execution | None:
        work, group = command.work, self._group
        self._begin(work, command.parent or self._parent)
        place = group.rank, group.position.step
        if command.number != self._number:
            raise mismatch(*place, f"command {command.number} came in place of {self._number}")
        self._number += 1
        if isinstance(work, DraftPlan):
            self._draft(work)
        if isinstance(work, BlockCopy):
            self._copy_blocks(work)
        if not isinstance(work, StepPlan):
            return None
        if (graph := self._graph(work)) != command.graph:
            raise mismatch(*place, f"rank 0 runs {command.graph}, but this rank would run {graph}")
        self._step(work)
        return self._execution()

    def _copy_blocks(self, copy: BlockCopy) -> None:
        pages, data = self._runner.pages, self._group.data
        data.reserve(size := len(copy.blocks) * pages.block_bytes)
        if copy.to_cache:
            shard = data.exchange("step", torch.uint8, {}, {0: (size,)})[0]
            pages.copy(copy.blocks, shard, to_cache=True)
        else:
            shard = torch.empty(size, dtype=torch.uint8, device=pages.device)
            pages.copy(copy.blocks, shard, to_cache=False)
            data.exchange("step", torch.uint8, {0: shard}, {})
