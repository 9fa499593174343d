"""Accounts for every request, however it ends: a count, a log line and a trace."""

import contextlib
import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tailrace.engine.errors import RequestError
from tailrace.service.reply import Reply
from tailrace.service.schemas import Body
from tailrace.telemetry.records import Outcome, RequestRecord, Timeline
from tailrace.telemetry.tracing import Tracing

_log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Visit:
    id: str
    operation: str
    arrived: int = field(default_factory=time.time_ns)
    reply: Reply | None = None  # Once it is admitted.


class Ledger:
    def __init__(self, model: str, tracing: Tracing | None) -> None:
        self.open: set[Visit] = set()
        self.outcomes: Counter[Outcome] = Counter()
        self._model, self._tracing = model, tracing

    @contextlib.contextmanager
    def visit(self, kind: type[Body]) -> Iterator[Visit]:
        """Spans a request from before its validation. On the way out it closes the reply."""
        self.open.add(visit := Visit(f"{kind.id_prefix}-{uuid.uuid4().hex}", kind.operation))
        error = None
        try:
            yield visit
        except Exception as raised:
            error = raised
            raise
        finally:
            if visit.reply:
                visit.reply.close()
            self._account(visit, error)
            self.open.discard(visit)
            del error  # Its traceback holds this frame.

    def _account(self, visit: Visit, error: Exception | None) -> None:
        reply = visit.reply
        outcome: Outcome = "finished" if reply and reply.finished else "cancelled"
        cause = reply.error if reply else None
        if error and not cause:
            # Not the message, which may quote the prompt.
            cause = type(error).__name__
            if isinstance(error, RequestError):
                cause = error.code or f"invalid {error.param or 'body'}"
        if cause:
            outcome = "failed" if reply else "rejected"
        self.outcomes[outcome] += 1
        choices = reply.choices if reply else ()
        record = RequestRecord(
            id=visit.id,
            operation=visit.operation,
            model=self._model,
            arrived=visit.arrived,
            ended=time.time_ns(),
            outcome=outcome,
            cause=cause,
            timeline=choices[0].request.timeline if choices else Timeline(),
            prompt_tokens=reply.prompt_tokens if reply else None,
            completion_tokens=reply.completion_tokens if reply else None,
            finish_reasons=tuple(c.finish_reason for c in choices if c.finish_reason),
        )
        fields = {
            "id": record.id,
            "seconds": round((record.ended - record.arrived) / 1e9, 3),
            "prompt_tokens": record.prompt_tokens,
            "completion_tokens": record.completion_tokens,
            "cause": cause,
        }
        _log.info("request %s", outcome, extra={"fields": fields})
        if self._tracing:
            self._tracing.record(record)
