"""Reads the weights of a model, and of its draft model or MTP layer."""

import threading
from dataclasses import replace

from tailrace.engine.devices import ComputeDevice
from tailrace.engine.errors import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.draft import NO_PREDICTOR, in_draft_model
from tailrace.engine.loading.formats import QuantizedAs, WeightFiles
from tailrace.engine.loading.qsrt.package import QsrtPackage
from tailrace.engine.loading.tensors import RandomTensors
from tailrace.engine.loading.weights import WeightLoader
from tailrace.engine.models.adapters import Adapters
from tailrace.engine.models.coded import ActivationPaths
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.parallelism import Parallelism
from tailrace.engine.models.rope import RopeTables
from tailrace.engine.models.shard import Shard
from tailrace.engine.models.sources import Tensors
from tailrace.engine.packages.package import Package
from tailrace.engine.settings import EngineSettings, Resolved

_MOST_LOADERS = 4  # Each holds an MLP or an expert as it is stored.
_LARGE_BYTES = 1 << 29


class ModelReader:
    """Opens the weight files when it is made, and builds the decoders in `read`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        draft_checkpoint: Checkpoint | None,
        settings: EngineSettings,
        device: ComputeDevice,
        shard: Shard,
        parallel: Parallelism | None,
    ) -> None:
        """Fetches and opens the weight files. A draft model is never sharded."""
        self._checkpoint, self._settings, self._device = checkpoint, settings, device
        self._parallel, self._random = parallel, settings.load_format == "random"
        self._shard = shard
        self.resolved: dict[str, Resolved] = {}
        package = checkpoint.package or (draft_checkpoint.package if draft_checkpoint else None)
        # Only rank 0 opens a draft model, but every rank must classify steps as it does.
        named = settings.package_activations != "auto"
        self._paths = self._choose_paths(package) if package or named else ActivationPaths()
        self._read_bytes = self._stored_bytes = 0
        self._counting = threading.Lock()
        self._files: dict[Checkpoint, WeightFiles] = {}
        with in_draft_model():
            self._draft_checkpoint = (
                (draft_checkpoint, self._open(draft_checkpoint, None)) if draft_checkpoint else None
            )
        self.tensors = self._open(checkpoint, parallel)
        self.dtype = self.tensors.dtype
        self.precision = self._name_precision()
        self._kernels = device.kernels(self.dtype)

    def fingerprint(self) -> str | None:
        """Identifies a checkpoint's weights. A package has its digest, and random ones a seed."""
        files = self._files.get(self._checkpoint)
        return files.fingerprint() if files else None

    @property
    def quantized(self) -> dict[Checkpoint, QuantizedAs | None]:
        """What the opened files turned out to hold."""
        return {source: files.quantized for source, files in self._files.items()}

    def read(self, context: int) -> tuple[Decoder, Decoder | None]:
        """The model, and its draft model or its multi-token-prediction layer."""
        predicts = self._settings.speculate == "mtp"
        model, draft = self._read(self._checkpoint, self.tensors, context, self._parallel, predicts)
        if self._draft_checkpoint:
            with in_draft_model():
                draft, _ = self._read(*self._draft_checkpoint, context, None, False)
        return model, draft

    def _open(self, source: Checkpoint, ranks: Parallelism | None) -> Tensors:
        if not self._random:
            files = source.tensors(ranks)
            if not isinstance(files, Package | QsrtPackage):
                self._files[source] = files
            files.on_read = self._count
            self._stored_bytes += files.stored_bytes
            return files
        place = self._device.kernels(source.dtype).device
        return RandomTensors(source.spec.names, source.dtype, place)

    def _count(self, size: int) -> None:
        with self._counting:
            self._read_bytes = min(self._read_bytes + size, self._stored_bytes)
            self._checkpoint.phases.advance(self._read_bytes, self._stored_bytes)

    def _read(
        self,
        source: Checkpoint,
        tensors: Tensors,
        context: int,
        parallel: Parallelism | None,
        predicts: bool,
    ) -> tuple[Decoder, Decoder | None]:
        package = source.package
        weights = "int8" if isinstance(package, Package) else self._settings.weights
        coder = package.coded if package else None
        spec = source.spec.sharded(self._shard) if parallel else source.spec
        spec = replace(spec, cache_dtype=self._settings.kv_cache_dtype)
        # By the setting, not by `context`, which may follow from the free memory.
        longest = self._settings.max_model_len or spec.context
        ropes = RopeTables(context, longest, self._kernels.device, lazy=True)
        adapters = None
        if source is self._checkpoint and (source.adapter or self._settings.takes_adapters):
            narrow = weights != "auto" or bool(package or self.quantized.get(source))
            adapters = Adapters(self._kernels, narrow)
        given = tensors, spec, self._kernels, weights, context
        loader = WeightLoader(*given, coder, self._paths, parallel, adapters=adapters, ropes=ropes)
        if predicts and not (loader.has_predictor or self._random):
            raise StartupError(f"the checkpoint in {source.location} {NO_PREDICTOR}")
        # Reading, unpacking codes and packing don't hold the GIL. A small model is mostly Python.
        files = self._files.get(source)
        shared = files and (files.quantized or files.stored_bytes >= _LARGE_BYTES)
        threads = min(self._device.threads or 1, _MOST_LOADERS) if shared else 1
        model = loader.load(threads)
        predictor = loader.load_predictor(model) if predicts else None
        if package:
            package.check_unread(int(predicts))
        return model, predictor

    def _name_precision(self) -> str:
        package, quantized = self._checkpoint.package, self.quantized.get(self._checkpoint)
        if isinstance(package, Package):
            name = f"trellis{package.code.bits}"
            reason = "the package's code, and int8 outside its MLPs"
        elif package or quantized:
            name = quantized.name if quantized else f"qsrt{QsrtPackage.bits}"
            reason = "the checkpoint's format" if quantized else "the code of the package's experts"
            if (rest := self._settings.weights) != "auto":
                name += f"+{rest}"  # Workers compare this name before they pair.
                reason += f", and {rest} for any matrices that it left unquantized"
        elif self._settings.weights == "auto":
            name, reason = str(self.dtype).removeprefix("torch."), "the checkpoint's precision"
        else:
            return self._settings.weights
        self.resolved["weights"] = Resolved(name, reason)
        return name

    def _choose_paths(self, package: Package | QsrtPackage | None) -> ActivationPaths:
        """`auto` takes one path for every token, so that a request's tokens stay the same."""
        asked, gpu = self._settings.package_activations, self._device.gpu
        if asked == "split":
            self.resolved["deterministic"] = Resolved(False, "--package-activations split")
        if asked != "auto":
            return ActivationPaths(asked)
        paths = ActivationPaths("a16" if gpu else "a8")
        why = "a GPU's tensor cores take floats" if gpu else "the faster one on a CPU"
        if isinstance(package, QsrtPackage) and package.preferred_path:
            paths = ActivationPaths(package.preferred_path)
            why = f"the package's runtime is {package.runtime}"
        reason = f"one path for all tokens; {why}"
        self.resolved["package_activations"] = Resolved(paths.mode, reason)
        return paths
