"""Rank 0's side of a group's life: meeting the others, loading with them, and stopping them."""

import contextlib
from typing import Self

from tailrace.engine.errors import StartupError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.joining import join
from tailrace.engine.parallel.meeting import Meeting
from tailrace.engine.startup import Loaded, load
from tailrace.engine.targets import torch_pool_idle
from tailrace.service.processes import Workers
from tailrace.service.settings import Settings

_ASK_SECONDS = 2


class Ranks:
    """As a context manager, it spans the start, and closes only if that fails."""

    def __init__(self, settings: Settings, launched: bool) -> None:
        """If torchrun has `launched` the others, it starts no workers."""
        self._stages, self._workers = contextlib.ExitStack(), None
        if launched:
            self._meeting = Meeting.under_torchrun()
            return
        self._workers = workers = Workers(settings)
        self._stages.callback(workers.close)
        self._meeting = Meeting.on_this_host(workers.store, 0, settings.ranks)
        self._meeting.endings = workers.endings

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error:
            self._meeting.report(
                str(error) if isinstance(error, StartupError) else "it was stopped"
            )
            self.close()
        elif self._workers:
            self._workers.ready = True

    def load(
        self, checkpoint: Checkpoint, settings: Settings, vocab: int, draft: Checkpoint | None
    ) -> Loaded:
        with checkpoint.phases("ranks.join", ranks=settings.ranks):
            group, target, _ = join(self._meeting, checkpoint, settings, vocab)
        self._stages.enter_context(torch_pool_idle())  # Collectives are torch ops.
        self._stages.callback(group.close)
        engine = load(checkpoint, settings, vocab, target, draft, group)
        assert engine.leader
        self._stages.callback(engine.leader.stop, _ASK_SECONDS)
        return engine

    def close(self) -> None:
        """Asks them to stop, closes the connections, and then sees our own workers out."""
        self._stages.close()
