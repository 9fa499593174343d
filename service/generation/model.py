"""Loads a model with its tokenizer and engine, and admits requests to it."""

import contextlib
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Protocol

from tailrace.engine.devices import ComputeDevice
from tailrace.engine.errors import EngineError, StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.draft import in_draft_model
from tailrace.engine.loading.updates import NewWeights
from tailrace.engine.models.adapters import MOST_ADAPTERS
from tailrace.engine.runner.prefault import Prefaulter
from tailrace.engine.settings import Resolved
from tailrace.engine.startup import load
from tailrace.engine.turns import Turns
from tailrace.service.generation.adapters import ServedAdapters
from tailrace.service.generation.engine_client import Stream
from tailrace.service.generation.image_input import image_processing, markup_of
from tailrace.service.generation.model_files import end_tokens, model_defaults
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.generation.served_model import ModelFacts, ServedModel
from tailrace.service.generation.submission import GrammarCompiler, Submission
from tailrace.service.generation.text_files import TextFiles
from tailrace.service.generation.thread_client import ThreadClient
from tailrace.service.generation.weight_control import WeightControl
from tailrace.service.ranks.leader import RankGroup
from tailrace.service.settings import Settings
from tailrace.service.structured.grammars import Grammars
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.tokenizer import Tokenizer
from tailrace.telemetry.records import EngineCounts, Phases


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


def _adapter_template(checkpoint: Checkpoint) -> str | None:
    """If MODEL is an adapter, it was trained with the template that is saved beside it."""
    path = checkpoint.adapter.location / "chat_template.jinja" if checkpoint.adapter else None
    return str(path) if path and path.is_file() else None


class ClusterRole(Protocol):
    """A server's part in a prefill/decode cluster. `service/cluster/role.py` implements it."""

    name: str

    @property
    def transceiver(self) -> Resolved:
        """How KV blocks travel between workers, and why."""

    def before_load(self) -> None:
        """Raises StartupError for a fault that should not have to wait for the weights."""

    def after_load(self, model: "LocalModel") -> None: ...

    def report(self) -> dict[str, Any]:
        """Its section of /v1/runtime."""


