"""The models of one server: loads them onto one device, and chooses one for each request."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tailrace.engine.devices import SharedDevice, choose_device
from tailrace.engine.errors import EngineError, RequestError, StartupError
from tailrace.engine.loading.source import ADAPTER_CONFIG
from tailrace.engine.pooling.checkpoint import PoolingCheckpoint, open_model
from tailrace.engine.pooling.interface import Task
from tailrace.kernels.interface import BLOCK_SIZE
from tailrace.service.generation.model import ClusterRole, LocalModel
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.generation.served_model import ServedModel
from tailrace.service.pooling.model import LocalPooler, ServedPooler
from tailrace.service.settings import Settings
from tailrace.telemetry.records import EngineCounts, Phases

T = TypeVar("T")
Served = ServedModel | ServedPooler
Local = LocalModel | LocalPooler
Write = Callable[[bytes], Awaitable[None]]

# The KV cache of a chat model beside MODEL, which itself takes the memory that is left.
_OTHER_CACHE_TOKENS = 16_384
# By task: what such a model is called, and the routes that it answers.
_KINDS = {
    "generate": ("a generative model", "/v1/chat/completions and the other routes that generate"),
    "embed": ("an embedder", "/v1/embeddings and /v1/score"),
    "rerank": ("a reranker", "/v1/rerank and /v1/score"),
}


def names_of(model: Served) -> list[str]:
    """A model's name, and then its adapters'."""
    adapters = model.adapter_names if isinstance(model, ServedModel) else ()
    return list(dict.fromkeys([model.name, *adapters]))


def _refuse_adapters(settings: Settings, pooler: PoolingCheckpoint) -> None:
    if settings.lora or (pooler.location / ADAPTER_CONFIG).exists():
        raise StartupError(
            f"{settings.model} is an embedder or a reranker, and only a model that generates takes "
            "an adapter; merge it in with PEFT's merge_and_unload"
        )


class Models(ABC):
    """MODEL and those of --also, in that order, wherever their engines are."""

    @property
    @abstractmethod
    def all(self) -> Sequence[Served]: ...

    @abstractmethod
    async def ask(self, question: Callable[["ServedModels"], T], blocks: bool = False) -> T:
        """Calls a function in the engines' process, on a thread of its own if it `blocks`.

        The function and its result may be pickled. What it changes is known to every front end by
        the time that this returns.
        """

    @abstractmethod
    async def relay(
        self, work: Callable[["ServedModels", Write], Awaitable[None]], write: Write
    ) -> None:
        """Like `ask`, for work that sends its result in parts. Cancelling this cancels it."""

    @property
    def main(self) -> Served:
        return self.all[0]

    @property
    def error(self) -> EngineError | None:
        """Set once any of the engines serves no more requests."""
        return next(filter(None, (model.engine_client.error for model in self.all)), None)

    def check_live(self) -> None:
        """Raises EngineError if an engine has failed, or is stuck."""
        if error := self.error:
            raise EngineError(str(error))
        seconds = max(model.engine_client.stalled_seconds for model in self.all)
        if seconds > (limit := self.main.settings.stall_timeout):
            raise EngineError(
                f"the engine has work, but has finished no step for {seconds:.0f} s "
                f"(--stall-timeout is {limit:g})"
            )

    def close(self, reason: str = "the engine is closed") -> None:
        with contextlib.ExitStack() as closing:
            for model in reversed(self.all):
                closing.callback(model.close, reason)

    def named(self, name: str | None) -> Served:
        """A request that names no model gets MODEL."""
        for model in self.all:
            if not name or name in names_of(model):
                return model
        served = [repr(each) for model in self.all for each in names_of(model)]
        names, verb = ", ".join(served), "are" if served[1:] else "is"
        message = f"the model {name!r} is not served here; {names} {verb}"
        raise RequestError(message, "model", "model_not_found")

    def generator(self, name: str | None) -> ServedModel:
        model = self._for_tasks(name, ("generate",))
        assert isinstance(model, ServedModel)
        return model

    def pooler(self, name: str | None, tasks: Sequence[Task]) -> ServedPooler:
        model = self._for_tasks(name, tasks)
        assert isinstance(model, ServedPooler)
        return model

    def _for_tasks(self, name: str | None, tasks: Sequence[str]) -> Served:
        """A request that names no model gets the first that can answer it."""
        able = [model for task in tasks for model in self.all if model.task == task]
        if (model := able[0] if able and not name else self.named(name)) in able:
            return model
        kind, routes = _KINDS[model.task]
        needed = " or ".join(_KINDS[task][0] for task in tasks)
        names = " or ".join(repr(each.name) for each in able)
        way = f"set `model` to {names}" if able else "start the server with one, by --also MODEL"
        raise RequestError(
            f"{model.name!r} is {kind}, for {routes}, but this route needs {needed}; {way}",
            "model",
            "wrong_model_kind",
        )


class ServedModels(Models):
    """Loads the models onto one device, with their engines in this process."""

    def __init__(
        self,
        settings: Settings,
        request_log: RequestLog,
        launched: bool = False,
        role: ClusterRole | None = None,
        phases: Phases | None = None,
    ) -> None:
        """MODEL loads last, since its KV cache is sized by the memory that the others leave."""
        self.request_log, self._phases = request_log, phases or Phases()
        self._shared = (
            SharedDevice(choose_device(settings, settings.ranks)) if settings.also else None
        )
        self._all: list[Local] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for other in settings.other_models:
                try:
                    self._add(self._load_other(other, in_cluster=bool(role)))
                except StartupError as error:
                    raise StartupError(f"--also {other.model}: {error}") from None
            self._all.insert(0, self._load_main(settings, launched, role))
            on_failure.pop_all()
        request_log.metrics.observe(self.counts, BLOCK_SIZE)

    @property
    def all(self) -> Sequence[Local]:
        return self._all

    def local_generator(self) -> LocalModel:
        """MODEL, or a RequestError if it does not generate."""
        model = self.generator(self.main.name)
        assert isinstance(model, LocalModel)
        return model

    def counts(self) -> dict[str, EngineCounts]:
        return {model.name: model.counts() for model in self.all}

    async def ask(self, question: Callable[["ServedModels"], T], blocks: bool = False) -> T:
        return await asyncio.to_thread(question, self) if blocks else question(self)

    async def relay(
        self, work: Callable[["ServedModels", Write], Awaitable[None]], write: Write
    ) -> None:
        await work(self, write)

    def _add(self, model: Local) -> None:
        assert self._shared
        self._all.append(model)
        self._shared.claim(model.claimed_bytes)

    def _load_main(self, settings: Settings, launched: bool, role: ClusterRole | None) -> Local:
        shared, phases = self._shared, self._phases
        device, turns = (shared.for_next_model(), shared.turns) if shared else (None, None)
        generator = partial(LocalModel, settings, self.request_log, launched, role, phases)

        def load() -> Local:
            if settings.must_generate:
                return generator(device=device, turns=turns)
            opened = open_model(settings.model, phases, settings.package_digest, settings.revision)
            if not isinstance(opened, PoolingCheckpoint):
                return generator(opened, device=device, turns=turns)
            _refuse_adapters(settings, opened)
            own = device or choose_device(settings)
            return LocalPooler(settings, self.request_log, opened, own, turns)

        return self.request_log.record_startup(settings.name, phases, load)

    def _load_other(self, settings: Settings, in_cluster: bool) -> Local:
        assert self._shared
        device, turns, phases = self._shared.for_next_model(), self._shared.turns, self._phases

        def load() -> Local:
            opened = open_model(settings.model, phases)
            if isinstance(opened, PoolingCheckpoint):
                _refuse_adapters(settings, opened)
                return LocalPooler(settings, self.request_log, opened, device, turns)
            if in_cluster:
                with opened:
                    raise StartupError(
                        "a worker generates with one model; give this one workers of its own"
                    )
            tokens = min(opened.spec.context, _OTHER_CACHE_TOKENS)
            origins = {**settings.origins, "kv_cache_tokens": "--also"}
            sized = replace(settings, kv_cache_tokens=tokens, origins=origins)
            return LocalModel(sized, self.request_log, False, None, phases, opened, device, turns)

        return self.request_log.record_startup(settings.name, phases, load)
