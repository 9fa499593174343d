"""The server's state as its routes see it: loading, serving or draining."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from tailrace.engine.errors import EngineError
from tailrace.service.generation.reply_size import WholeReplies
from tailrace.service.generation.reply_store import ReplyStore
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.generation.work_pool import WorkPool
from tailrace.service.http.body_budget import BodyBudget
from tailrace.service.settings import HttpSettings, Settings

if TYPE_CHECKING:  # The router runs without torch.
    from tailrace.service.generation.served_model import ServedModel
    from tailrace.service.models import Models

SHUTTING_DOWN = "the server is shutting down"
LOADING_SECONDS = 60  # How long a request waits for the model to load.
LOADING = "the model is still loading"


def new_store(settings: HttpSettings) -> ReplyStore:
    return ReplyStore(settings.response_store_mb << 20, settings.response_store_seconds)


class AppState(Protocol):
    """The state that shared HTTP code reads, which a server and the router each implement.

    `check_live` backs /health and `check_ready` backs /ready. Both raise EngineError to fail.
    """

    draining: bool
    bodies: BodyBudget
    work: WorkPool
    store: ReplyStore

    @property
    def settings(self) -> HttpSettings: ...

    @property
    def request_log(self) -> RequestLog: ...

    @property
    def takes_images(self) -> bool: ...

    def check_live(self) -> None: ...

    def check_ready(self) -> None: ...


@dataclass(slots=True)
class ServerState:
    """The `AppState` of a server. `models` is None until loading has finished."""

    settings: Settings
    request_log: RequestLog
    models: "Models | None" = None
    draining: bool = False
    bodies: BodyBudget = field(default_factory=BodyBudget)
    work: WorkPool = field(default_factory=WorkPool)
    whole_replies: WholeReplies = field(default_factory=WholeReplies)
    store: ReplyStore = field(init=False)

    def __post_init__(self) -> None:
        self.store = new_store(self.settings)

    @property
    def model(self) -> "ServedModel | None":
        """MODEL, if it has loaded and generates text."""
        generates = self.models and self.models.main.task == "generate"
        return self.models.generator(None) if self.models and generates else None

    @property
    def takes_images(self) -> bool:
        """Whether a model does, or may once it has loaded."""
        return self.models is None or any(model.takes_images for model in self.models.all)

    async def loaded(self) -> "Models":
        """Waits for the models to load. Raises EngineError on shutdown or after the deadline."""
        deadline = time.monotonic() + LOADING_SECONDS
        while self.models is None:
            if self.draining or time.monotonic() > deadline:
                raise EngineError(SHUTTING_DOWN if self.draining else LOADING)
            await asyncio.sleep(0.05)
        return self.models

    def check_live(self) -> None:
        if self.models:
            self.models.check_live()

    def check_ready(self) -> None:
        if self.draining or self.models is None:
            raise EngineError(SHUTTING_DOWN if self.draining else LOADING)
        self.check_live()
        if (model := self.model) and (refusal := model.engine_client.refusal):
            raise EngineError(refusal)
