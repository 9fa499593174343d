"""A loaded model, which admits requests to its engine."""

import asyncio
import contextlib
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from tailrace.engine.errors import BusyError, EngineError, RequestError, StartupError
from tailrace.engine.headroom import Headroom
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.sizing import in_draft_model
from tailrace.engine.startup import load
from tailrace.service.cluster.role import Role, required_agent
from tailrace.service.front import Front
from tailrace.service.grammars import Grammars
from tailrace.service.intake import Intake, Order
from tailrace.service.ledger import Ledger, Visit
from tailrace.service.ranks import Ranks
from tailrace.service.reply import Choice, Reply
from tailrace.service.schemas import Body
from tailrace.service.settings import Settings
from tailrace.service.template import ChatTemplate
from tailrace.service.tokenizer import Tokenizer
from tailrace.telemetry.records import Attributes, Phases, StartupRecord

_COMPILE_SECONDS = 60


def open_draft(settings: Settings, target: Tokenizer, phases: Phases) -> Checkpoint | None:
    if settings.speculate != "draft" or not (name := settings.draft_model):
        return None
    with in_draft_model(), Checkpoint(name, phases) as draft:
        tokenizer = Tokenizer(draft.folder, draft.config)
    if tokenizer.plain_vocabulary() != target.plain_vocabulary():
        raise StartupError(
            f"--draft-model {name} has another tokenizer than {settings.model}; "
            "choose one of the same family, or --speculate ngram"
        )
    return draft


class ServedModel:
    def __init__(self, settings: Settings, ledger: Ledger, launched: bool = False) -> None:
        """If torchrun has `launched` the other ranks, it starts none itself."""
        self.settings, self.name, self.ledger = settings, settings.name, ledger
        start, phases, error = time.time_ns(), Phases(), None
        described: Attributes = {"model": self.name}
        try:
            with contextlib.ExitStack() as opened:
                ranks = (
                    opened.enter_context(Ranks(settings, launched)) if settings.ranks > 1 else None
                )
                self._load(phases, opened, ranks)
            self._ranks = ranks
            described |= {"kernels": self.engine.kernels, "processor": self.engine.processor}
        except StartupError as raised:
            error = str(raised)
            raise
        finally:
            ledger.tracing.record(
                StartupRecord(start, time.time_ns(), phases.done, described, error)
            )
        ledger.metrics.engine_counts = self.engine.counts
        scheduler, leader = self.engine.scheduler, self.engine.leader
        record = leader.keep if leader else ledger.tracing.record
        scheduler.meter.trace(record, settings.trace_detail != "request")
        runner, pages = leader or self.engine.runner, self.engine.runner.pages
        self.front = Front(scheduler, runner, settings.max_queue, Headroom(scheduler.blocks, pages))
        if leader:
            leader.start(ledger.tracing.record, self.front.on_exit)
        self.created = int(time.time())
        # Apart from the loop's own threads, so that slow grammars hold up no plain request.
        self._compilers = ThreadPoolExecutor(2, "tailrace-grammar")
        self._compiling: set[Future[None]] = set()

    def _load(self, phases: Phases, opened: contextlib.ExitStack, ranks: Ranks | None) -> None:
        settings = self.settings
        agent = required_agent(settings) if settings.role else None
        self.checkpoint = checkpoint = Checkpoint(settings.model, phases, settings.package_digest)
        opened.enter_context(checkpoint)
        with phases("tokenizer.load") as noted:
            self.tokenizer = tokenizer = Tokenizer(checkpoint.folder, checkpoint.config)
            self.template = ChatTemplate(tokenizer, checkpoint.folder, settings.chat_template)
            named = {*checkpoint.end_tokens(), tokenizer.end_token}
            ends = frozenset(t for t in named if t is not None and 0 <= t < tokenizer.size)
            grammars = Grammars(tokenizer, ends)
            noted["vocabulary"] = tokenizer.size
        self.draft = open_draft(settings, tokenizer, phases)
        given = checkpoint, settings, tokenizer.size
        self.engine = engine = (
            ranks.load(*given, self.draft) if ranks else load(*given, draft=self.draft)
        )
        self.intake = Intake(tokenizer, self.template, grammars, engine.limits, engine.vocab, ends)
        self.role: Role | None = None
        if settings.role:
            with phases("role.prepare", role=settings.role):
                self.role = Role(settings, (checkpoint, self.draft), engine, self.intake, agent)

    def close(self, reason: str = "the engine is closed") -> None:
        """Open requests end at once. Ranks stop first, since a step may be waiting for one."""
        self.front.on_exit(EngineError(reason))
        try:
            if self._ranks:
                self._ranks.close()
            self.front.close(reason)
        finally:
            self._compilers.shutdown(wait=False)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"the model {name!r} is not served here; {self.name!r} is"
            raise RequestError(message, "model", "model_not_found")

    async def admit(self, body: Body, visit: Visit, split: bool = True) -> Reply:
        """Raises RequestError or EngineError, or else the request is in the engine's queue."""
        return self.start(await self.prepare(body, visit, split), visit, body.n or 1)

    async def prepare(
        self, body: Body, visit: Visit, split: bool = True, bounded: bool = True
    ) -> list[Choice]:
        self.check_name(body.model)
        self.front.check_room(bounded=bounded)
        with visit.phases("tokenize"):
            order = await asyncio.to_thread(self.intake.order, body, visit.id, split)
        if order.grammar:
            self.front.check_room(len(self._compiling), bounded)
            with visit.phases("grammar.compile", characters=len(order.grammar)):
                await self._compile(order, order.grammar)
        return order.choices

    def start(self, choices: list[Choice], visit: Visit, n: int = 1, bounded: bool = True) -> Reply:
        if visit.trace.span.is_recording():
            for choice in choices:
                choice.request.timeline.trace = visit.trace
        visit.reply = Reply(self.front, choices, n, bounded)
        return visit.reply

    async def _compile(self, order: Order, grammar: str) -> None:
        """Those who wait for a compiler count towards the queue."""

        def work() -> None:
            count, wake = len(order.choices), self.front.wake
            matchers = self.intake.grammars.matchers(grammar, order.grammar_param, count, wake)
            for choice, matcher in zip(order.choices, matchers, strict=True):
                choice.request = replace(choice.request, grammar=matcher)

        self._compiling.add(job := self._compilers.submit(work))
        compiled, deadline = asyncio.wrap_future(job), time.monotonic() + _COMPILE_SECONDS
        try:
            while not (await asyncio.wait([compiled], timeout=0.1))[0]:
                if self.front.error:
                    raise EngineError(str(self.front.error))
                if time.monotonic() > deadline:
                    raise BusyError(f"the grammar was not compiled within {_COMPILE_SECONDS} s")
            compiled.result()
        finally:
            compiled.cancel()
            self._compiling.discard(job)
