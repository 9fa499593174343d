"""The rows' block tables on the device, and how a step's new blocks reach them."""

from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.engine.plan import Grant
from tailrace.kernels.interface import Kernels

# The tables are updated in cells of 16 bytes, so that a GPU copies them as it does KV blocks and
# needs no other compiled variant.
_CELL = 4
_MOST_CELLS = 1024  # In one copy.
_FEW_GRANTS = 3  # So many uploads cost about as much as one upload and a kernel.


def _as_cells(values: Tensor) -> Tensor:
    return values.view(-1, _CELL).view(torch.uint8)


class BlockTables:
    """Keeps the tables on the host too, so that one copy brings any number of grants."""

    def __init__(self, kernels: Kernels[Any, Any], tables: int, rows: int, width: int) -> None:
        self._kernels, self._rows, self._width = kernels, rows, width
        size = tables * rows * width
        self._host = numpy.zeros(size + -size % _CELL, numpy.int32)
        self._flat = torch.zeros(len(self._host), dtype=torch.int32, device=kernels.device)
        self.tables = self._flat[:size].view(tables, rows, width)
        self._cells = _as_cells(self._flat)
        # The contents of the cells that change, and then their indices.
        self._staged = self._flat.new_zeros(_MOST_CELLS * (_CELL + 1))
        self._staged_cells = _as_cells(self._staged[: _MOST_CELLS * _CELL])

    def clear(self) -> None:
        self._host.fill(0)
        self._flat.zero_()

    def update(self, grants: list[Grant]) -> None:
        cells: set[int] = set()
        for row, first, blocks, table in grants:
            start = (table * self._rows + row) * self._width + first
            self._host[start : (end := start + len(blocks))] = blocks
            if len(grants) <= _FEW_GRANTS:
                self._kernels.upload(self._flat, start, blocks)
            else:
                cells.update(range(start // _CELL, (end - 1) // _CELL + 1))
        changed = list(cells)
        for first in range(0, len(changed), _MOST_CELLS):
            self._copy(numpy.array(changed[first : first + _MOST_CELLS], numpy.int32))

    def _copy(self, cells: NDArray[numpy.int32]) -> None:
        count, contents = len(cells), self._host.reshape(-1, _CELL)[cells]
        self._kernels.upload(self._staged, 0, numpy.concatenate((contents.ravel(), cells)))
        indices = self._staged[count * _CELL : count * (_CELL + 1)]
        self._kernels.copy_blocks(self._cells, indices, self._staged_cells[:count], to_blocks=True)
