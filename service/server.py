"""Runs the app on uvloop, from loading the model to closing it."""

import asyncio
import gc
import logging
import socket
import sys

import uvicorn

from tailrace.service.app import create_app
from tailrace.service.runtime import summary
from tailrace.service.served import ServedModel
from tailrace.service.settings import Settings

_DRAIN_SECONDS = 10


class _Server(uvicorn.Server):
    def __init__(self, model: ServedModel, url: str) -> None:
        config = uvicorn.Config(
            create_app(model),
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_DRAIN_SECONDS + 5,
        )
        super().__init__(config)
        self._model, self._url = model, url

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(summary(self._model, self._url), flush=True)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._model.front.error is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        if not (await asyncio.wait([draining], timeout=_DRAIN_SECONDS))[0]:
            await asyncio.to_thread(self._model.front.close)  # Replies still open get an error.
        await draining


def run(settings: Settings, listener: socket.socket) -> None:
    """Serves until a signal. Raises EngineError if the engine fails first."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    model = ServedModel(settings)
    try:
        # A full collection would walk all of torch and transformers, and stall every stream.
        gc.freeze()
        if model.engine.runner.steps_in_flight > 1:
            # By default the engine thread may wait 5 ms for the GIL, which is several GPU steps.
            sys.setswitchinterval(1e-4)
        _Server(model, f"http://{host}:{listener.getsockname()[1]}").run([listener])
        if model.front.error:
            raise model.front.error
    finally:
        model.close()
