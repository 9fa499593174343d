"""`tailrace doctor`: checks what a launch needs, and says how to fix each failure.

The engine is imported inside the checks: its libraries must be validated first, and the import
itself may fail.
"""

import contextlib
import logging.handlers
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from tailrace.engine.errors import PackageError, StartupError, one_line
from tailrace.kernels.cpu import sets
from tailrace.service.cli import libraries
from tailrace.service.cli.flags import listen
from tailrace.service.settings import Settings

if TYPE_CHECKING:
    from tailrace.engine.devices import ComputeDevice
    from tailrace.engine.loading.checkpoint import Checkpoint
    from tailrace.engine.pooling.checkpoint import PoolingCheckpoint


class Finding(NamedTuple):
    """The result of one check, printed as one line."""

    verdict: Literal["ok", "FAIL", "skip"]
    check: str
    text: str


class _Skip(Exception):
    def __init__(self, reason: str, harmless: bool = False) -> None:
        super().__init__(reason)
        self.harmless = harmless  # If true, the checks that depend on this one still run.


def _verify_package(source: "Checkpoint") -> str:
    from tailrace.engine.pack import verify

    assert source.package
    verify(source.package, source.spec)
    return f"{source.package.digest} is intact"


def _dry_run_weights(source: "Checkpoint", settings: Settings) -> None:
    """Dry-runs the loading of the weights, to find faults that a launch would hit.

    A package's tensors are skipped, since verification has read them. Weights that are not
    downloaded yet are left for the launch.
    """
    from tailrace.engine.loading.draft import NO_PREDICTOR
    from tailrace.engine.loading.dry_run import dry_run_loader

    if not source.fetched or settings.load_format == "random":
        return
    loader = dry_run_loader(source.package or source.files(), source.spec)
    if settings.speculate == "mtp" and not loader.has_predictor:
        raise StartupError(f"the checkpoint in {source.location} {NO_PREDICTOR}")
    for read in () if source.package else loader.parts().values():
        read()


def _check_adapters(base: "Checkpoint", settings: Settings) -> str:
    from tailrace.engine.loading.adapters import open_adapters
    from tailrace.engine.loading.dry_run import adaptable_modules

    opened = open_adapters(base, settings)
    names = ", ".join(name or settings.name for name in opened)
    if base.package or not base.fetched or settings.load_format == "random":
        return f"{names} can be read; whether they fit the model is checked at launch"
    modules = adaptable_modules(base.files(), base.spec)
    for files in opened.values():
        files.updates(modules, base)
    return f"{names} can be applied to the model"


def _describe_pooler(source: "PoolingCheckpoint") -> str:
    from tailrace.service.text.tokenizer import Tokenizer

    Tokenizer(source.folder, source.config)
    kind = "embedder" if source.usage.task == "embed" else "reranker"
    return f"{source.family} {kind}, in {source.location}; its weights are read at launch"


def _pooler_bytes(source: "PoolingCheckpoint", settings: Settings, device: "ComputeDevice") -> int:
    from tailrace.engine.pooling.sizing import fit

    quantized = source.decoder.quantized if source.decoder else None
    fitted = fit(source, settings, device, source.dtype, quantized)
    return fitted.weight_bytes + fitted.buffer_bytes


def _advice(error: Exception) -> str:
    if isinstance(error, PackageError) and ";" not in error.cause:
        way_out = "copy the package again, or if it came from a hub, delete that file"
        return f"{error}; unless it was published so, {way_out}"
    if isinstance(error, StartupError):
        return str(error)
    return f"{one_line(error)}; try reinstalling tailrace"


