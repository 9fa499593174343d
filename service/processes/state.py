"""The state of a server as each of its processes has it, and how they stop together."""

from collections.abc import Callable

from tailrace.engine.errors import EngineError
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.http.lifecycle import Stop
from tailrace.service.http.state import LOADING, ServerState
from tailrace.service.processes.children import Flags, FrontEnd
from tailrace.service.settings import Settings


class SharedState(ServerState):
    """All the processes become ready together, and all drain once any of them does."""

    def __init__(self, settings: Settings, request_log: RequestLog, flags: Flags) -> None:
        self._flags = flags
        super().__init__(settings, request_log)

    @property
    def draining(self) -> bool:
        return bool(self._flags.draining)

    @draining.setter
    def draining(self, begins: bool) -> None:
        if begins:
            self._flags.draining = True

    @property
    def all_loaded(self) -> bool:
        return all(self._flags.loaded[: self.settings.api_workers])

    def check_ready(self) -> None:
        super().check_ready()
        if not self.all_loaded:
            raise EngineError(LOADING)


class SharedStop(Stop):
    """A front end's `Stop`. The first front end counts the signals, and outlasts the others.

    Any other may get one signal from the terminal or a supervisor, and another from its parent.
    """

    def __init__(self, front_end: FrontEnd, engine_has_requests: Callable[[], bool]) -> None:
        super().__init__(lambda: front_end.flags.draining or front_end.lost_child)
        self._flags, self._children = front_end.flags, front_end.children
        self._engine_has_requests = engine_has_requests

    def take_signal(self, *_: object) -> None:
        super().take_signal()
        if self._children and self.signals > 1:
            self._flags.hurried = True

    def take_late_signal(self, *_: object) -> None:
        if self._children:
            super().take_late_signal()

    @property
    def hurried(self) -> bool:
        return bool(self._flags.hurried)

    @property
    def others_ended(self) -> bool:
        if not self._children:
            return True
        alive = any(process.is_alive() for process in self._children.front_ends)
        return not (alive or self._engine_has_requests())
