"""A served model's LoRA adapters by name: chooses one for a request, and loads and unloads them."""

import contextlib
import itertools
import logging
import threading
from collections import Counter
from dataclasses import replace
from functools import partial

from tailrace.engine.errors import EngineError, RequestError, StartupError, one_line, printable
from tailrace.engine.loading.adapters import AdapterFiles, LoadedAdapter
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.startup import LoadedEngine
from tailrace.service.generation.thread_client import ThreadClient
from tailrace.service.generation.weight_control import require_one_process
from tailrace.service.settings import Settings, fault_in_adapter_name

_log = logging.getLogger(__name__)


class ServedAdapters:
    """Any thread may use it. An adapter leaves the engine once no name and no request has it."""

    def __init__(
        self, engine: LoadedEngine, client: ThreadClient, base: Checkpoint, settings: Settings
    ) -> None:
        self._held, self._client = engine.weights.model.adapters, client
        self._base, self._settings = base, settings
        named = (replace(each, name=each.name or settings.name) for each in engine.adapters)
        # Replaced, never changed, so that readers need no lock.
        self.by_name = {adapter.name: adapter for adapter in named}
        self._serials = itertools.count(len(engine.adapters) + 1)
        self._users = Counter(adapter.serial for adapter in engine.adapters)  # A name is one.
        # Reentrant, since the garbage collector may end a request while this lock is held.
        self._lock = threading.RLock()

    def take(self, name: str | None, held: contextlib.ExitStack) -> LoadedAdapter | None:
        """The adapter that a request's `model` names, kept until `held` closes, or None."""
        name = name or self._settings.name
        with self._lock:
            if adapter := self.by_name.get(name):
                self._users[adapter.serial] += 1
                held.callback(self._release, adapter)
            elif name != self._settings.name:
                names = ", ".join(map(repr, dict.fromkeys([self._settings.name, *self.by_name])))
                message = f"the model {name!r} is not served here; these are: {names}"
                raise RequestError(message, "model", "model_not_found")
        return adapter

    def open_requests(self) -> dict[str, int]:
        return {name: max(0, self._users[each.serial] - 1) for name, each in self.by_name.items()}

    def load(self, name: str, given: str, in_place: bool = False) -> LoadedAdapter:
        """With `in_place`, it may take the name of another, whose open requests finish on that."""
        require_one_process(self._settings, "loading an adapter at run time")
        if not (held := self._held):
            raise RequestError("adapters can be loaded only if there is --lora or --admin-key")
        self._check_name(name, in_place)
        try:
            files = AdapterFiles(given)
            packed = held.pack(files.updates(held.modules, self._base))
        except StartupError as error:
            raise RequestError(str(error), "lora_path", "invalid_adapter") from None
        except (OSError, MemoryError, RuntimeError) as error:
            raise EngineError(f"the adapter could not be loaded: {one_line(error)}") from None
        adapter = LoadedAdapter(name, next(self._serials), files.digest, files.location)
        try:
            install = partial(held.install, adapter.serial, packed)
            self._client.run(install, "loading an adapter", self._settings.update_timeout)
        except ValueError as error:
            raise RequestError(f"{error}; unload one first", code="too_many_adapters") from None
        with self._lock, contextlib.ExitStack() as leaving:
            self._users[adapter.serial] = 1
            leaving.callback(self._release, adapter)
            self._check_name(name, in_place)  # Another call may have taken it meanwhile.
            leaving.pop_all()
            if replaced := self.by_name.get(name):
                leaving.callback(self._release, replaced)
            self.by_name = self.by_name | {name: adapter}
        _log.info("the adapter %s is loaded from %s", name, printable(given))
        return adapter

    def unload(self, name: str) -> None:
        require_one_process(self._settings, "unloading an adapter")
        with self._lock:
            if not (adapter := self.by_name.get(name)):
                raise RequestError(f"no adapter is loaded as {name!r}", "lora_name", "not_found")
            if name == self._settings.name:
                raise RequestError(f"{name!r} is MODEL itself, and stays loaded", "lora_name")
            self.by_name = {key: each for key, each in self.by_name.items() if key != name}
            self._release(adapter)
        _log.info("the adapter %s is unloaded", name)

    def _check_name(self, name: str, in_place: bool) -> None:
        settings = self._settings
        if fault := fault_in_adapter_name(name):
            raise RequestError(fault, "lora_name")
        if name in self.by_name:
            if not in_place:
                message = f"the adapter {name!r} is loaded already; unload it, or set load_inplace"
                raise RequestError(message, "lora_name")
        elif name in (each.name for each in (settings, *settings.other_models)):
            raise RequestError(f"{name!r} is a served model's name; choose another", "lora_name")

    def _release(self, adapter: LoadedAdapter) -> None:
        with self._lock:
            self._users[adapter.serial] -= 1
            if not self._users[adapter.serial]:
                del self._users[adapter.serial]
                assert self._held
                self._client.later(partial(self._held.remove, adapter.serial))
