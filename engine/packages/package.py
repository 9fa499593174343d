"""A sealed package as a source of weights, checked against what the model's config asks for."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import PackageError
from tailrace.engine.models.parallelism import Parallelism
from tailrace.engine.models.sources import MlpSource, Part, Tensors
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.packages import layout
from tailrace.engine.packages.manifest import FLOATS, MANIFEST, sha256
from tailrace.engine.packages.seal import SealedFolder
from tailrace.kernels.trellis import ATOM, CodedWeights


class Package(Tensors):
    """Serves a package's weights to the loader: it implements `Tensors`, and `coded` is a `Coder`.

    Opening one checks that its descriptors agree with its tensors.
    """

    def __init__(self, sealed: SealedFolder, family: str, spec: ModelSpec) -> None:
        manifest = sealed.manifest
        self.sealed, self.digest, self.code = sealed, sealed.digest, manifest.code
        self.dtype = FLOATS[manifest.dtype]
        self.on_read: Callable[[int], None] = lambda _: None  # Called with each read's bytes.
        self._spec, self._tensors = spec, manifest.contents.tensors
        self._mlps, self._used = manifest.contents.mlps, set[str]()
        if manifest.family != family:
            raise self._disagrees("config.json", f"it has a {manifest.family}, not a {family}")
        for name, mlp in self._mlps.items():
            expected = layout.mlp_tensors(mlp.descriptor, self.code.bits)
            for part, (dtype, shape) in expected.items():
                self._expect(f"{name}.{part}", dtype, shape, "the tensors")
            if len(mlp.atoms) != (count := math.prod(expected["atoms"][1][:2])):
                cause = f"it hashes {len(mlp.atoms)} of the {count} atoms of {name}"
                raise self._disagrees("the tensors", cause)

    @property
    def facts(self) -> dict[str, Any]:
        """What /v1/runtime says of it, beside the digest."""
        return {"bits": self.code.bits}

    @property
    def stored_bytes(self) -> int:
        """The total size of the files that hold the weights."""
        files = self.sealed.manifest.contents.files
        return sum(files[name].size for name in {tensor.file for tensor in self._tensors.values()})

    def resident_bytes(self, int8_bytes: float, predicts: bool, own: ModelSpec) -> int:
        """The memory that a rank's shard takes once loaded. `predicts` adds the first MTP layer."""
        part, whole = own.parameters(predicts), self._spec.parameters(predicts)
        coded, other = part.coded / max(whole.coded, 1), part.other / max(whole.other, 1)
        factors = {"U8": coded, "I8": other * int8_bytes}
        names = (n for n in self._within(int(predicts)) if not n.endswith(layout.INT8_SCALES))
        return int(
            sum(t.size * factors.get(t.dtype, 1) for t in map(self._tensors.__getitem__, names))
        )

    def open(self, ranks: Parallelism | None = None) -> None:
        """Hashes every file, unless it is one of several `ranks`, which hash what they read."""
        self.sealed.locate_tensors() if ranks else self.sealed.check_files()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """Reads the whole tensor before taking `part`, since one hash covers all of it."""
        entry = self._tensors.get(name)
        if entry and entry.dtype == "I8" and len(shape) == 2:
            self._expect(name, "I8", shape, "config.json")
            groups, scales = -(-shape[1] // layout.INT8_GROUP), name + layout.INT8_SCALES
            self._expect(scales, "BF16", (shape[0], groups), "the tensors")
            return layout.restore_int8(self.tensor(name), self.tensor(scales), self.dtype)[part]
        dtype = entry.dtype if entry and entry.dtype in FLOATS else self.sealed.manifest.dtype
        self._expect(name, dtype, shape, "config.json")
        return self.tensor(name)[part]

    def coded(self, source: MlpSource) -> CodedWeights:
        name, wanted = source.name, layout.describe(source)
        if name not in self._mlps:
            raise self._disagrees("config.json", f"it has no {name}")
        for field, value in asdict(self._mlps[name].descriptor).items():
            if value != (implied := getattr(wanted, field)):
                cause = f"its {name} has {field} {value}, not {implied}"
                raise self._disagrees("config.json", cause)
        parts = layout.mlp_tensors(wanted, self.code.bits)
        stored = {part: self.tensor(f"{name}.{part}") for part in parts if part != "atoms"}
        first, end = source.channels.start, source.channels.stop
        stored["atoms"] = self.atoms(name, source.experts, range(first // ATOM, -(-end // ATOM)))
        if first:  # The ranks' outputs are summed, so only the first adds the bias.
            stored.pop("output_bias", None)
        weights = layout.restore_mlp(stored, wanted, self.code)
        for floats in (weights.scales, weights.biases):
            self._check_finite(f"{name}.atoms", floats)
        return weights

    def atoms(self, mlp: str, experts: range, atoms: range) -> Tensor:
        """Reads and verifies only the given atoms. Returns [experts, atoms, bytes]."""
        self._used.add(name := f"{mlp}.atoms")
        _, each, size = self._tensors[name].shape
        taken = torch.empty(len(experts), len(atoms), size, dtype=torch.uint8)
        for own, expert in zip(taken, experts, strict=True):
            start = (expert * each + atoms.start) * size
            own[:] = self.sealed.unchecked(name, start, own.numel()).view(own.shape)
            for content, atom in zip(own.numpy(), atoms, strict=True):
                if sha256(content) != self._mlps[mlp].atoms[expert * each + atom]:
                    raise self.sealed.changed(name, f"atom {atom} of expert {expert} in {mlp}")
        self.on_read(taken.nbytes)
        return taken

    def tensor(self, name: str) -> Tensor:
        self._used.add(name)
        self._check_finite(name, tensor := self.sealed.tensor(name))
        self.on_read(tensor.nbytes)
        return tensor

    def check_unread(self, predictors: int) -> None:
        """Checks that loading read every tensor. Skipping one would serve a different model."""
        for name in self._within(predictors):
            if name not in self._used:
                raise self._disagrees("config.json", f"it has {name}, but the model has none")

    def _within(self, predictors: int) -> Iterator[str]:
        """Yields every tensor's name, except in the MTP layers after the first `predictors`."""
        spec, mtp = self._spec, self._spec.mtp
        for name in self._tensors:
            if mtp and mtp.root:
                if predictors or not name.startswith(f"{mtp.root}."):
                    yield name
                continue
            layer = re.match(rf"(?:.*\.)?{spec.names.layers}\.([0-9]{{1,6}})\.", name)
            beyond = layer and mtp and int(layer[1]) >= len(spec.layers) + predictors
            if not (layer and mtp and beyond and f"{layer[0]}{mtp.merge}.weight" in self._tensors):
                yield name

    def _expect(self, name: str, dtype: str, shape: tuple[int, ...], other: str) -> None:
        if (entry := self._tensors.get(name)) is None:
            raise self._disagrees(other, f"it has no tensor {name}")
        if (entry.dtype, entry.shape) != (dtype, shape):
            cause = f"its {name} is {entry.dtype} {list(entry.shape)}, not {dtype} {list(shape)}"
            raise self._disagrees(other, cause)

    def _check_finite(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.is_floating_point() and not tensor.isfinite().all():
            file = self.sealed.folder / self._tensors[name].file
            raise PackageError(file, f"{name} holds NaN or infinite values")

    def _disagrees(self, other: str, cause: str) -> PackageError:
        return PackageError(self.sealed.folder / MANIFEST, f"it disagrees with {other}: {cause}")
