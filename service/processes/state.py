"""The state of a server as each of its processes has it."""

from tailrace.engine.errors import EngineError
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.http.state import LOADING, ServerState
from tailrace.service.processes.children import Flags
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
