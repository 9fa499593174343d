"""A QSRT package as a source of weights: plain tensors, and routed experts that stay coded."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from tailrace.engine import host
from tailrace.engine.errors import StartupError
from tailrace.engine.loading.qsrt import atoms
from tailrace.engine.loading.qsrt.model import check_model
from tailrace.engine.loading.qsrt.pieces import Pieces, UnverifiedFile, VerifiedFile
from tailrace.engine.loading.qsrt.seal import STORAGE, QsrtSeal
from tailrace.engine.loading.tensors import TensorFiles
from tailrace.engine.loading.weight_file import WeightFile
from tailrace.engine.models.coded import Path
from tailrace.engine.models.parallelism import Parallelism
from tailrace.engine.models.sources import MlpSource, Part, Tensors
from tailrace.engine.models.spec import ModelSpec
from tailrace.kernels.qsrt import PAIR, PAIR_BITS, QsrtWeights

_PATHS: dict[str, Path] = {"w4a8": "a8", "w4a16": "a16"}  # By the descriptor's `runtime`.
_MOST_HASHERS = 8


class QsrtPackage(Tensors):
    """Serves a package's weights to the loader, after `open`. Its `coded` is a `Coder`."""

    bits = PAIR_BITS // 2

    def __init__(self, seal: QsrtSeal, family: str, spec: ModelSpec, dtype: torch.dtype) -> None:
        """`dtype` is what the config claims. `open` replaces it with the tensors' own."""
        self.seal, self.digest, self.dtype = seal, seal.digest, dtype
        self.on_read: Callable[[int], None] = lambda _: None  # Called with each read's bytes.
        self._shape = check_model(seal, family, spec)
        self.runtime: str | None = seal.descriptor.find("runtime")
        if self.runtime is not None:
            seal.descriptor.only("runtime", *_PATHS)
        self.preferred_path = _PATHS.get(self.runtime or "")
        self._weight_files = sorted({*seal.index.values(), *seal.layers.values()})
        self._loaded: dict[int, tuple[range, range]] = {}  # Experts and channels, by layer.

    @property
    def facts(self) -> dict[str, Any]:
        """What /v1/runtime says of it, beside the digest."""
        return {"bits": self.bits, "format": STORAGE, "runtime": self.runtime}

    @property
    def stored_bytes(self) -> int:
        """The total size of the files that hold the weights."""
        return sum(self.seal.sizes[name] for name in self._weight_files)

    def expert_bytes(self, predicts: bool, own: ModelSpec) -> int:
        """The memory that a rank's routed experts take. `predicts` adds the first MTP layer."""
        shape, shard = self._shape, own.shard
        layers = sum(kind.routed is not None for kind in own.kinds) + predicts
        experts = len(shard.experts(shape.count))
        channels = len(shard.expert_channels(shape.intermediate, PAIR))
        return layers * atoms.resident_bytes(shape, experts, channels)

    def open(self, ranks: Parallelism | None = None) -> None:
        """Hashes every file, and checks all of the layers' files but their atoms.

        Among `ranks`, only rank 0 hashes. The others check what they read against its pieces.
        """
        seal, files = self.seal, {}
        hashed = {} if ranks and ranks.rank else self._hash_files()
        for name in self._weight_files:
            pieces = asdict(hashed[name]) if hashed else None
            pieces = ranks.from_first_rank("hash the package", pieces) if ranks else pieces
            assert pieces
            file = VerifiedFile(seal.folder, name, Pieces(**pieces))
            files[file.path] = file
        index = {tensor: seal.folder.path / name for tensor, name in seal.index.items()}
        self._base = TensorFiles(sorted(set(index.values())), index, None, (), files.__getitem__)
        self._base.on_read = lambda size: self.on_read(size)
        self.dtype = self._base.dtype
        self._layers = {
            layer: atoms.AtomFile(
                WeightFile(files[seal.folder.path / name]), layer, self._shape, seal.descriptor
            )
            for layer, name in seal.layers.items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self.seal.index

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        return self._base.read(name, *shape, part=part)

    def coded(self, source: MlpSource) -> QsrtWeights:
        layer = int(source.name.removesuffix(".mlp.experts").rpartition(".")[2])
        weights = self._layers[layer].read(source.experts, source.channels)
        self._loaded[layer] = source.experts, source.channels
        self.on_read(atoms.resident_bytes(self._shape, len(source.experts), len(source.channels)))
        return weights

    def check_unread(self, predictors: int) -> None:
        """Checks the scales in this rank's atoms of any MTP layer that loading left out."""
        for layer in sorted(self._layers.keys() - self._loaded.keys()):
            self._layers[layer].read(*self._loaded[min(self._loaded)])

    def _hash_files(self) -> dict[str, Pieces]:
        """Checks every file. Only those that hold weights are read in pieces later."""
        seal, names = self.seal, self._weight_files
        for name in sorted(seal.checksums.keys() - names):
            seal.folder.check_file(name, seal.sizes[name], seal.checksums[name])
        with ThreadPoolExecutor(min(host.usable_cores(), _MOST_HASHERS), "tailrace-hash") as pool:
            return dict(zip(names, pool.map(self._hash, names), strict=True))

    def _hash(self, name: str) -> Pieces:
        """Cuts between tensors and atoms, so that reading one takes nothing of its neighbours."""
        file = UnverifiedFile(self.seal.folder, name, self.seal.sizes[name])
        try:
            header = WeightFile(file)
        except StartupError:  # Either the hash or the verified header will name the fault.
            cuts = []
        else:
            cuts = [tensor.start for tensor in header.tensors.values()]
            cuts += atoms.bundle_bounds(header, self._shape)
        return file.hash(self.seal.checksums[name], cuts)
