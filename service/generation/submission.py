"""A request on its way to the engine, and the compiling of its grammar, which happens there."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tailrace.engine.errors import BusyError, EngineError
from tailrace.engine.request import Request
from tailrace.service.generation.thread_client import ThreadClient
from tailrace.service.structured.grammars import Grammars, Matcher
from tailrace.service.structured.threads import ThreadPool
from tailrace.service.structured.token_filter import TokenFilter
from tailrace.telemetry.records import Phases
from tailrace.telemetry.spans import RequestTrace

if TYPE_CHECKING:
    from tailrace.service.generation.model import LocalModel

_COMPILE_SECONDS = 60

Routing = Callable[["LocalModel", Sequence[Request]], Sequence[Request]]
"""Gives a decode worker's requests their prefill workers. It runs in the engine's process."""


class GrammarText(NamedTuple):
    """A grammar to compile. The fields are as in `Prepared`."""

    text: str
    param: str
    given: str


@dataclass(frozen=True, slots=True)
class Submission:
    """One client request, with names in place of whatever only the engine's process can hold."""

    requests: Sequence[Request]  # One for each choice that has yet to end.
    grammar: GrammarText | None
    adapter: str | None
    routing: Routing | None
    trace: RequestTrace | None  # Set if the spans of its steps should link to its span.
    bounded: bool  # If false, it is admitted even when the queue is full.


class GrammarCompiler:
    """Compiles one model's grammars. Requests that wait for it count towards --max-queue."""

    def __init__(self, grammars: Grammars, client: ThreadClient) -> None:
        self.compiling: set[Future[list[Matcher]]] = set()
        self._grammars, self._client = grammars, client
        # Not the event loop's default pool, where slow grammars would hold up plain requests.
        self._threads = ThreadPool("tailrace-grammar", 2)

    async def constrain(self, submission: Submission, phases: Phases) -> list[Request]:
        """The requests with their grammars, each past the reply that another worker began."""
        requests = list(submission.requests)
        if grammar := submission.grammar:
            self._client.check_capacity(len(self.compiling), submission.bounded)
            with phases("grammar.compile", characters=len(grammar.text)):
                matchers = await self._compile(grammar, len(requests))
            requests = list(map(_with_matcher, requests, matchers))
        for request in requests:
            if isinstance(bound := request.grammar, Matcher | TokenFilter):
                request.timeline.grammar_seconds = partial(getattr, bound, "seconds")
                if request.reply:
                    bound.advance(*request.reply)
        return requests

    async def _compile(self, grammar: GrammarText, count: int) -> list[Matcher]:
        client, (text, param, given) = self._client, grammar
        work = partial(self._grammars.matchers, text, param, count, client.wake, given)
        self.compiling.add(job := self._threads.submit(work))
        compiled, deadline = asyncio.wrap_future(job), time.monotonic() + _COMPILE_SECONDS
        try:
            while not (await asyncio.wait([compiled], timeout=0.1))[0]:
                if client.error:
                    raise EngineError(str(client.error))
                if time.monotonic() > deadline:
                    raise BusyError(f"the grammar was not compiled within {_COMPILE_SECONDS} s")
            return compiled.result()
        finally:
            compiled.cancel()
            self.compiling.discard(job)


def _with_matcher(request: Request, matcher: Matcher) -> Request:
    if isinstance(request.grammar, TokenFilter):
        request.grammar.matcher = matcher
        return request
    return replace(request, grammar=matcher)
