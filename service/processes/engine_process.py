"""The engine's process. It loads the models as a server of one process does, but has no HTTP.

It also keeps what all front ends must see alike: the queue, adapters, metrics and stored replies.
"""

import asyncio
import contextlib
import socket
import threading
import weakref
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import uvloop

from tailrace.engine.errors import BusyError, EngineError, RequestError, StartupError
from tailrace.engine.pooling.interface import Vectors
from tailrace.service.generation.model import LocalModel
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.http.connections import raise_file_limit
from tailrace.service.http.lifecycle import process_lifetime, tune_interpreter, wait
from tailrace.service.http.state import SHUTTING_DOWN
from tailrace.service.models import Local, ServedModels
from tailrace.service.pooling.model import LocalPooler
from tailrace.service.processes import messages
from tailrace.service.processes.children import Flags
from tailrace.service.processes.feed import FedStream, Feed, link_back, trace_of
from tailrace.service.processes.link import Link, portable
from tailrace.service.processes.messages import Description, ModelStatus, Status
from tailrace.service.processes.state import SharedState
from tailrace.service.ranks.processes import launched_rank, on_signals
from tailrace.service.settings import Settings
from tailrace.telemetry.records import Phase, Phases

if TYPE_CHECKING:
    from tailrace.service.cluster.kv_calls import KvCalls

_STATUS_SECONDS = 0.1
_ACK_SECONDS = 5  # A front end that is later than this still reads the status before all else.


def run(settings: Settings, sockets: Sequence[socket.socket], flags: Flags, phases: Phases) -> None:
    """Serves the front ends until the first of them has closed its socket."""
    raise_file_limit(settings.max_connections)  # A decode worker has a socket for each prefill.
    vllm_names = settings.metrics_names == "vllm"
    with (
        process_lifetime(settings),
        contextlib.closing(RequestLog(settings.name, vllm_names)) as request_log,
        contextlib.ExitStack() as stack,
    ):
        state, role = SharedState(settings, request_log, flags), None
        if settings.role:
            from tailrace.service.cluster.kv_calls import KvCalls  # aiohttp is slow to import.

            role = KvCalls(state)
        request_log.tracing.on_step, leader = link_back, None
        server = stack.enter_context(contextlib.closing(_Server(state, sockets, role)))
        try:
            models = ServedModels(settings, request_log, launched_rank(settings) == 0, role, phases)
        except StartupError as error:
            on_signals(lambda *_: None)
            server.loaded.set_exception(error)
        else:
            stack.callback(models.close, SHUTTING_DOWN)
            # Open requests still need the engine, so a signal only asks the front ends to drain.
            on_signals(lambda *_: setattr(state, "draining", True))
            tune_interpreter()
            state.models, main = models, models.all[0]
            leader = main.engine.leader if isinstance(main, LocalModel) else None
            server.loaded.set_result(models)

        def ended() -> bool:
            state.draining = bool(leader and leader.asked_to_stop)
            return server.front_ends[0].gone

        wait(ended)


class _Server:
    """Answers the front ends on an event loop, which has a thread of its own."""

    def __init__(
        self, state: SharedState, sockets: Sequence[socket.socket], role: "KvCalls | None"
    ) -> None:
        self.state, self.loop = state, uvloop.new_event_loop()
        self.loaded: Future[ServedModels] = Future()
        self.loaded.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self.front_ends = [_FrontEnd(self, number, own) for number, own in enumerate(sockets)]
        self._closing = False
        run = partial(self.loop.run_until_complete, self._serve(role))
        self._thread = threading.Thread(target=run, name="tailrace-calls", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._thread.join(_ACK_SECONDS)

    def status(self) -> Status:
        models = self.loaded.result().all
        return Status([*map(_status_of, models)], len(self.state.request_log.open))

    async def publish(self) -> None:
        """Returns once every front end has the present status."""
        status = self.status()
        calls = (asyncio.wrap_future(each.link.call(status)) for each in self.front_ends)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), _ACK_SECONDS)

    async def _serve(self, role: "KvCalls | None") -> None:
        async with role.lifespan() if role else contextlib.nullcontext():
            for front_end in self.front_ends:
                front_end.link.start()
            while not self._closing:
                self._report()
                await asyncio.sleep(_STATUS_SECONDS)

    def _report(self) -> None:
        # None listens before the models have loaded, which `status` would wait for.
        if listening := [each for each in self.front_ends if each.listening]:
            status = self.status()
            for front_end in listening:
                front_end.report(status)


