"""A front end's connection to the engine's process, from loading to the command's end."""

import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from typing import Any, TypeVar

from tailrace.engine.errors import EngineError, StartupError
from tailrace.service.generation.reply_store import ReplyStore
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.http.lifecycle import wait
from tailrace.service.http.state import LOADING_SECONDS
from tailrace.service.models import ServedModels
from tailrace.service.processes import messages
from tailrace.service.processes.children import FrontEnd
from tailrace.service.processes.link import Link
from tailrace.service.processes.remote_models import RemoteModels
from tailrace.service.processes.state import SharedState
from tailrace.service.settings import Settings
from tailrace.telemetry.records import RequestFigures, RequestRecord

T = TypeVar("T")

_WATCH_SECONDS = 0.1


class EngineConnection:
    """Gives a front end its `state`, and watches the engine. It is its request log's `Totals`.

    Closing the first front end's connection ends all the other processes.
    """

    def __init__(self, settings: Settings, front_end: FrontEnd) -> None:
        self._front_end, self._flags = front_end, front_end.flags
        self._models: RemoteModels | None = None
        self._lost: EngineError | None = None  # The engine's process has ended.
        self._stuck: str | None = None
        self._closing = threading.Event()
        self._link = Link(front_end.socket, self._handle, self._on_close)
        self.state = SharedState(settings, RequestLog(settings.name, totals=self), self._flags)
        self.state.store = _RemoteStore(self.state.store, self._answer)
        self._link.start()

    def load(self) -> RemoteModels:
        """Waits for the engine's process and for every front end. Raises StartupError."""
        loading, state = self._link.call(messages.Describe()), self.state
        self._await_start(loading.done)
        try:
            self._models = models = RemoteModels(self._link, *loading.result())
        except EngineError as error:
            raise StartupError(f"{error} while it was loading") from None
        models.load(state.request_log)
        state.models, self._flags.loaded[self._front_end.number] = models, True
        threading.Thread(
            target=self._watch, args=[models], name="tailrace-watch", daemon=True
        ).start()
        self._await_start(lambda: state.all_loaded or self._lost)
        if self._lost:
            raise self._lost
        return models

    @property
    def has_own_requests(self) -> bool:
        """Whether the engine's process is working on a prefill for another worker."""
        return bool(self._models and self._models.status.open_requests and not self._stuck)

    def ask(self, question: Callable[[ServedModels], T]) -> T:
        """A blocking `Models.ask`."""
        answer: T = self._answer(messages.Ask(question, False))
        return answer

    def close(self) -> None:
        self._closing.set()
        self.state.request_log.close()
        self._link.close()
        if children := self._front_end.children:
            children.close(engine_is_stuck=bool(self._stuck))

    def count(self, record: RequestRecord, figures: RequestFigures) -> None:
        # The metrics read none of these, and they may hold the request's text.
        attributes = {k: v for k, v in record.attributes.items() if not k.startswith("gen_ai.")}
        plain = replace(record, trace=None, attributes=attributes, phases=(), intervals=())
        self._link.tell(messages.Ended(plain, figures))

    def prometheus_text(self) -> bytes:
        return bytes(self._answer(messages.Scrape()))

    def _answer(self, call: object) -> Any:
        answer, seconds = self._link.call(call), self.state.settings.stall_timeout + LOADING_SECONDS
        if not futures.wait([answer], seconds).done and answer.cancel():
            raise EngineError(f"the engine's process did not answer within {seconds:g} s")
        return answer.result()

    def _await_start(self, condition: Callable[[], object]) -> None:
        wait(lambda: condition() or self._front_end.lost_child)
        if not condition():
            raise StartupError(f"{self._front_end.lost_child} while the server was starting")

    def _handle(self, message: object) -> object:
        return self._models.handle(message) if self._models else None

    def _on_close(self) -> str:
        if self._closing.is_set():
            return "the engine is closed"
        self._lost = error = EngineError(self._front_end.engine_exit())
        for client in self._models.clients if self._models else ():
            client.on_exit(error)
        return str(error)

    def _watch(self, models: RemoteModels) -> None:
        tracing, reported, suspected = self.state.request_log.tracing, None, False
        while not (self._closing.wait(_WATCH_SECONDS) or models.error):
            try:
                models.check_live()
                self._stuck, suspected = None, False
            except EngineError as error:
                # It takes two looks, since this process may itself just have been suspended.
                self._stuck = str(error) if suspected and not models.error else None
                suspected = True
            for client in models.clients:
                client.stuck(self._stuck)
            if self._stuck and (silence := models.silence):
                self._link.fail_calls(silence)
            if (counts := tracing.counts) != reported:
                self._link.tell(messages.SpanCounts(reported := counts))


class _RemoteStore(ReplyStore):
    """The store of the engine's process. Each method blocks, so call it off the event loop."""

    def __init__(self, like: ReplyStore, answer: Callable[[object], Any]) -> None:
        super().__init__(like.capacity, like.seconds)
        self._answer = answer

    def keep(self, reply_id: str, record: bytes) -> None:
        if len(record) < self.capacity:
            self._answer(messages.Store("keep", (reply_id, record)))

    def get(self, reply_id: str) -> bytes | None:
        record: bytes | None = self._answer(messages.Store("get", (reply_id,)))
        return record

    def size_of(self, reply_id: str) -> int:
        return int(self._answer(messages.Store("size_of", (reply_id,))))

    def delete(self, reply_id: str) -> bool:
        return bool(self._answer(messages.Store("delete", (reply_id,))))
