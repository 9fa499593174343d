"""`tailrace route`: the server's API in front of prefill and decode workers. It loads no model."""

import asyncio
import contextlib
import shlex
import socket
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any, get_args

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Scope, Send

from tailrace.engine.errors import EngineError, StartupError, one_line
from tailrace.service.cluster.affinity import Prefixes
from tailrace.service.cluster.messages import Chunk, Query
from tailrace.service.cluster.routed_request import RoutedRequest, client_error, new_call
from tailrace.service.cluster.router_log import RouterLog
from tailrace.service.cluster.rpc import RefusedError
from tailrace.service.cluster.worker_pool import NO_WORKER, WorkerPool, ready
from tailrace.service.generation.dialect import Endpoint
from tailrace.service.generation.reply_store import ReplyStore
from tailrace.service.generation.work_pool import WorkPool
from tailrace.service.http.asgi import ModelRoute, answer_query, json_response
from tailrace.service.http.body_budget import BodyBudget
from tailrace.service.http.endpoints import COUNTING, ENDPOINTS
from tailrace.service.http.lifecycle import listening, process_lifetime, wait
from tailrace.service.http.middleware import with_middleware
from tailrace.service.http.state import SHUTTING_DOWN, new_store
from tailrace.service.http.stored import decode_with_history, stored_routes
from tailrace.service.settings import RouterSettings
from tailrace.telemetry.records import Outcome

_QUERIES = {
    "/v1/models": "GET",
    "/v1/models/{name:path}": "GET",
    "/tokenize": "POST",
    "/detokenize": "POST",
    "/tokenizer_info": "GET",
    "/openapi.json": "GET",
    **{endpoint.path: "POST" for endpoint in COUNTING},
}


def _read(endpoint: Endpoint[Any], fields: object) -> tuple[Prefixes, bool, str | None]:
    """A request's prefixes, whether its reply is streamed, and any id that it asks for."""
    body = endpoint.parse(fields)
    return Prefixes.of(endpoint.prompt_fields(body)), bool(body.stream), body.request_id


