"""Sends one model's outputs and timelines from the engine's process to one front end."""

import contextlib
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Self

from opentelemetry.trace import NonRecordingSpan, SpanContext

from tailrace.engine.request import Failure, Output
from tailrace.service.generation.engine_client import Stream
from tailrace.service.models import Local
from tailrace.service.processes.link import Link
from tailrace.service.processes.messages import Linked, Step
from tailrace.telemetry.records import StepRecord
from tailrace.telemetry.spans import RequestTrace
from tailrace.telemetry.timeline import PromptClock, Timeline


class Feed:
    """Only timelines that have changed are sent, so a step costs the same however many wait."""

    def __init__(self, link: Link, number: int, model: Local) -> None:
        self.timelines: dict[str, Timeline] = {}  # Of its open requests, by id.
        self._link, self._number, self._engine = link, number, model.engine_client
        self._changed: set[str] = set()
        self._clock, self._lock = PromptClock(), threading.Lock()

    def watch(self, request_id: str, timeline: Timeline, held: contextlib.ExitStack) -> None:
        """Keeps the front end's copy of the timeline up to date, until `held` closes."""
        self.timelines[request_id] = timeline
        held.callback(self.timelines.pop, request_id, None)
        timeline.on_mark = partial(self._changed.add, request_id)
        if timeline.stage:
            timeline.on_mark()

    def send(self, outputs: list[Output | Failure]) -> None:
        """Any thread may call it."""
        with self._lock:
            updates = {}
            for request_id in [self._changed.pop() for _ in range(len(self._changed))]:
                if timeline := self.timelines.get(request_id):
                    updates[request_id], self._clock = timeline.update(), timeline.clock
                    if not timeline.settled:
                        self._changed.add(request_id)
            error = str(self._engine.error) if self._engine.error else None
            self._link.tell(Step(self._number, outputs, updates, self._clock, error))


class FedStream(Stream):
    """The engine's end of a `TokenStream` that is in a front end."""

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        self._feed = feed

    def deliver(self, streams: list[Self], outputs: list[Output | Failure]) -> None:
        self._feed.send(outputs)


@dataclass(slots=True, eq=False, kw_only=True)
class _FrontEndTrace(RequestTrace):
    link: Link


def trace_of(span: SpanContext | None, link: Link) -> RequestTrace | None:
    """Stands for a request's span, which is open in the front end at the link's other end."""
    return _FrontEndTrace(NonRecordingSpan(span), link=link) if span else None


def link_back(step: StepRecord) -> None:
    """Tells front ends of a step's span. That reaches them before the step's outputs do."""
    requests = defaultdict(list)
    for trace in dict.fromkeys(entry.trace for entry in step.entries):
        if isinstance(trace, _FrontEndTrace):
            requests[trace.link].append(trace.span.get_span_context().span_id)
    for link, spans in requests.items():
        link.tell(Linked(step.ids, step.end, spans))
