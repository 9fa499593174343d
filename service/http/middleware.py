"""Around the routes of a server or a router: probes, metrics, the page, guards and accounts."""

from collections.abc import Callable, Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, StatelessLifespan

from tailrace.engine.errors import EngineError, RequestError
from tailrace.service.http.asgi import HEALTH, READY, error_response, json_response
from tailrace.service.http.auth import guards
from tailrace.service.http.page import page
from tailrace.service.http.request_ids import RequestIdMiddleware
from tailrace.service.http.state import AppState
from tailrace.service.openai.replies import Status

_PROMETHEUS = "text/plain; version=0.0.4"


def with_middleware(
    state: AppState, routes: Sequence[Route], lifespan: StatelessLifespan[Starlette] | None = None
) -> ASGIApp:
    async def probe(check: Callable[[], None], _: Request) -> Response:
        check()
        return json_response(Status())

    def metrics(_: Request) -> Response:
        return Response(state.request_log.metrics.prometheus_text(), media_type=_PROMETHEUS)

    own = [
        Route(HEALTH, partial(probe, state.check_live)),
        Route(READY, partial(probe, state.check_ready)),
        Route("/metrics", metrics),
        Route("/", lambda _: page()),
    ]
    # Starlette logs an error that only the `Exception` handler catches.
    expected = (RequestError, EngineError, HTTPException, ClientDisconnect)
    app = Starlette(
        routes=[*routes, *own],
        middleware=guards(state.settings),
        exception_handlers=dict.fromkeys((*expected, Exception), error_response),
        lifespan=lifespan,
    )
    return RequestIdMiddleware(
        app, state.request_log
    )  # Outermost, so that it also sees an unexpected error's 500.
