"""One routed request, from worker to worker until the client has all of its reply."""

import asyncio
import contextlib
import logging
import secrets
import time

from starlette.types import Message, Send

from tailrace.engine.errors import BusyError, EngineError, RequestError, one_line
from tailrace.service.cluster.affinity import Prefixes
from tailrace.service.cluster.messages import Admitted, Chunk, Facts, Generate, Peer, Start, Summary
from tailrace.service.cluster.rpc import RefusedError, RpcResponse
from tailrace.service.cluster.worker_pool import NO_WORKER, Worker, WorkerPool
from tailrace.service.generation.request_log import RequestContext, RequestLog
from tailrace.service.http import asgi
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.service.http.state import LOADING_SECONDS

_log = logging.getLogger(__name__)
_SPARE_FAILURES = 2  # Beyond a few for each worker. The request itself may be what ends them.


class _UnreadError(Exception):
    pass


def raised_by(refusal: RefusedError) -> Exception:
    """The error that gives the client the worker's own answer."""
    detail = refusal.body.error
    if refusal.status in (400, 404):
        return RequestError(detail.message, detail.param, detail.code)
    return (BusyError if refusal.status == 429 else EngineError)(detail.message)


class RoutedRequest:
    def __init__(
        self,
        pool: WorkerPool,
        ctx: RequestContext,
        call: Generate,
        prefixes: Prefixes,
        streamed: bool,
    ) -> None:
        self.summary: Summary | None = None
        self.first_token: int | None = None
        self.error: Exception | None = None
        self.call, self.began = call, time.time_ns()
        self._pool, self._ctx, self._prefixes, self._streamed = pool, ctx, prefixes, streamed
        self._model: Facts | None = None  # Once a worker has admitted it.
        self._refusals: dict[Peer, Exception] = {}  # Since it was last admitted.
        self._responded = False

    async def run(self, send: Send) -> None:
        self._client = send
        try:
            await self._travel()
        except _UnreadError:
            self.error = TimeoutError(f"the client read nothing for {asgi.READER_SECONDS} s")
        except (EngineError, RequestError) as error:
            await self.fail(error)

    async def fail(self, error: Exception) -> None:
        """Raises it, unless the client has had its status."""
        self.error = error
        if not self._responded:
            raise error
        # A bare close would look like success.
        endpoint = ENDPOINTS[self.call.path]
        last = endpoint.error_event(endpoint.error_body(500, str(error), None, None))
        await self._send({"type": "http.response.body", "body": last})

    async def _travel(self) -> None:
        for _ in range(3 * len(self._pool.decode) + _SPARE_FAILURES):
            worker = await self._choose()
            peer = worker.peer
            with self._ctx.phases("route", worker=worker.url) as noted:
                noted["resumed_tokens"] = sum(map(len, self.call.emitted)) or None
                try:
                    return await self._ask(worker)
                except OSError as raised:
                    error = raised
                if isinstance(error, RefusedError) and error.status in (400, 404):
                    raise raised_by(error)
                noted["error"] = cause = one_line(error)
            if isinstance(error, RefusedError):
                self._refusals[peer] = raised_by(error)
            elif worker.state == "ready" and worker.peer == peer:
                worker.enter("unreachable", cause)
            if not isinstance(self._refusals.get(peer), BusyError):
                worker.doubted.set()
                sent = sum(map(len, self.call.emitted))
                fields = {"id": self.call.id, "url": worker.url, "tokens": sent, "reason": cause}
                _log.warning("a request lost its worker", extra={"fields": fields})
        raise EngineError(f"the request has lost too many decode workers; the last: {cause}")

    async def _choose(self) -> Worker:
        pool, refusals, keepalive = self._pool, self._refusals, self.call.keepalive
        since = written = time.monotonic()
        while not (worker := pool.for_decode(self._prefixes, self._model, refusals)):
            for error in refusals.values():
                if isinstance(error, BusyError):
                    raise error
            starting = any(w.state in ("unknown", "loading") for w in pool.decode)
            patience = LOADING_SECONDS if starting else pool.limit if self.call.admitted else 0
            if (now := time.monotonic()) - since >= patience:
                raise next(reversed(refusals.values()), EngineError(NO_WORKER))
            if self._responded and 0 < keepalive < now - written:
                written, comment = now, {"body": asgi.KEEP_ALIVE, "more_body": True}
                await self._send({"type": "http.response.body", **comment})
            await asyncio.sleep(0.05)
        return worker

    async def _ask(self, worker: Worker) -> None:
        call, prefixes = self.call, self._prefixes
        prefillers = self._pool.for_prefill(prefixes, worker)
        call.prefill = [prefiller.peer for prefiller in prefillers]
        call.lost_seconds = (time.time_ns() - self.began) / 1e9 if call.admitted else 0
        with worker.taking(prefixes), contextlib.ExitStack() as prefilling:
            for prefiller in prefillers[:1]:
                prefilling.enter_context(prefiller.taking(prefixes))
            async with worker.watched(), self._pool.rpc.call(worker.url, call, None) as answer:
                self._ctx.trace_id = (await answer.next(Admitted)).trace_id
                call.admitted, self._model = True, worker.status.model
                self._refusals.clear()
                await self._relay(answer, prefilling)

    async def _relay(self, answer: RpcResponse, prefilling: contextlib.ExitStack) -> None:
        """A whole reply is sent only once it is all here, so another worker can start it anew."""
        call, start = self.call, None
        while not self.summary:
            frame: Start | Chunk = await answer.next(Start | Chunk)  # type: ignore[arg-type]
            if isinstance(frame, Start):
                start = frame
                if self._streamed:
                    await self._respond(start)
                continue
            if frame.token:
                prefilling.close()
                self.first_token = self.first_token or time.time_ns()
            if not (start and frame.data):
                continue
            await self._respond(start)
            more = frame.summary is None
            await self._send({"type": "http.response.body", "body": frame.data, "more_body": more})
            call.opened, self.summary = True, frame.summary
            if frame.token:
                choice, token = frame.token
                call.emitted += ([] for _ in range(len(call.emitted), choice + 1))
                call.emitted[choice].append(token)

    async def _respond(self, start: Start) -> None:
        if not self._responded:
            head = {"status": start.status, "headers": start.headers}
            await self._send({"type": "http.response.start", **head})
            self._responded = True

    async def _send(self, message: Message) -> None:
        """uvicorn waits before it writes, so a cancellation leaves the message unsent."""
        try:
            async with asyncio.timeout(asgi.READER_SECONDS):
                await self._client(message)
        except TimeoutError:
            raise _UnreadError from None


def new_call(
    path: str, data: bytes, ctx: RequestContext, request_log: RequestLog, keepalive: float
) -> Generate:
    """All that must stay the same from one worker to the next is fixed here."""
    trace = request_log.tracing.carrier(ctx.trace)
    seed = secrets.randbits(63)
    return Generate(path, data, ctx.id, ctx.created, seed, keepalive, trace=trace)