class LocalModel(ServedModel):
    """A model whose weights and engine thread are in this process."""

    def __init__(
        self,
        settings: Settings,
        request_log: RequestLog,
        launched: bool = False,
        role: ClusterRole | None = None,
        phases: Phases | None = None,
        checkpoint: Checkpoint | None = None,
        device: ComputeDevice | None = None,
        turns: Turns | None = None,
    ) -> None:
        """Loads the model, and starts the other ranks unless torchrun has `launched` them.

        `checkpoint` is the model, if it is open already. A server with several models gives each a
        `device` and their common `turns`. Ranks choose their own devices.
        """
        self.role = role
        with contextlib.ExitStack() as opened:
            if checkpoint:
                opened.enter_context(checkpoint)
            ranks = (
                opened.enter_context(RankGroup(settings, launched)) if settings.ranks > 1 else None
            )
            if role:
                role.before_load()
            self.checkpoint = checkpoint or opened.enter_context(
                Checkpoint(settings.model, phases, settings.package_digest, settings.revision)
            )
            self._load(settings, request_log, ranks, device)
        self._ranks, engine = ranks, self.engine
        self.kernels, self.processor = engine.kernels, engine.processor
        scheduler, leader = self.engine.scheduler, self.engine.leader
        record = leader.keep if leader else request_log.tracing.record
        scheduler.stats.trace(record, settings.trace_detail != "request")
        runner, pages = leader or self.engine.runner, self.engine.runner.pages
        prefaulter = Prefaulter(scheduler.blocks, pages)
        self._client = ThreadClient(scheduler, runner, settings.max_queue, prefaulter, turns)
        self.adapters = ServedAdapters(engine, self.engine_client, self.checkpoint, settings)
        self._control = WeightControl(engine, self.engine_client, prefaulter, settings)
        if leader:
            leader.start(request_log.tracing.record, self.engine_client.on_exit)
        self.compiler = GrammarCompiler(self.preprocessor.grammars, self._client)

    @property
    def engine_client(self) -> ThreadClient:
        return self._client

    @property
    def adapter_names(self) -> Collection[str]:
        return self.adapters.by_name

    @property
    def claimed_bytes(self) -> int:
        """The device's memory that it takes once its KV cache is full."""
        engine, memory = self.engine, self.engine.memory
        fixed = max(memory.measured, memory.weights + engine.runner.buffer_bytes)
        return fixed + engine.limits.blocks * memory.block

    @property
    def weight_version(self) -> str:
        return self.engine_client.weight_version

    @property
    def asleep(self) -> bool:
        return self._control.asleep

    def counts(self) -> EngineCounts:
        slots = MOST_ADAPTERS if self.engine.weights.model.adapters else 0
        adapters = self.adapters.open_requests()
        return replace(self.engine.counts(), adapters=adapters, adapter_slots=slots)

    def update_weights(self, weights: NewWeights, version: str | None = None) -> str:
        """Replaces the weights with a whole model's tensors, folder or hub name, or does nothing.

        Open requests finish first, and new ones wait. Returns the version, by default a count.
        Raises RequestError for weights that don't fit, and EngineError after --update-timeout.
        """
        return self._control.update(weights, version)

    def sleep(self, level: int = 1) -> None:
        """Lets open requests finish, then frees the KV cache, and at level 2 the weights."""
        self._control.sleep(level)

    def wake(self) -> None:
        self._control.wake()

    def _load(
        self,
        settings: Settings,
        request_log: RequestLog,
        ranks: RankGroup | None,
        device: ComputeDevice | None,
    ) -> None:
        checkpoint, phases = self.checkpoint, self.checkpoint.phases
        with phases("tokenizer.load") as noted:
            tokenizer = Tokenizer(checkpoint.folder, checkpoint.config)
            own_template = settings.chat_template or _adapter_template(checkpoint)
            trusting, markup = settings.trust_control_tokens, markup_of(checkpoint)
            template = ChatTemplate(tokenizer, checkpoint.folder, own_template, trusting, markup)
            ends, defaults = end_tokens(checkpoint, tokenizer), model_defaults(checkpoint, settings)
            grammars = Grammars(tokenizer, ends)
            self.text_files = TextFiles.of(checkpoint, template.source if own_template else None)
            noted["vocabulary"] = tokenizer.size
        self.draft = open_draft(settings, tokenizer, phases)
        given = checkpoint, settings, tokenizer.size
        self.engine = engine = (
            ranks.load(*given, self.draft) if ranks else load(*given, device, self.draft)
        )
        facts = ModelFacts(
            settings=settings,
            created=int(time.time()),
            limits=engine.limits,
            vocab=engine.vocab,
            end_tokens=ends,
            defaults=defaults,
            images=image_processing(checkpoint, engine, tokenizer),
            images_explained="images" in engine.resolved,
        )
        super().__init__(facts, tokenizer, template, grammars, request_log)
        if self.role:
            with phases("role.prepare", role=self.role.name):
                self.role.after_load(self)

    def close(self, reason: str = "the engine is closed") -> None:
        """Fails open requests at once. Ranks stop first, since a step may be waiting for one."""
        self.engine_client.on_exit(EngineError(reason))
        if self._ranks:
            self._ranks.close()
        self.engine_client.close(reason)
        super().close(reason)

    async def submit(
        self, submission: Submission, stream: Stream, phases: Phases, held: contextlib.ExitStack
    ) -> None:
        adapter = self.adapters.take(submission.adapter, held) if submission.adapter else None
        requests = await self.compiler.constrain(submission, phases)
        if adapter:
            requests = [replace(request, adapter=adapter.serial) for request in requests]
        if submission.routing:
            requests = list(submission.routing(self, requests))
        for request in requests:
            request.timeline.trace = submission.trace
        self._client.admit(stream, requests, submission.bounded)
