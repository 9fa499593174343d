"""Starts tracking each generation request on arrival, and puts its ids on the response."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace.service.generation.request_log import RequestLog
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.telemetry.records import Attributes


class RequestIdMiddleware:
    """Sets `scope["request_context"]`, and adds the x-request-id and x-trace-id headers."""

    def __init__(self, app: ASGIApp, request_log: RequestLog) -> None:
        self._app, self._request_log = app, request_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in ENDPOINTS:
            await self._app(scope, receive, send)
            return

        async def send_with_ids(message: Message) -> None:
            if message["type"] == "http.response.start":
                ctx.status = message["status"]
                ids = {b"x-request-id": ctx.id, b"x-trace-id": ctx.trace_id}
                added = ((name, value.encode()) for name, value in ids.items() if value)
                message["headers"] = [*message["headers"], *added]
            await send(message)

        headers = Headers(scope=scope)
        client, server = (scope.get(side) or (None, None) for side in ("client", "server"))
        http: Attributes = {
            "http.request.method": "POST",
            "http.route": scope["path"],
            "url.path": scope["path"],
            "url.scheme": scope["scheme"],
            "network.protocol.version": scope["http_version"],
            "client.address": client[0],
            "server.port": server[1],
            "user_agent.original": headers.get("user-agent", "")[:256] or None,
        }
        with self._request_log.track(ENDPOINTS[scope["path"]], http, headers) as ctx:
            scope["request_context"] = ctx
            await self._app(scope, receive, send_with_ids)
