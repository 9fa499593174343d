"""How the self-check copies a kernel's inputs to the host, and compares its results."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tailrace.kernels.compressed import Entries
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.choices import indexing_is_valid
from tailrace.kernels.interface import BLOCK_SIZE, Batch, Tables
from tailrace.kernels.reference.backend import ReferenceKernels
from tailrace.kernels.scaled_cache import ScaledCache

_TOLERANCE = 0.03  # Relative to a row's L2 norm. Rounding to bf16 uses a tenth of it.
_SHORT_LIST = 16  # A top-k for the indexer, well below the self-check's longest context.
_SAMPLE = 128  # Tokens. No tile has more rows.
_T = TypeVar("_T")
_Cache = TypeVar("_Cache", bound=Tensor | ScaledCache)


class MismatchError(Exception):
    """A GPU kernel's result differs from the reference's."""


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative L2 error of any row. A NaN counts as an infinite error."""
    actual, expected = (x.cpu().float().reshape(len(x), x[0].numel()) for x in (actual, expected))
    errors = (actual - expected).square().sum(1).sqrt() / (expected.square().sum(1).sqrt() + 1e-3)
    return float(errors.nan_to_num(torch.inf).max())


def host_copy(value: _T) -> _T:
    """A copy on the host, with activations in float32."""
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        return cast(_T, value.to("cpu", dtype, copy=True))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: host_copy(getattr(value, f.name)) for f in fields(value)})
    return value


def first_blocks(cache: _Cache, used: Tensor) -> _Cache:
    """A copy on the host, up to the highest of the blocks in `used`.

    `cache` is from `cache_in`, or from `allocate_slots` with a row for each slot.
    """
    blocks = int(used.max()) + 1
    first = cache[: blocks * BLOCK_SIZE if len(cache.shape) == 2 else blocks]
    return cast(_Cache, first.to("cpu", copy=True))


def only_tokens(batch: Batch, own: Tensor | slice) -> Batch:
    """A batch on the host, cut to some of its tokens, as the references of attention read it."""
    if isinstance(own, slice):
        return batch
    entry_rows, counts = torch.unique_consecutive(rows := batch.rows[own], return_counts=True)
    return replace(
        batch,
        entry_rows=entry_rows,
        starts=torch.cat([counts.new_zeros(1), counts.cumsum(0)]),
        rows=rows,
        positions=batch.positions[own],
        horizons=None if batch.horizons is None else batch.horizons[own],
    )


class Comparison:
    """What the checks of all ops share. It knows the part of the model that a step has reached."""

    def __init__(
        self, kernels: GpuKernels, reference: ReferenceKernels, places: Mapping[int, str], rows: int
    ) -> None:
        self._kernels, self._reference, self._rows = kernels, reference, rows
        self._places, self._place = places, "the inputs"
        self.thinned = False  # Products and attention compare only a sample of a step's tokens.

    def reach(self, *arguments: object) -> None:
        """Notes the part of the model that an op's arguments begin, if they begin one."""
        for argument in arguments:
            self._place = self._places.get(id(argument), self._place)

    def _tokens_to_compare(self, count: int) -> Tensor | slice:
        """A sample has a token for each row of a tile, drawn from all tiles, and the last token."""
        if not self.thinned or count <= _SAMPLE:
            return slice(None)
        rows = torch.arange(_SAMPLE)
        tokens = rows + rows % ((count - 1 - rows) // _SAMPLE + 1) * _SAMPLE
        return torch.tensor(sorted({*tokens.tolist(), count - 1}))

    def _on_host(self, batch: Batch, tables: bool = False) -> Batch:
        """Copies a batch to the host. Its `Tables` are large, and left empty unless `tables`."""
        self._kernels.synchronize()  # Waits for pending uploads.
        rows, whole = self._rows if tables else 0, batch.tables
        cut = Tables(whole.counts[:rows], whole.biases[:rows], whole.masks[: None if tables else 0])
        state = replace(batch.state, block_table=batch.state.block_table[: self._rows])
        return host_copy(replace(batch, state=state, tables=cut, block_tables=None))

    def _run_both(self, op: str, *arguments: Any) -> None:
        self._kernels.synchronize()
        # An input that is also the output must be one tensor on the host too.
        places = [(x.data_ptr(), x.shape) if isinstance(x, Tensor) else id(x) for x in arguments]
        copy_at = {place: host_copy(x) for place, x in zip(places, arguments, strict=True)}
        copies = [copy_at[place] for place in places]
        getattr(self._reference, op)(*copies)
        getattr(self._kernels, op)(*arguments)
        for actual, expected in zip(arguments, copies, strict=True):
            if isinstance(actual, Tensor):
                self._compare(op, actual, expected)

    def _index(
        self,
        op: str,
        out: Tensor,
        queries: Tensor,
        gains: Tensor,
        keys: Tensor | Entries,
        batch: Batch,
    ) -> None:
        host_batch, lists = self._on_host(batch), [out]
        table = host_batch.state.block_table
        host_keys: Tensor | Entries
        if isinstance(keys, Entries):
            stride, host_keys = keys.stride, Entries(first_blocks(keys.memory, table), keys.stride)
        else:
            stride, host_keys = 1, first_blocks(keys, table)
        inputs = host_copy(queries), host_copy(gains), host_keys
        # The whole context fits in `out`, so nothing is ranked. A shorter list tests the ranking.
        if (host_batch.positions.max() + 1) // stride <= out.shape[1]:
            lists.append(out.new_zeros(len(out), _SHORT_LIST))
        for listed in lists:
            getattr(self._kernels, op)(listed, queries, gains, keys, batch)
            self._kernels.synchronize()
            if not indexing_is_valid(host_copy(listed), *inputs, host_batch):
                raise self._mismatch(op, "lists other positions than the reference")

    def _compare(self, op: str, actual: Tensor, expected: Tensor) -> None:
        self._kernels.synchronize()
        if actual.is_floating_point():
            if (error := row_error(actual, expected)) <= _TOLERANCE:
                return
            detail = f"differs from the reference by {error:.0%}, above {_TOLERANCE:.0%}"
        elif torch.equal(actual.cpu(), expected):
            return
        else:
            detail = "gives other values than the reference"
        raise self._mismatch(op, detail)

    def _compare_tokens(self, op: str, out: Tensor, own: Tensor | slice, expected: Tensor) -> None:
        self._kernels.synchronize()
        self._compare(op, out[own], expected)

    def _mismatch(self, op: str, detail: str) -> MismatchError:
        return MismatchError(f"in {self._place}, the {op} kernel {detail}")
