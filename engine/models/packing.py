"""Reads a checkpoint's modules and packs them into a kernel back end's layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.models.adapters import Adapters
from tailrace.engine.models.coded import ActivationPaths, CodedMlp
from tailrace.engine.models.parallelism import Parallelism
from tailrace.engine.models.rope import Rope, RopeTables
from tailrace.engine.models.rounding import rounded
from tailrace.engine.models.shard import Shard
from tailrace.engine.models.sources import ALL, Coder, Cut, Linear, MlpSource, Origin, Part, Tensors
from tailrace.engine.models.sublayer import Sublayer
from tailrace.engine.models.temporaries import temporary
from tailrace.kernels.interface import Kernels, Norm
from tailrace.kernels.weights import Weight, concatenate, decode


def chosen_rows(outputs: Sequence[int], rows: Sequence[slice]) -> slice | Tensor:
    """Indexes the given `rows` of each of several matrices that are stored concatenated."""
    numbers = torch.split(torch.arange(sum(outputs)), list(outputs))
    chosen = torch.cat([own[part] for own, part in zip(numbers, rows, strict=True)])
    return ALL if len(chosen) == sum(outputs) else chosen


def _stacked(weights: Sequence[Weight]) -> Weight:
    """`concatenate`, in a loading thread's own memory if the weights are plain ones of one type."""
    plain = [each for each in weights if isinstance(each, Tensor) and each.is_cpu]
    if len(plain) < len(weights) or len({each.dtype for each in plain}) > 1:
        return concatenate(weights)
    if len(plain) == 1:
        return plain[0]
    return torch.cat(plain, out=temporary(plain[0].dtype, sum(map(len, plain)), plain[0].shape[1]))


@dataclass(frozen=True, slots=True)
class NormStyle:
    """How a family's norms work."""

    eps: float
    centered: bool = False  # Layer norm with a bias, rather than RMS norm.
    offset: float = 0.0  # Added to the stored weights. Gemma 3 stores them minus 1.


