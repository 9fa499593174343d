"""The models as a front end has them: their tokenizers are here, and their engines are not."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TypeVar

import numpy as np

from tailrace.engine.errors import EngineError
from tailrace.engine.pooling.interface import PoolingInput
from tailrace.engine.pooling.queue import Job
from tailrace.service.generation.engine_client import Stream
from tailrace.service.generation.request_log import RequestContext, RequestLog
from tailrace.service.generation.served_model import ModelFacts, ServedModel
from tailrace.service.generation.submission import Submission
from tailrace.service.generation.text_files import TextFiles
from tailrace.service.models import Models, ServedModels, Write
from tailrace.service.pooling.model import PoolerFacts, ServedPooler
from tailrace.service.processes import messages
from tailrace.service.processes.link import Link
from tailrace.service.processes.messages import Description, Status
from tailrace.service.processes.process_client import ProcessClient
from tailrace.service.structured.grammars import Grammars
from tailrace.telemetry.records import Phases

T = TypeVar("T")

_LATE_SECONDS = 1  # A status may be this late before the silence counts towards --stall-timeout.


class RemoteModel(ServedModel):
    """A model that generates, in the engine's process."""

    def __init__(
        self, facts: ModelFacts, files: TextFiles, client: ProcessClient, request_log: RequestLog
    ) -> None:
        self._client, tokenizer = client, files.tokenizer()
        template = files.chat_template(tokenizer, facts.settings.trust_control_tokens)
        grammars = Grammars(tokenizer, facts.end_tokens)
        super().__init__(facts, tokenizer, template, grammars, request_log)

    @property
    def engine_client(self) -> ProcessClient:
        return self._client

    @property
    def adapter_names(self) -> Collection[str]:
        return self._client.status.adapters

    async def submit(
        self, submission: Submission, stream: Stream, phases: Phases, held: contextlib.ExitStack
    ) -> None:
        await self._client.submit(submission, stream, phases, held)

    def close(self, reason: str = "the engine is closed") -> None:
        self._client.on_exit(EngineError(reason))
        super().close(reason)


class RemotePooler(ServedPooler):
    """An embedder or a reranker, in the engine's process."""

    def __init__(self, facts: PoolerFacts, files: TextFiles, client: ProcessClient) -> None:
        super().__init__(facts, files.tokenizer())
        self._client = client

    @property
    def engine_client(self) -> ProcessClient:
        return self._client

    def close(self, reason: str = "the engine is closed") -> None:
        self._client.on_exit(EngineError(reason))

    async def _compute(
        self, inputs: list[PoolingInput], ctx: RequestContext, held: contextlib.ExitStack
    ) -> Job:
        ctx.job = job = Job(inputs, np.empty(0, np.float32))
        try:
            await self._client.pool(ctx.id, job, ctx.linked_trace, held)
        except EngineError:
            if not job.timeline.stage:  # It was never admitted.
                ctx.job = None
            raise
        return job


class RemoteModels(Models):
    """A front end's models, which the messages of the engine's process keep up to date."""

    def __init__(self, link: Link, described: Sequence[Description], status: Status) -> None:
        self.status, self._heard = status, time.monotonic()
        self.clients = [
            ProcessClient(link, number, own, each.facts.settings.speculate != "off")
            for number, (each, own) in enumerate(zip(described, status.models, strict=True))
        ]
        self._link, self._described = link, described
        self._all: list[RemoteModel | RemotePooler] = []
        self._relays: dict[int, Callable[[bytes], object]] = {}
        self._numbers = itertools.count()

    def load(self, request_log: RequestLog) -> None:
        """Opens the tokenizers."""
        for each, client in zip(self._described, self.clients, strict=True):
            self._all.append(
                RemoteModel(each.facts, each.files, client, request_log)
                if isinstance(each.facts, ModelFacts)
                else RemotePooler(each.facts, each.files, client)
            )
        self._described = []

    @property
    def all(self) -> Sequence[RemoteModel | RemotePooler]:
        return self._all

    @property
    def silence(self) -> str | None:
        """Says so if the engine's whole process is stuck."""
        seconds, limit = time.monotonic() - self._heard, self.main.settings.stall_timeout
        if seconds <= limit + _LATE_SECONDS:
            return None
        silent = f"the engine's process has been silent for {seconds:.0f} s"
        return f"{silent} (--stall-timeout is {limit:g})"

    def check_live(self) -> None:
        super().check_live()
        if silence := self.silence:
            raise EngineError(silence)

    async def ask(self, question: Callable[[ServedModels], T], blocks: bool = False) -> T:
        answer: T = await asyncio.wrap_future(self._link.call(messages.Ask(question, blocks)))
        return answer

    async def relay(
        self, work: Callable[[ServedModels, Write], Awaitable[None]], write: Write
    ) -> None:
        async def written(data: bytes) -> None:
            await write(data)

        number, loop = next(self._numbers), asyncio.get_running_loop()
        self._relays[number] = lambda data: asyncio.run_coroutine_threadsafe(written(data), loop)
        try:
            await asyncio.wrap_future(self._link.call(messages.Relay(number, work)))
        finally:
            del self._relays[number]

    def handle(self, message: object) -> object:
        """Takes a message from the engine's process, on the link's thread."""
        match message:
            case messages.Step():
                self.clients[message.model].take_step(message)
            case Status():
                self.status, self._heard = message, time.monotonic()
                for client, status in zip(self.clients, message.models, strict=True):
                    client.take_status(status)
            case messages.Linked():
                for client in self.clients:
                    client.take_link(message)
            case messages.Part(relay, data) if write := self._relays.get(relay):
                return write(data)
        return None
