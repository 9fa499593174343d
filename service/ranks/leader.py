"""Rank 0's side of a group: starts the followers, loads the model with them, and stops them."""

import contextlib
from typing import Self

from tailrace.engine.devices import torch_pool_idle
from tailrace.engine.errors import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.parallel.handshake import join, on_own_cpus
from tailrace.engine.parallel.rendezvous import Rendezvous
from tailrace.engine.startup import LoadedEngine, load
from tailrace.service.ranks.processes import FollowerProcesses
from tailrace.service.settings import Settings

_ASK_SECONDS = 2


class RankGroup:
    """The followers, as rank 0 manages them.

    As a context manager it covers startup, and closes the group only if startup fails.
    """

    def __init__(self, settings: Settings, launched: bool) -> None:
        """Starts the followers' processes, unless torchrun has `launched` them."""
        self._stages, self._followers = contextlib.ExitStack(), None
        if launched:
            self._rendezvous = Rendezvous.under_torchrun()
            return
        self._followers = followers = FollowerProcesses(settings)
        self._stages.callback(followers.close)
        self._rendezvous = Rendezvous.on_this_host(followers.store, 0, settings.ranks)
        self._rendezvous.exits = followers.exits

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error:
            self._rendezvous.report(
                str(error) if isinstance(error, StartupError) else "it was stopped"
            )
            self.close()
        elif self._followers:
            self._followers.ready = True

    def load(
        self, checkpoint: Checkpoint, settings: Settings, vocab: int, draft: Checkpoint | None
    ) -> LoadedEngine:
        with checkpoint.phases("ranks.join", ranks=settings.ranks):
            group, device, _ = join(self._rendezvous, checkpoint, settings, vocab)
        self._stages.enter_context(torch_pool_idle())  # Messages are made by torch ops.
        self._stages.callback(group.close)
        self._stages.enter_context(on_own_cpus(self._rendezvous, device))
        with group.starting():
            engine = load(checkpoint, settings, vocab, device, draft, group)
        assert engine.leader
        self._stages.callback(engine.leader.stop, _ASK_SECONDS)
        return engine

    def close(self) -> None:
        """Asks the followers to stop, closes the connections, then ends any child processes."""
        self._stages.close()
