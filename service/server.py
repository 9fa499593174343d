"""`tailrace serve`. Probes are answered while the model loads."""

import contextlib
import socket

from tailrace.service.app import create_app
from tailrace.service.ledger import Ledger
from tailrace.service.life import listening, living
from tailrace.service.processes import launched_rank
from tailrace.service.runtime import summary
from tailrace.service.served import ServedModel
from tailrace.service.settings import Settings
from tailrace.service.site import SHUTTING_DOWN, Site


def run(settings: Settings, listener: socket.socket) -> None:
    """Serves until a signal. Raises EngineError if the engine fails first."""
    with (
        living(settings),
        contextlib.closing(Ledger(settings.name)) as ledger,
        listening(site := Site(settings, ledger), create_app(site), listener) as web,
        contextlib.closing(ServedModel(settings, ledger, launched_rank(settings) == 0)) as model,
    ):
        site.model, leader = model, model.engine.leader
        web.serve(
            summary(model, web.url),
            failure=lambda: model.front.error,
            asked_to_stop=lambda: leader and leader.asked_to_stop,
        )
        model.close(SHUTTING_DOWN)
