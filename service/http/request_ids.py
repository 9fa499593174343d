"""Starts tracking each request that runs a model on arrival, and puts its ids on the response.

A request to any other route is logged only if it is refused.
"""

import logging
import string
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace.service.generation.request_log import RequestLog, quoted
from tailrace.service.http.asgi import HEALTH, READY
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.telemetry.records import Attributes

_log = logging.getLogger(__name__)
_HEADER_SAFE = string.punctuation.replace("%", "")  # The rest of a client's id is percent-encoded.


class RequestIdMiddleware:
    """Sets `scope["request_context"]`, and adds the x-request-id and x-trace-id headers."""

    def __init__(self, app: ASGIApp, request_log: RequestLog) -> None:
        self._app, self._request_log = app, request_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in ENDPOINTS:
            await self._app(scope, receive, _logging_refusals(scope, send))
            return

        async def send_with_ids(message: Message) -> None:
            if message["type"] == "http.response.start":
                ctx.status = message["status"]
                reply_id = quote(ctx.reply_id, _HEADER_SAFE, errors="replace")
                ids = {b"x-request-id": reply_id, b"x-trace-id": ctx.trace_id}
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
            ctx.client_request_id = quoted(headers.get("x-request-id"))
            # No middleware changes a body, and each would add to the cost of every token.
            scope["request_context"], scope["send_body"] = ctx, send
            try:
                await self._app(scope, receive, send_with_ids)
            finally:
                # An idle connection keeps its last scope, and would keep the prompt with it.
                del scope["request_context"], scope["send_body"]


def _logging_refusals(scope: Scope, send: Send) -> Send:
    async def logged(message: Message) -> None:
        status = message["status"] if message["type"] == "http.response.start" else 0
        # A probe's 503 is its answer, not a refusal.
        if status >= 400 and not (status == 503 and scope["path"] in (HEALTH, READY)):
            refusal = scope.get("refusal")
            fields = {
                "client_request_id": quoted(Headers(scope=scope).get("x-request-id")),
                "method": scope["method"],
                "path": quoted(scope["path"]),
                "status": status,
                "reason": refusal and refusal.reason,
                "param": refusal and refusal.param,
            }
            outcome = {401: "unauthorized", 500: "failed"}.get(status, "rejected")
            _log.info("request %s", outcome, extra={"fields": fields})
        await send(message)

    return logged
