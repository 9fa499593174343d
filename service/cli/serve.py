"""`tailrace serve`. Probes are answered while the model loads."""

import contextlib
import socket
from functools import partial

from starlette.types import ASGIApp

from tailrace.engine.errors import EngineError
from tailrace.service.cluster.role import Role
from tailrace.service.generation.model import LocalModel
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.http.app import create_app
from tailrace.service.http.lifecycle import Stop, listening, process_lifetime
from tailrace.service.http.state import SHUTTING_DOWN, ServerState
from tailrace.service.http.summary import summary
from tailrace.service.models import ServedModels
from tailrace.service.processes.children import FrontEnd
from tailrace.service.ranks.processes import launched_rank
from tailrace.service.settings import Settings
from tailrace.telemetry.records import Phases


def build_app(state: ServerState) -> tuple[ASGIApp, Role | None]:
    """The server's application, and with --role its part in a cluster, if its engine is here."""
    if not state.settings.role:
        return create_app(state), None
    from tailrace.service.cluster.kv_calls import KvCalls  # aiohttp is slow to import.
    from tailrace.service.cluster.worker_route import WorkerRoute

    role = None if state.settings.engine_process else KvCalls(state)
    return create_app(state, [WorkerRoute(state).route], role.lifespan if role else None), role


def run(settings: Settings, listener: socket.socket, phases: Phases) -> None:
    """Serves with the engine on a thread, until a signal. Raises EngineError if it fails."""
    vllm_names = settings.metrics_names == "vllm"
    with (
        process_lifetime(settings),
        contextlib.closing(RequestLog(settings.name, vllm_names)) as request_log,
    ):
        app, role = build_app(state := ServerState(settings, request_log))
        launched = launched_rank(settings) == 0
        with (
            listening(state, app, listener) as http,
            contextlib.closing(
                ServedModels(settings, request_log, launched, role, phases)
            ) as models,
        ):
            state.models = models
            main = models.all[0]
            leader = main.engine.leader if isinstance(main, LocalModel) else None
            http.serve(
                summary(models, http.url),
                failure=lambda: models.error,
                stop=Stop(lambda: leader and leader.asked_to_stop),
            )
            models.close(SHUTTING_DOWN)


def run_front_end(settings: Settings, listener: socket.socket, front_end: FrontEnd) -> None:
    """Like `run`, for one of the front ends of an engine that has a process of its own."""
    from tailrace.service.processes.connection import EngineConnection
    from tailrace.service.processes.state import SharedStop

    with (
        process_lifetime(settings),
        contextlib.closing(EngineConnection(settings, front_end)) as engine,
        listening(engine.state, build_app(engine.state)[0], listener) as http,
        contextlib.closing(engine.load()) as models,
    ):
        ready = None if front_end.number else engine.ask(partial(summary, url=http.url))
        stop = SharedStop(front_end, lambda: engine.has_own_requests)
        http.serve(ready, failure=lambda: models.error, stop=stop)
        models.close(SHUTTING_DOWN)
        if lost := front_end.lost_child:
            raise EngineError(lost)
