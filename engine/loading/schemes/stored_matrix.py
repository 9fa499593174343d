"""One quantized matrix's tensors, and the checked reads that the formats' readers share."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NoReturn

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.schemes.scheme import PER_TENSOR, SERVED, Block, Scheme
from tailrace.engine.loading.weight_file import Stored
from tailrace.engine.models.sources import Cut
from tailrace.kernels.quantized import Factor

FLOATS = "BF16", "F16", "F32"
EXPONENTS = "F8_E8M0", "U8"  # Both hold e8m0 floats.
SCALES = "_scale", "_scale_inv", "_weight_scale"  # Despite its name, the second multiplies too.


def companion(name: str, suffix: str) -> str:
    """A suffix that starts with a dot replaces ".weight". Any other is added to the name."""
    return (name.removesuffix(".weight") if suffix.startswith(".") else name) + suffix


class StoredMatrix:
    """Reads what `cut` needs from a matrix's tensors. Shapes leave out the experts' dimension."""

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, Stored],
        cut: Cut,
        scheme: Scheme,
        on_read: Callable[[int], None],
    ) -> None:
        """`name` is the one that the matrix would have if it were not quantized."""
        self.name, self.cut, self.scheme = name, cut, scheme
        self._tensors, self._on_read = tensors, on_read
        self.found: set[str] = set()

    @cached_property
    def rows(self) -> Tensor:
        """The numbers of the wanted rows."""
        return torch.arange(self.cut.outputs)[self.cut.rows]

    def find(self, *suffixes: str) -> Stored | None:
        for suffix in suffixes:
            if stored := self._tensors.get(companion(self.name, suffix)):
                self.found.add(stored.name)
                return stored
        return None

    def require(self, *suffixes: str) -> Stored:
        if stored := self.find(*suffixes):
            return stored
        missing = companion(self.name, suffixes[0])
        raise StartupError(f"the checkpoint has no tensor {missing}, which {self.name} needs")

    def shape(self, stored: Stored) -> tuple[int, ...]:
        return stored.shape[1:] if self.cut.expert else stored.shape

    def check(self, stored: Stored, kinds: Sequence[str], *shape: int) -> None:
        if stored.kind not in kinds:
            raise StartupError(
                f"{stored.name} is {stored.type_name}, but must be {' or '.join(kinds)}; {SERVED}"
            )
        if stored.shape != self._stacked(shape):
            self.refuse_shape(stored, shape)

    def refuse_shape(self, stored: Stored, *shapes: tuple[int, ...]) -> NoReturn:
        implied = " or ".join(dict.fromkeys(str(list(self._stacked(each))) for each in shapes))
        raise StartupError(
            f"{stored.name} has shape {list(stored.shape)}, but config.json implies {implied}"
        )

    def read(self, stored: Stored, kinds: Sequence[str], *shape: int) -> Tensor:
        self.check(stored, kinds, *shape)
        return self._runs(stored, [(0, 1)], math.prod(shape)).view(shape)

    def read_rows(self, stored: Stored, kinds: Sequence[str], *shape: int) -> Tensor:
        """The wanted rows of a tensor that is [outputs, *shape], each flattened."""
        self.check(stored, kinds, self.cut.outputs, *shape)
        rows = self.rows
        lasts = (rows.diff() != 1).nonzero()[:, 0].tolist()
        bounds = zip([0, *(at + 1 for at in lasts)], [*lasts, len(rows) - 1], strict=True)
        runs = [(int(rows[first]), int(rows[last]) + 1) for first, last in bounds]
        return self._runs(stored, runs, math.prod(shape))

    def factor(self, stored: Stored, kinds: Sequence[str], blocks: Sequence[Block]) -> Factor:
        """Reads one number for each block, where the blocks are of one of the given sizes."""
        shape, outputs = self.shape(stored), self.cut.outputs
        if stored.shape in ((), (1,)) and stored.kind in kinds:  # Any experts share it.
            self._on_read(stored.size)
            values, block = stored.elements(0, 1).view(1, 1), self._within(PER_TENSOR)
        else:
            # ModelOpt gives a grid of blocks the shape [down, 1, across, 1].
            grid = shape[::2] if shape[1::2] == (1, 1) else (*shape, 1, 1)[: max(2, len(shape))]
            block = self.block(stored, grid, blocks)
            if block.rows == 1 and shape[:1] == (outputs,):
                return _factor(self.read_rows(stored, kinds, *shape[1:]), block, stored.kind)
            values = self.read(stored, kinds, *shape).view(grid)
        as_bytes = values.view(torch.uint8)[self.rows // block.rows]  # torch can't index FP8.
        return _factor(as_bytes.view(values.dtype), block, stored.kind)

    def block(self, stored: Stored, grid: tuple[int, ...], blocks: Sequence[Block]) -> Block:
        """The one of `blocks` that tiles the matrix in this grid. The last ones may be partial."""
        grids = {self._within(block): self.grid(block) for block in blocks}
        fitting = [block for block, own in grids.items() if own == grid]
        if len(fitting) > 1:
            sizes = " and ".join(f"{rows} x {columns}" for rows, columns in fitting)
            raise StartupError(f"{stored.name} fits both of config.json's blocks, {sizes}")
        outputs, inputs = self.cut.outputs, self.cut.inputs
        if not fitting and grid == (2, 1) and self.name.endswith("gate_up_proj"):
            return Block(outputs // 2, inputs)  # The gate and the up projection have a scale each.
        if not fitting:
            self.refuse_shape(stored, *(grids.values() or [(1, 1)]))
        return fitting[0]

    def grid(self, block: Block) -> tuple[int, int]:
        return -(-self.cut.outputs // block.rows), -(-self.cut.inputs // block.columns)

    def _within(self, block: Block) -> Block:
        return Block(min(block.rows, self.cut.outputs), min(block.columns, self.cut.inputs))

    def _stacked(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.cut.expert[1], *shape) if self.cut.expert else shape

    def _runs(self, stored: Stored, runs: list[tuple[int, int]], width: int) -> Tensor:
        """Ranges of rows of `width` elements, from the wanted expert."""
        start = self.cut.expert[0] * math.prod(stored.shape[1:]) if self.cut.expert else 0
        parts = [stored.elements(start + a * width, start + b * width) for a, b in runs]
        self._on_read(sum(part.nbytes for part in parts))
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(-1, width)


def _factor(values: Tensor, block: Block, kind: str) -> Factor:
    if kind in FLOATS or kind == "I8":
        return Factor(values, block.columns)
    return Factor(values.view(torch.uint8), block.columns, "e8m0" if kind in EXPONENTS else "e4m3")
