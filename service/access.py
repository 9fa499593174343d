"""Who may call the server: the API key and CORS."""

import hashlib
import hmac
import logging

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tailrace.service.page import page
from tailrace.service.responses import json_response
from tailrace.service.routes import HEALTH, READY
from tailrace.service.settings import Settings
from tailrace.service.wire import error_body

_log = logging.getLogger(__name__)


class _KeyGuard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        # Digests are compared, so that the time taken doesn't give away the key's length either.
        self._app, self._digest = app, hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        matches = hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)
        if (matches and scheme.lower() == b"bearer") or scope["path"] in (HEALTH.path, READY.path):
            await self._app(scope, receive, send)
            return
        if "visit" in scope:
            scope["visit"].refusal = "invalid_api_key"
        else:
            _log.info("request unauthorized", extra={"fields": {"path": scope["path"][:200]}})
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        body = error_body(401, message, code="invalid_api_key")
        response = json_response(body, 401, {"www-authenticate": "Bearer"})
        # A browser can't send the key for a page. This one is static, and asks for it.
        await (page(401) if scope["path"] == "/" else response)(scope, receive, send)


def guards(settings: Settings) -> list[Middleware]:
    """CORS comes first, since a browser's preflight carries no key."""
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.origins_allowed,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "x-trace-id", "retry-after"],
    )
    key = [Middleware(_KeyGuard, settings.api_key)] if settings.api_key else []
    return [cors, *key] if settings.cors_origins else key