@dataclass(frozen=True, slots=True, kw_only=True)
class Packer:
    """All that a kind of layer loads itself with. It reads the tensors under the prefix `at`."""

    files: Tensors
    kernels: Kernels[Any, Any]
    weights: str  # The value of `--weights`.
    at: str
    shard: Shard
    norms: NormStyle
    ropes: RopeTables
    coder: Coder | None  # Set if the model is a package.
    paths: ActivationPaths
    parallel: Parallelism | None
    layer: int = 0
    transposed: bool = False
    adapters: Adapters | None = None  # It is told where each packed matrix comes from.

    @property
    def int8(self) -> bool:
        """With int4 and fp8, the embedding, the head and the matrices of single heads are int8."""
        return self.weights != "auto"

    def within(self, module: str) -> Self:
        return replace(self, at=f"{self.at}{module}.")

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        return self.files.read(self.at + name, *shape, part=part)

    def matrix(self, name: str, cut: Cut) -> Weight:
        return self.files.matrix(self.at + name, cut)

    def __contains__(self, name: str) -> bool:
        return self.at + name in self.files

    def among(self, names: Sequence[str], suffix: str = "") -> str:
        """The one of these names that the checkpoint has, or else the first, for the error."""
        return next((name for name in names if name + suffix in self), names[0])

    def require_absent(self, name: str) -> None:
        """Refuses a tensor that the config has no place for. Ignoring it would change the model."""
        if name in self:
            raise StartupError(f"the checkpoint has {self.at}{name}, but its config has none")

    def floats(self, tensor: Tensor) -> Tensor:
        # A copy, since the tensor may be a view of a larger one, or be changed in place.
        return tensor.to(self.kernels.device, torch.float32, copy=True)

    def vector(self, name: str, width: int) -> Tensor:
        return self.floats(self.read(name, width))

    def indices(self, name: str, *shape: int, below: int) -> Tensor:
        tensor = self.files.indices(self.at + name, *shape, below=below)
        return tensor.to(self.kernels.device, torch.int32)

    def norm(self, name: str, width: int, order: Tensor | slice = ALL) -> Norm:
        """A norm in the family's style, with its weights in the given `order`."""
        style, weight = self.norms, self.vector(f"{name}.weight", width)[order]
        bias = self.vector(f"{name}.bias", width)[order] if style.centered else None
        return Norm(
            weight + style.offset if style.offset else weight, style.eps, bias, style.centered
        )

    def unweighted_norm(self, width: int) -> Norm:
        return Norm(self.floats(torch.ones(width)), self.norms.eps)

    def rope(self, rope: Rope, dim: int) -> Tensor:
        return self.ropes.angles(rope, dim)

    def query_gains(self, rope: Rope) -> Tensor | None:
        return self.ropes.query_gains(rope, self.kernels.dtype) if rope.query_growth else None

    def linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        rows: slice | Tensor = ALL,
        columns: slice = ALL,
    ) -> Linear:
        """Reads the given `rows` and `columns` of a linear layer.

        When ranks split the columns their outputs are summed, so only the first rank gets the bias.
        """
        if not bias:
            self.require_absent(f"{name}.bias")
        cut = Cut(outputs, inputs, rows, columns, transposed=self.transposed)
        weight = self.matrix(f"{name}.weight", cut)
        added = self.read(f"{name}.bias", outputs, part=(rows,)) if bias else None
        return Linear(weight, None if columns.start else added, self.origins(name, cut))

    def origins(self, name: str, cut: Cut) -> tuple[Origin, ...]:
        if not self.adapters:
            return ()
        rows, columns = torch.arange(cut.outputs)[cut.rows], torch.arange(cut.inputs)[cut.columns]
        return (Origin(self.at + name, (cut.outputs, cut.inputs), rows, columns),)

    def joined(
        self,
        names: Sequence[str],
        outputs: Sequence[int],
        inputs: int,
        bias: bool = False,
        rows: Sequence[slice] = (),
    ) -> Linear:
        """Concatenates the given `rows` of several matrices, stored separately or already fused."""
        rows = rows or [ALL] * len(outputs)
        if len(names) < len(outputs):
            return self.linear(names[0], sum(outputs), inputs, bias, chosen_rows(outputs, rows))
        each = zip(names, outputs, rows, strict=True)
        parts = [self.linear(name, size, inputs, bias, own) for name, size, own in each]
        biases = [part.bias for part in parts if part.bias is not None]
        weight, sizes = _stacked([p.weight for p in parts]), [len(p.weight) for p in parts]
        origins = tuple(
            origin.padded(sum(sizes[:index]), sum(sizes[index + 1 :]))
            for index, part in enumerate(parts)
            for origin in part.origins
        )
        return Linear(weight, torch.cat(biases) if bias else None, origins)

    def pack(self, linear: Linear, exact: bool = False) -> object:
        """Packs a matrix for the kernels.

        `exact` rules out quantized weights and activations, for small matrices such as routers,
        which make discrete choices and would save nothing.
        """
        weight = decode(linear.weight) if exact else self.rounded(linear.weight)
        matrix = self.kernels.pack(weight, linear.bias, int8=self.int8 and not exact)
        if self.adapters:
            self.adapters.note(matrix, linear.origins)
        return matrix

    def rounded(self, weight: Weight) -> Weight:
        return rounded(weight, self.weights, self.kernels.device)

    def coded(self, source: MlpSource) -> CodedMlp:
        assert self.coder
        return CodedMlp(self.kernels.pack_coded(source.own_shape, self.coder(source)), self.paths)

    def summed(self, own: Sublayer) -> Sublayer:
        """Under tensor parallelism, adds the collective that sums the ranks' outputs."""
        return self.parallel.summed(own, self.layer) if self.parallel else own

    def dispatched(self, own: Sublayer) -> Sublayer:
        """Adds the collectives of a mixture of experts."""
        return self.parallel.dispatched(own, self.layer) if self.parallel else own
