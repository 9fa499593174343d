"""The server's state as its routes see it: loading, serving or draining."""

import asyncio
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tailrace.engine.errors import EngineError
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.settings import HttpSettings, Settings

if TYPE_CHECKING:  # The router runs without torch.
    from tailrace.service.generation.model import ServedModel

SHUTTING_DOWN = "the server is shutting down"
LOADING_SECONDS = 60  # That a request waits for a model.
_LOADING = "the model is still loading"


class AppState(Protocol):
    """A server or a router. Its checks raise EngineError."""

    draining: bool

    @property
    def settings(self) -> HttpSettings: ...

    @property
    def request_log(self) -> RequestLog: ...

    def check_live(self) -> None: ...

    def check_ready(self) -> None: ...


@dataclass(slots=True)
class ServerState:
    settings: Settings
    request_log: RequestLog
    model: "ServedModel | None" = None
    draining: bool = False

    async def loaded(self) -> "ServedModel":
        deadline = time.monotonic() + LOADING_SECONDS
        while self.model is None:
            if self.draining or time.monotonic() > deadline:
                raise EngineError(SHUTTING_DOWN if self.draining else _LOADING)
            await asyncio.sleep(0.05)
        return self.model

    def check_live(self) -> None:
        if self.model is None:
            return
        engine_client, limit = self.model.engine_client, self.settings.stall_timeout
        if engine_client.error:
            raise EngineError(str(engine_client.error))
        if (seconds := engine_client.stalled_seconds) > limit:
            raise EngineError(
                f"the engine has work, but has finished no step for {seconds:.0f} s "
                f"(--stall-timeout is {limit:g})"
            )

    def check_ready(self) -> None:
        if self.draining or self.model is None:
            raise EngineError(SHUTTING_DOWN if self.draining else _LOADING)
        self.check_live()