def _status_of(model: Local) -> ModelStatus:
    client = model.engine_client
    status = ModelStatus(str(client.error) if client.error else None, client.stalled_seconds)
    if isinstance(model, LocalModel):
        status.refusal, status.weight_version = model.engine_client.refusal, model.weight_version
        status.adapters = [*model.adapter_names]
        try:
            model.engine_client.check_capacity()
        except EngineError as error:
            status.queue_full = isinstance(error, BusyError)
    return status


async def _cancelled_late(work: Awaitable[None]) -> None:
    """A peer hangs up once it has the last part. The work must first learn that it was written."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    finally:
        task.cancel()


class _FrontEnd:
    """Handles one front end's messages. Each becomes a task, and the tasks begin in order."""

    def __init__(self, server: _Server, number: int, own: socket.socket) -> None:
        def schedule(message: object) -> Future[Any]:
            return asyncio.run_coroutine_threadsafe(self._handle(message), server.loop)

        def on_close() -> str:
            asyncio.run_coroutine_threadsafe(self._drop(), server.loop)
            return f"front end {number} has ended"

        self.link, self.gone = Link(own, schedule, on_close), False
        self._server, self._number = server, number
        self._feeds: list[Feed] = []  # One for each model, once they have loaded.

    @property
    def _models(self) -> ServedModels:
        """A front end asks nothing about them until it has had their descriptions."""
        return self._server.loaded.result(0)

    @property
    def listening(self) -> bool:
        return bool(self._feeds) and not self.gone

    def report(self, status: Status) -> None:
        self.link.tell(status)
        for feed in self._feeds:
            if feed.timelines:  # A long prompt takes many steps that have no output.
                feed.send([])

    async def _handle(self, message: object) -> object:
        server, log = self._server, self._server.state.request_log
        match message:
            case messages.Submit():
                return await self._submit(message)
            case messages.CheckQueue(model):
                self._generator(model).engine_client.check_capacity()
            case messages.Ended(record, figures):
                log.count(record, figures)
            case messages.Release(model, request_ids):
                self._release(model, request_ids)
            case messages.Pause(model, request_ids, paused):
                self._generator(model).engine_client.pause(request_ids, paused)
            case messages.Pool():
                return await self._pool(message)
            case messages.Store(method, arguments):
                return getattr(server.state.store, method)(*arguments)
            case messages.Scrape():
                return await asyncio.to_thread(log.prometheus_text)
            case messages.SpanCounts(counts):
                log.tracing.other_counts = log.tracing.other_counts | {self._number: counts}
            case messages.Ask(question, blocks):
                try:
                    return await self._models.ask(question, blocks)
                finally:
                    if blocks:
                        await server.publish()
            case messages.Relay(number, work):
                await _cancelled_late(work(self._models, partial(self._write, number)))
            case messages.Describe():
                await asyncio.wrap_future(server.loaded)
                self._feeds = [Feed(self.link, *each) for each in enumerate(self._models.all)]
                described = [Description(each.facts, each.text_files) for each in self._models.all]
                return described, server.status()
        return None

    async def _submit(self, call: messages.Submit) -> tuple[list[Phase], Exception | None]:
        feed, phases = self._feeds[call.model], Phases()
        submission = replace(call.submission, trace=trace_of(call.span, self.link))
        with contextlib.ExitStack() as held:
            for request in submission.requests:
                feed.watch(request.id, request.timeline, held)
            try:
                stream = FedStream(feed)
                await self._generator(call.model).submit(submission, stream, phases, held)
            except (EngineError, RequestError) as error:
                return phases.done, portable(error)
            # The engine client drops the stream with the last of its choices.
            weakref.finalize(stream, held.pop_all().close)
            feed.send([])
        return phases.done, None

    async def _pool(self, call: messages.Pool) -> Vectors:
        model, feed = self._models.all[call.model], self._feeds[call.model]
        assert isinstance(model, LocalPooler)
        job = model.engine_client.submit(call.inputs, trace_of(call.span, self.link))
        with contextlib.ExitStack() as held:
            held.callback(model.engine_client.release, job)
            feed.watch(call.request_id, job.timeline, held)
            held.callback(feed.send, [])
            await asyncio.wrap_future(job.done)
        return job.vectors

    async def _write(self, relay: int, data: bytes) -> None:
        await asyncio.wrap_future(self.link.call(messages.Part(relay, data)))

    async def _drop(self) -> None:
        for number, feed in enumerate(self._feeds):
            if isinstance(self._models.all[number], LocalModel):
                self._release(number, list(feed.timelines))
        self.gone = True

    def _release(self, model: int, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            self._generator(model).engine_client.release(request_id)

    def _generator(self, number: int) -> LocalModel:
        model = self._models.all[number]
        assert isinstance(model, LocalModel)
        return model
