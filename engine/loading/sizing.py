"""Checks that a model can run on a device with these settings, before its weights are read."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from tailrace.engine.devices import ComputeDevice
from tailrace.engine.errors import StartupError
from tailrace.engine.limits import Limits, Memory, fit_limits
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.draft import DraftModel, in_draft_model
from tailrace.engine.loading.formats import QuantizedAs
from tailrace.engine.loading.qsrt.package import QsrtPackage
from tailrace.engine.models.caches import StateLayout
from tailrace.engine.models.rounding import ROUNDED_BYTES
from tailrace.engine.models.shard import Shard
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.models.state import KeysAndValues, Recent, Vectors
from tailrace.engine.packages.package import Package
from tailrace.engine.settings import EngineSettings, Resolved


class Sizing:
    """Works out this rank's shard, memory needs and limits from the model's config."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        vocab: int,
        device: ComputeDevice,
        draft_checkpoint: Checkpoint | None,
        rank: int = 0,
    ) -> None:
        """Refuses a model that can't run here, before its weights are downloaded."""
        self._checkpoint, self._draft_checkpoint = checkpoint, draft_checkpoint
        self._settings, self._device = settings, device
        self.vocab = min(vocab, checkpoint.spec.vocab)
        parallel = settings.tensor_parallel, settings.expert_parallel
        shard = Shard(rank, *parallel, coded=isinstance(checkpoint.package, Package))
        self.spec = replace(checkpoint.spec.sharded(shard), cache_dtype=settings.kv_cache_dtype)
        self._drafting = DraftModel.choose(
            settings.speculate, checkpoint, shard, draft_checkpoint, self.vocab
        )
        # A separate draft model is not sharded.
        self._models = [(checkpoint, self.spec, settings.speculate == "mtp")]
        self._models += (
            [(draft_checkpoint, draft_checkpoint.spec, False)] if draft_checkpoint else []
        )
        self.parameters = sum(spec.parameters(mtp).total for _, spec, mtp in self._models)
        self._check_package_settings(rank)
        self._check_cache_dtype(checkpoint)
        with in_draft_model():
            if draft_checkpoint:
                self._check_cache_dtype(draft_checkpoint)
        self.fit(self.memory(torch.bfloat16))  # The narrowest precision.
        self._check_sizes(checkpoint.spec)
        with in_draft_model():
            if draft_checkpoint:
                self._check_sizes(draft_checkpoint.spec)

    def memory(
        self, dtype: torch.dtype, opened: Mapping[Checkpoint, QuantizedAs | None] | None = None
    ) -> Memory:
        """`opened` has what the weight files hold. Until they are open, the config is trusted."""
        kernels, settings, drafting = self._device.kernels(dtype), self._settings, self._drafting
        weights, int8, kept = 0.0, kernels.int8_bytes, settings.weights == "auto"
        for source, spec, predicts in self._models:
            parameters, quantized = spec.parameters(predicts), source.quantized
            count = parameters.total
            quantized = (opened or {}).get(source, quantized)
            if isinstance(source.package, QsrtPackage):  # Its other weights are plain ones.
                weights += source.package.expert_bytes(predicts, spec)
                count -= parameters.routed
            if isinstance(source.package, Package):
                weights += source.package.resident_bytes(int8, predicts, spec)
            elif not quantized or settings.load_format == "random":
                whole = dtype.itemsize * count
                weights += whole if kept else self._rounded_bytes(count, spec, int8)
            elif kept:
                weights += quantized.bytes_of(count, parameters.routed)
            else:
                rest = quantized.averaged(count, parameters.routed)
                weights += (
                    quantized.bytes_of(count, parameters.routed) - quantized.plain_bytes * rest
                )
                weights += self._rounded_bytes(quantized.plain_share * rest, spec, int8)
        handed = drafting.spec.handed if drafting else None
        layout = StateLayout(self.spec, kernels, drafted=drafting is not None, handed=handed)
        block, row = drafting.added_bytes(kernels, settings.kv_cache_dtype) if drafting else (0, 0)
        return Memory(
            self._device.available_memory(),
            int(weights),
            layout.block_bytes + block,
            packed=bool(self._checkpoint.package or self._checkpoint.quantized),
            paging=layout.paging,
            row=layout.row_bytes + row,
            held=4 * layout.held_width,
            cache_dtype=settings.kv_cache_dtype,
        )

    def fit(self, memory: Memory) -> tuple[Limits, dict[str, Resolved]]:
        spec, draft = self.spec, self._drafting.spec if self._drafting else None
        return fit_limits(self._settings, spec, memory, self._device.threads, self.vocab, draft)

    def _rounded_bytes(self, count: float, spec: ModelSpec, int8: float) -> float:
        """The size of `count` plain weights under `--weights`. The tables among them are int8."""
        tables = min(count, spec.table_parameters)
        return ROUNDED_BYTES.get(self._settings.weights, int8) * (count - tables) + int8 * tables

    def _check_package_settings(self, rank: int) -> None:
        settings, location = self._settings, self._checkpoint.location
        packed = [source.package for source in (self._checkpoint, self._draft_checkpoint) if source]
        if rank and settings.draft_model:
            return  # Only rank 0 opens the draft model, so it makes these checks.
        if settings.package_activations != "auto" and not any(packed):
            raise StartupError(f"--package-activations needs a package, and {location} is not one")
        if settings.weights != "auto" and all(isinstance(one, Package) for one in packed):
            raise StartupError(f"{location} is a package, whose weights are fixed; drop --weights")
        if settings.load_format == "random" and any(packed):
            raise StartupError("a package is served only with its own weights; drop --load-format")
        if settings.package_activations == "split" and settings.deterministic:
            raise StartupError(
                "--package-activations split makes tokens depend on what is cached, which "
                "--deterministic rules out; choose a16 or a8"
            )

    def _check_cache_dtype(self, source: Checkpoint) -> None:
        if (asked := self._settings.kv_cache_dtype) == "auto":
            return
        states = {type(state) for kind in source.spec.kinds for state in kind.state(Shard())}
        if states & {Vectors, Recent}:
            attention = "latent" if Vectors in states else "compressed"
            fault = (
                f"a {source.family} model has {attention} attention, whose cache is always 16-bit"
            )
            fault += " and already compressed; drop the flag"
        elif KeysAndValues not in states:
            fault = f"{source.location} has no attention layer, and so no KV cache; drop the flag"
        elif asked == "fp8" and not self._device.gpu:
            fault = "it needs a GPU; on a CPU use int8, which is as small and more precise"
        else:
            return
        raise StartupError(f"--kv-cache-dtype {asked} can't work: {fault}")

    def _check_sizes(self, spec: ModelSpec) -> None:
        kernels = self._device.kernels(torch.bfloat16)
        for name, most in kernels.size_limits.items():
            if (size := max(sizes.get(name, 0) for sizes in spec.sizes)) > most:
                raise StartupError(
                    f"config.json has {name} of {size}, "
                    f"but {kernels.name} kernels take up to {most}"
                )