@dataclass(slots=True)
class Router:
    """The router's HTTP application and its state."""

    settings: RouterSettings
    request_log: RouterLog
    pool: WorkerPool
    draining: bool = False
    bodies: BodyBudget = field(default_factory=BodyBudget)
    work: WorkPool = field(default_factory=WorkPool)
    store: ReplyStore = field(init=False)
    _deadlines: set[asyncio.Timeout] = field(default_factory=set)
    _loop: asyncio.AbstractEventLoop | None = None

    def __post_init__(self) -> None:
        self.store = new_store(self.settings)

    @property
    def takes_images(self) -> bool:
        return any(w.status.model.get("images", "off") != "off" for w in ready(self.pool.decode))

    def check_live(self) -> None:
        """Always passes, since restarting the router would not fix a worker."""

    def check_ready(self) -> None:
        if self.draining or not ready(self.pool.decode):
            raise EngineError(SHUTTING_DOWN if self.draining else NO_WORKER)

    def app(self) -> ASGIApp:
        routes = [
            *(
                Route(path, ModelRoute(self, partial(self._complete, path)), methods=["POST"])
                for path in ENDPOINTS
            ),
            *(Route(p, partial(self._query, p), methods=[m]) for p, m in _QUERIES.items()),
            *stored_routes(self),
            Route("/v1/runtime", self._runtime),
        ]
        return with_middleware(self, routes, self.pool.probing)

    def abort_requests(self) -> None:
        """Ends every open request with an error. Any thread may call it."""

        def end() -> None:
            while self._deadlines:
                self._deadlines.pop().reschedule(0)

        with contextlib.suppress(RuntimeError):  # The loop has closed, and its requests with it.
            if self._loop:
                self._loop.call_soon_threadsafe(end)

    async def _complete(self, path: str, data: bytes, scope: Scope, send: Send) -> None:
        self._loop, ctx = asyncio.get_running_loop(), scope["request_context"]
        prefixes, streamed = Prefixes([], 0), False  # An embedder has no cache and no prefill.
        if isinstance(endpoint := ENDPOINTS[path], Endpoint):
            read = partial(_read, endpoint)
            (prefixes, streamed, asked), data, _ = await decode_with_history(
                self, endpoint, data, read
            )
            ctx.take_request_id(endpoint, asked)
        call = new_call(path, data, ctx, self.request_log, self.settings.sse_keepalive)
        routed = RoutedRequest(
            self.pool, ctx, call, prefixes, streamed, self.settings.send_timeout, self.store
        )
        self.request_log.routed_requests[ctx] = routed
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                try:
                    await routed.run(send)
                finally:
                    self._deadlines.discard(deadline)
        except TimeoutError:
            await routed.fail(EngineError(SHUTTING_DOWN))

    async def _query(self, path: str, request: Request) -> Response:
        return await answer_query(self, request, partial(self._ask_workers, path, request))

    async def _ask_workers(self, path: str, request: Request, body: bytes) -> Response:
        guarded = ["guarded"] if path == "/openapi.json" and self.settings.api_key else []
        query, cause = Query(path, [*request.path_params.values(), *guarded], body), NO_WORKER
        for worker in sorted(ready(self.pool.decode), key=lambda worker: worker.load):
            try:
                async with worker.abortable():
                    answer = await self.pool.rpc.ask(worker.url, query, Chunk, None)
                return Response(answer.data, media_type="application/json")
            except OSError as error:
                if isinstance(error, RefusedError) and error.status in (400, 404):
                    raise client_error(error) from None
                cause = f"no decode worker answered: {one_line(error)}"
        raise EngineError(cause)

    async def _runtime(self, _: Request) -> Response:
        """The counts are summed over the ready workers, as of their latest probes."""
        pool = self.pool
        statuses = [worker.status for worker in ready(pool.workers)]

        def total(name: str, *keys: str) -> dict[str, int]:
            sums = Counter(dict.fromkeys(keys, 0))
            for status in statuses:
                sums.update(getattr(status.counts, name))
            return sums

        blocks = total("blocks", "active", "cached", "free")
        outcomes = {outcome: self.request_log.outcomes[outcome] for outcome in get_args(Outcome)}
        return json_response(
            {
                "version": version("tailrace"),
                "model": pool.name,
                "kernels": ", ".join(sorted({status.kernels for status in statuses})),
                "cluster": {"role": "router", "workers": self._workers(), "pairs": self._pairs()},
                "kv_cache": {
                    "total_blocks": sum(blocks.values()),
                    "active_blocks": blocks["active"],
                    "cached_blocks": blocks["cached"],
                },
                "requests": total("requests", "running", "waiting", "paused") | outcomes,
                "tokens": total("tokens", "prompt", "cached", "generated"),
                "spans": self.request_log.tracing.counts,
            }
        )

    def _workers(self) -> list[dict[str, Any]]:
        shown = ("url", "role", "state", "reason", "load", "requests")
        return [{name: getattr(worker, name) for name in shown} for worker in self.pool.workers]

    def _pairs(self) -> list[dict[str, Any]]:
        return [
            {"prefill": p.url, "decode": d.url, "transceiver": pair.transceiver}
            | {"reason": pair.reason}
            for d in self.pool.decode
            for p in self.pool.prefill
            if (pair := d.pair(p))
        ]

    def summary(self, url: str) -> str:
        rows = [
            f"  {w.role:9}{w.url} is {w.state}{f' ({w.reason})' if w.reason else ''}"
            for w in self.pool.workers
        ]
        choices = {(pair["transceiver"] or "none", pair["reason"]) for pair in self._pairs()}
        rows += [f"  {'transfer':9}{name} ({reason})" for name, reason in sorted(choices)]
        key = ' -H "Authorization: Bearer $TAILRACE_API_KEY"' if self.settings.api_key else ""
        rows.append(f"  {'try':9}curl {shlex.quote(f'{url}/v1/runtime')}{key}")
        return "\n".join([f"Tailrace is ready at {url}", *rows])


def run(settings: RouterSettings, listener: socket.socket) -> None:
    """Routes requests until a signal arrives.

    Workers may come and go, but startup fails if they are misconfigured so that no prompt could be
    transferred.
    """
    vllm_names = settings.metrics_names == "vllm"
    with process_lifetime(settings), contextlib.closing(RouterLog(vllm_names)) as request_log:
        router = Router(settings, request_log, pool := WorkerPool(settings, request_log.rename))
        # Each request has a connection to its client, and another to a worker.
        with listening(router, router.app(), listener, files_each=2) as web:
            deadline = time.monotonic() + settings.worker_timeout
            wait(lambda: pool.settled or time.monotonic() > deadline)
            if pool.fatal_error:
                raise StartupError(pool.fatal_error)
            web.serve(router.summary(web.url))
            router.abort_requests()