class Doctor:
    """Runs the checks in order, and skips those that depend on one that failed."""

    _compute_device: "ComputeDevice"
    _checkpoint: "Checkpoint"
    _draft: "Checkpoint | None"
    _pooler: "PoolingCheckpoint | None" = None  # Takes the place of `_checkpoint`.
    _vocab: int
    # Why the model could not be opened, unless its package was at fault. `_model` reports this.
    _open_error: StartupError | None = None

    def __init__(self, settings: Settings, has_model: bool) -> None:
        self._settings, self._has_model = settings, has_model

    def findings(self) -> Iterator[Finding]:
        checks: list[tuple[str, Callable[[], str], tuple[str, ...]]] = [
            ("libraries", self._libraries, ()),
            ("kernels", self._kernels, ("libraries",)),
            ("device", self._device, ("kernels",)),
            ("package", self._package, ("kernels",)),
            ("model", self._model, ("package",)),
            ("memory", self._memory, ("device", "model")),
            ("port", self._port, ()),
            ("collector", self._collector, ()),
        ]
        if self._settings.also:  # Before `memory`, which then has what the others leave.
            checks.insert(5, ("also", self._also, ("device",)))
        if self._settings.lora:
            checks.insert(5, ("lora", self._lora, ("model",)))
        if self._settings.role:
            checks.append(("transfer", self._transfer, ("model",)))
        unmet: dict[str, str] = {}  # By check: why the checks that depend on it can't run.
        for name, check, needs in checks:
            try:
                for need in unmet.keys() & needs:
                    raise _Skip(unmet[need])
                yield Finding("ok", name, check())
            except _Skip as skip:
                unmet |= {} if skip.harmless else {name: str(skip)}
                yield Finding("skip", name, str(skip))
            except Exception as error:  # A broken installation may raise anything.
                unmet[name] = f"mend `{name}` first"
                yield Finding("FAIL", name, _advice(error))

    def _libraries(self) -> str:
        libraries.check_search_paths()
        paths = {name: libraries.load(name)[1].parent for name in libraries.NATIVE}
        loaded = libraries.validate_loaded()
        return f"{len(loaded)} loaded from safe paths; torch is in {paths['torch']}"

    def _kernels(self) -> str:
        libraries.load(sets.module_name("portable"))
        names = sets.runnable_sets()
        paths = {name: libraries.load(sets.module_name(name))[1] for name in names}
        from tailrace.engine.devices import usable_sets
        from tailrace.kernels.cpu.trial import disagreement

        used = usable_sets(self._settings)[0]
        for name in names:
            if kernel := disagreement(name):
                raise StartupError(
                    f"the {name} set's {kernel} disagrees with the reference; reinstall tailrace, "
                    "without custom compiler flags"
                )
        barred = [name for name in sets.supported_sets() if name not in names]
        findings = [
            f"{', '.join(names)} agree with the reference",
            *(f"{name} can't run: {sets.obstacle(name)}" for name in barred),
            f"{used} is used, from {paths[used]}",
        ]
        return "; ".join(findings)

    def _device(self) -> str:
        from tailrace.engine.devices import choose_device

        try:
            self._compute_device = target = choose_device(self._settings, self._settings.ranks)
        except StartupError as error:
            way = "drop the flag" if "--cpu-kernels" in str(error) else "use --device cpu"
            raise StartupError(f"{error}; mend that, or {way}") from None
        libraries.validate_loaded()  # The GPU driver's libraries are loaded by now.
        choice = target.resolved.get("device")
        reason = f" ({choice.reason})" if choice and not target.gpu else ""
        return f"{'cuda' if target.gpu else 'cpu'}{reason}, {target.description}"

    def _package(self) -> str:
        """Also opens the model, since the seal is checked before the config is read."""
        if not self._has_model:
            raise _Skip("no MODEL was given")
        from tailrace.engine.loading.checkpoint import Checkpoint
        from tailrace.engine.pooling.checkpoint import open_model

        settings = self._settings
        try:
            given = settings.model, None, settings.package_digest, settings.revision
            opened = Checkpoint(*given) if settings.must_generate else open_model(*given)
            if isinstance(opened, Checkpoint):
                self._checkpoint = opened
            else:
                self._pooler = opened
        except PackageError:
            raise
        except StartupError as error:
            self._open_error = error
        if self._open_error or self._pooler or not self._checkpoint.package:
            raise _Skip("the model is not known to be one", harmless=True)
        return _verify_package(self._checkpoint) + (
            ", and pinned" if settings.package_digest else ""
        )

    def _model(self) -> str:
        from tailrace.engine.loading.draft import in_draft_model
        from tailrace.service.generation.model import open_draft
        from tailrace.service.generation.model_files import end_tokens, model_defaults
        from tailrace.service.text.chat_template import ChatTemplate
        from tailrace.service.text.tokenizer import Tokenizer

        if self._open_error:
            raise self._open_error
        if self._pooler:
            return _describe_pooler(self._pooler)
        with self._checkpoint as checkpoint:
            tokenizer = Tokenizer(checkpoint.folder, checkpoint.config)
            ChatTemplate(tokenizer, checkpoint.folder, self._settings.chat_template)
            end_tokens(checkpoint, tokenizer)
            model_defaults(checkpoint, self._settings)
        self._draft = open_draft(self._settings, tokenizer, checkpoint.phases)
        self._vocab = tokenizer.size
        _dry_run_weights(checkpoint, self._settings)
        if (draft := self._draft) and draft.package:
            _verify_package(draft)
        elif draft:
            with in_draft_model():
                _dry_run_weights(draft, self._settings)
        if checkpoint.adapter and not self._settings.lora:
            _check_adapters(checkpoint, self._settings)
        later = "" if checkpoint.fetched else "; its weights are fetched at launch, if need be"
        quantized = f" as {checkpoint.quantized.name}" if checkpoint.quantized else ""
        return f"{checkpoint.family}{quantized}, in {checkpoint.location}{later}"

    def _lora(self) -> str:
        if self._pooler:
            raise StartupError("only a model that generates takes an adapter; drop --lora")
        return _check_adapters(self._checkpoint, self._settings)

    def _also(self) -> str:
        from tailrace.engine.devices import SharedDevice
        from tailrace.engine.pooling.checkpoint import PoolingCheckpoint, open_model

        shared, found = SharedDevice(self._compute_device), []
        for other in self._settings.other_models:
            with open_model(other.model) as opened:
                if isinstance(opened, PoolingCheckpoint):
                    _describe_pooler(opened)
                    shared.claim(_pooler_bytes(opened, other, shared.for_next_model()))
                else:
                    _dry_run_weights(opened, other)
                found.append(f"{other.name} ({opened.family})")
        self._compute_device = shared.for_next_model()
        return ", ".join(found)

    def _memory(self) -> str:
        from tailrace.engine.limits import size_text
        from tailrace.engine.loading.sizing import Sizing

        if self._pooler:
            needed = _pooler_bytes(self._pooler, self._settings, self._compute_device)
            available = size_text(self._compute_device.available_memory())
            return f"weights and buffers of {size_text(needed)} fit in {available}"
        checkpoint = self._checkpoint
        sizing = Sizing(checkpoint, self._settings, self._vocab, self._compute_device, self._draft)
        stored = checkpoint.fetched and not checkpoint.package
        stored &= self._settings.load_format != "random"
        if stored:
            files = checkpoint.files()
            memory = sizing.memory(files.dtype, {checkpoint: files.quantized})
        else:
            memory = sizing.memory(checkpoint.dtype)
        limits, _ = sizing.fit(memory)
        each = f", on each of {ranks} ranks" if (ranks := self._settings.ranks) > 1 else ""
        return (
            f"weights of {size_text(memory.weights)} and a KV cache of "
            f"{memory.capacity_text(limits.blocks)} fit in {size_text(memory.available)}{each}"
        )

    def _transfer(self) -> str:
        from tailrace.engine.transfer.nixl import open_agent
        from tailrace.engine.transfer.transceivers import TransceiverConfig, choose

        family = self._checkpoint.family, self._checkpoint.spec.transceiver
        transceiver_config = TransceiverConfig(
            str(self._settings.role), self._settings.kv_transceiver
        )
        try:
            if choose(*family, transceiver_config).value == "nixl":
                open_agent()
        except StartupError as error:
            transceiver_config = transceiver_config._replace(nixl_error=str(error))
        chosen = choose(*family, transceiver_config)
        return f"{chosen.value} ({chosen.reason})"

    def _port(self) -> str:
        with listen(self._settings):
            return f"{self._settings.host} port {self._settings.port} is free"

    def _collector(self) -> str:
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExportResult

        from tailrace.telemetry.exporters import exporters

        try:
            made, others = exporters("TRACES"), exporters("METRICS")
        except ValueError as error:
            raise StartupError(one_line(error)) from None
        with contextlib.ExitStack() as stack:
            for exporter in made + others:
                stack.callback(exporter.shutdown)
            # An exporter reports the cause of a failure only through logging.
            log, captured = (
                logging.getLogger("opentelemetry"),
                logging.handlers.BufferingHandler(999),
            )
            log.addHandler(captured)
            stack.callback(log.removeHandler, captured)
            if not (remote := [one for one in made if not isinstance(one, ConsoleSpanExporter)]):
                raise _Skip("none is set; OTEL_EXPORTER_OTLP_ENDPOINT would name one")
            if any(exporter.export([]) is not SpanExportResult.SUCCESS for exporter in remote):
                cause = (
                    " ".join(captured.buffer[0].getMessage().split()) if captured.buffer else "?"
                )
                raise StartupError(
                    f"it took no spans ({cause}); start it, or mend OTEL_EXPORTER_OTLP_ENDPOINT, "
                    "_PROTOCOL and _HEADERS (grpc is usually on port 4317, and http on 4318)"
                )
        return "it took an empty batch of spans"
