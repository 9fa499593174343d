"""The server's state as its routes see it: loading, serving or draining."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from tailrace.engine.errors import EngineError
from tailrace.service.generation.reply_size import WholeReplies
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.generation.work_pool import WorkPool
from tailrace.service.http.body_budget import BodyBudget
from tailrace.service.settings import HttpSettings, Settings

if TYPE_CHECKING:  # The router runs without torch.
    from tailrace.service.generation.model import ServedModel

SHUTTING_DOWN = "the server is shutting down"
LOADING_SECONDS = 60  # How long a request waits for the model to load.
_LOADING = "the model is still loading"


class AppState(Protocol):
    """The state that shared HTTP code reads, which a server and the router each implement.

    `check_live` backs /health and `check_ready` backs /ready. Both raise EngineError to fail.
    """

    draining: bool
    bodies: BodyBudget
    work: WorkPool

    @property
    def settings(self) -> HttpSettings: ...

    @property
    def request_log(self) -> RequestLog: ...

    def check_live(self) -> None: ...

    def check_ready(self) -> None: ...


@dataclass(slots=True)
class ServerState:
    """The `AppState` of a server. `model` is None until loading has finished."""

    settings: Settings
    request_log: RequestLog
    model: "ServedModel | None" = None
    draining: bool = False
    bodies: BodyBudget = field(default_factory=BodyBudget)
    work: WorkPool = field(default_factory=WorkPool)
    whole_replies: WholeReplies = field(default_factory=WholeReplies)

    async def loaded(self) -> "ServedModel":
        """Waits for the model to load. Raises EngineError on shutdown or after the deadline."""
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
