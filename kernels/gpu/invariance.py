"""Finds the faster products that `--deterministic` may use.

A product's bits are defined by its fixed tile. cuBLASLt, or a tile that suits the batch, takes that
tile's place only if a trial before the freeze gave the very same bits. So the verdicts change only
the speed: engines with other limits, and batch sizes that were never tried, give the same tokens.

Rounding a result to 16 bits hides nearly any change in the order of its sum. So in a trial the
inputs' second half cancels the first, and each result is nothing but that order's rounding error.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor

from tailrace.kernels.gpu.launcher import Launcher, tiles
from tailrace.kernels.gpu.matrix import Matrix
from tailrace.kernels.gpu.packed import BLOCK, Packed

_ALIGNMENT = 256  # torch tells cuBLASLt of alignments up to this, in bytes.
_DISTINCT_ROWS = 7
_BIAS = 1.37 / 2048  # About as large as a trial's results, so that it hides none of their bits.

Product = Callable[[Tensor, Tensor, Matrix | Packed], None]
"""Queues a product, given its outputs, its inputs and a matrix."""


def _offset(x: Tensor) -> int:
    return int(x.storage_offset()) % (_ALIGNMENT // x.itemsize)


def _like(x: Tensor, rows: int) -> Tensor:
    """NaNs with the stride and the alignment of `x`, by which kernels are chosen."""
    memory = x.new_full((_offset(x) + rows * x.stride(0),), torch.nan)
    return memory[_offset(x) :].view(rows, -1)[:, : x.shape[1]]


def _cancelling(like: Tensor, rows: int, inputs: int) -> Tensor:
    """Each input has its negative a whole number of blocks away, or is zero."""
    random, shape = torch.Generator().manual_seed(0), (_DISTINCT_ROWS, like.shape[1])
    # They span enough bits that no sum is exact, and stay within float16.
    sizes = 2.0 ** torch.randint(-8, 13, shape, generator=random)
    values = (torch.randn(shape, generator=random) * sizes).view(-1, inputs)
    shift = tiles(inputs, 2 * BLOCK) * BLOCK
    values[:, shift:] = -values[:, : inputs - shift]
    values[:, inputs - shift : shift] = 0
    chosen = torch.arange(rows, device=like.device) % _DISTINCT_ROWS
    return _like(like, rows).copy_(values.view(shape).to(like)[chosen])


def _repeating(matrix: Matrix | Packed) -> Matrix | Packed:
    """A matrix of the same shape and format, in which every block of columns is the first one."""
    if matrix.bias is not None:
        matrix = replace(matrix, bias=torch.full_like(matrix.bias, _BIAS))
    if isinstance(matrix, Packed):
        return matrix.repeating_first_block()
    if matrix.scales is None:
        columns = torch.arange(matrix.inputs, device=matrix.weight.device) % BLOCK
        return replace(matrix, weight=matrix.weight.index_select(1, columns))
    codes, scales = (x[:1].expand_as(x).contiguous() for x in (matrix.weight, matrix.scales))
    damping = None if matrix.damping is None else torch.ones_like(matrix.damping)
    return replace(matrix, weight=codes, scales=scales, damping=damping)


def _format(matrix: Matrix | Packed) -> Hashable:
    if isinstance(matrix, Packed):
        return matrix.layout, matrix.form.fp8_inputs, matrix.order is None
    return matrix.outputs, matrix.scales is None, matrix.damping is None


def _same(expected: Tensor, actual: Tensor) -> bool:
    """Results that are all alike, as from weights of zero, show no order of sums."""
    return bool(expected.min() < expected.max()) and torch.equal(expected, actual)


class Trials:
    """Compares ways to compute a product, once for each shape and format."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self.verdicts: dict[Hashable, bool] = {}

    def agree(
        self,
        name: Hashable,
        ways: tuple[Product, Product],
        operands: tuple[Tensor, Tensor, Matrix | Packed],
        rows: int,
        sharing: int = 1,
    ) -> bool:
        """Whether both ways gave the same bits for so many rows of operands like these.

        `name` must tell the ways from all others. `sharing` rows of outputs read one of inputs.
        """
        out, x, matrix = operands
        reordered = isinstance(matrix, Packed) and matrix.order is not None
        if matrix.inputs <= BLOCK or reordered:  # No inputs would cancel.
            return False
        shape = matrix.parts, matrix.inputs, matrix.bias is None, _format(matrix)
        key = name, rows, shape, out.dtype, out.stride(0), _offset(out), _offset(x)
        if key not in self.verdicts and not self._launch.frozen:
            try:
                results = _like(out, rows * sharing), _like(out, rows * sharing)
                given = _cancelling(x, rows, matrix.inputs), _repeating(matrix)
            except torch.OutOfMemoryError:  # The fixed tile needs no copy of the matrix.
                self.verdicts[key] = False
                return False
            for way, result in zip(ways, results, strict=True):
                way(result, *given)
            self._launch.device.wait(self._launch.device.event())
            self.verdicts[key] = _same(*results)
        return self.verdicts.get(key, False)
