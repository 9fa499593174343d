"""Replaces a served model's weights, and puts its engine to sleep."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from tailrace.engine import host
from tailrace.engine.devices import torch_pool_idle
from tailrace.engine.errors import EngineError, RequestError, StartupError, one_line, printable
from tailrace.engine.loading.updates import NewWeights, Update
from tailrace.engine.runner.prefault import Prefaulter
from tailrace.engine.runner.sleep import ReleasedMemory
from tailrace.engine.startup import LoadedEngine
from tailrace.service.generation.thread_client import ThreadClient
from tailrace.service.settings import Settings

_log = logging.getLogger(__name__)
_ASLEEP = "the engine is asleep; wake it with wake() or POST /wake_up"
_EMPTY = "the engine has no weights, since {}; give it some with update_weights"
_LONGEST_VERSION = 200


def require_one_process(settings: Settings, what: str) -> None:
    """Ranks, and workers that have paired, must never come to differ."""
    if settings.ranks > 1 or settings.role:
        place = "on a cluster's worker" if settings.role else "under several ranks"
        raise RequestError(f"{what} is not supported {place}; restart instead", code="unsupported")


class WeightControl:
    """`update`, `sleep` and `wake` for one model. Each blocks, and they take turns."""

    def __init__(
        self, engine: LoadedEngine, client: ThreadClient, prefaulter: Prefaulter, settings: Settings
    ) -> None:
        self.asleep = False
        self._engine, self._client, self._settings = engine, client, settings
        self._prefaulter, self._saved = prefaulter, engine.weights.saved
        self._cache, self._weights = ReleasedMemory(engine.gpu), ReleasedMemory(engine.gpu)
        self._lost: str | None = None  # Why the weights are unusable.
        self._updates = 0
        self._turn = threading.Lock()

    def update(self, weights: NewWeights, version: str | None) -> str:
        self._require_replaceable("update_weights")
        if version is not None and not (
            isinstance(version, str) and 0 < len(version) <= _LONGEST_VERSION
        ):
            raise RequestError(
                f"a version is text of 1 to {_LONGEST_VERSION} characters", "version"
            )
        with self._taking_turn("update_weights"):
            began, named = time.monotonic(), version or str(self._updates + 1)
            try:
                with torch_pool_idle():
                    update = self._engine.weights.check(weights)
            except StartupError as error:
                message = printable(f"the weights were not updated: {error}")
                raise RequestError(message, "weights", "invalid_weights") from None

            def work() -> None:
                self._write(update)
                self._updates += 1
                self._client.name_weights(named)

            self._alone("update_weights", work)
            took = time.monotonic() - began
            _log.info("the weights are version %s, after %.2f s", printable(named), took)
            return named

    def sleep(self, level: int) -> None:
        if type(level) is not int or level not in (1, 2):
            raise RequestError(f"the level is {level!r}, but must be 1 or 2", "level")
        require_one_process(self._settings, "sleep")
        if level == 2:
            self._require_replaceable("sleep at level 2")
        weights, runner = self._engine.weights, self._engine.runner

        def work() -> None:
            self.asleep = self._prefaulter.paused = True
            weights.model.kernels.synchronize()
            self._empty_caches()
            self._cache.release(runner.state_memory, keep=False)
            if level == 2:
                self._lost = "sleep at level 2 discarded them"
                self._weights.release(weights.replaceable(), keep=False)
            self._weights.release(weights.tensors(), keep=True)
            host.return_freed_memory()

        with self._taking_turn("sleep"):
            self._client.refuse(_ASLEEP, queued_too=False)
            self._alone("sleep", work)
            _log.info("the engine is asleep, at level %d", level)

    def wake(self) -> None:
        """After level 2, it reads the weights again if they came from files that are unchanged."""
        require_one_process(self._settings, "wake")
        engine = self._engine

        def work() -> None:
            if self._lost and self._saved and (checkpoint := self._saved.reopen()):
                with torch_pool_idle():
                    update = engine.weights.check(checkpoint)
                self._write(update)
            self._weights.restore()
            self._cache.restore()
            if engine.gpu and engine.runner.graphs:
                engine.runner.capture()
            self.asleep = self._prefaulter.paused = False

        with self._taking_turn("wake"):
            if self.asleep:
                self._alone("wake", work)
                _log.info("the engine is awake")

    def _write(self, update: Update) -> None:
        self._weights.restore()
        self._lost, self._saved = "an update failed part of the way", None
        self._empty_caches()
        with torch_pool_idle():
            update.write()
        self._lost, self._saved = None, update.saved
        host.return_freed_memory()

    def _empty_caches(self) -> None:
        scheduler = self._engine.scheduler
        scheduler.blocks.clear()
        if scheduler.images:
            scheduler.images.cache.invalidate()

    def _require_replaceable(self, what: str) -> None:
        require_one_process(self._settings, what)
        if kind := self._engine.weights.fixed:
            raise RequestError(
                f"{what} needs a model that was loaded from floats, but this one is {kind}; serve "
                "the original, with --weights to quantize it",
                code="unsupported",
            )

    @contextlib.contextmanager
    def _taking_turn(self, what: str) -> Iterator[None]:
        if not self._turn.acquire(timeout=(seconds := self._settings.update_timeout)):
            raise EngineError(
                f"{what} waited {seconds:g} s (--update-timeout) for another update, sleep or wake"
            )
        try:
            yield
        finally:
            self._publish()
            self._turn.release()

    def _publish(self) -> None:
        lost = self._lost and _EMPTY.format(self._lost)
        self._client.refuse(_ASLEEP if self.asleep else lost)

    def _alone(self, what: str, work: Callable[[], None]) -> None:
        def job() -> None:
            try:
                work()
            except Exception as error:  # Allocators, files and the driver all raise their own.
                _log.exception("%s failed", what)
                raise EngineError(f"{what} failed: {one_line(error)}") from None
            finally:
                self._publish()  # Before the requests that were held go on.

        self._client.run(job, what, self._settings.update_timeout, alone=True)
