"""Turns the layers' declared state into memory: KV blocks, their tables, and per-row state.

All keys and values live in one pool of equal blocks. If some layers have a window and others don't,
the layers are divided among several block tables, each with one window and a block's worth of
layers. A table with a window can then give its old blocks back to the pool. A snapshot of a row's
state is stored in blocks of the same pool. Pooled entries share the first table's blocks.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.engine.kv.paging import Paging
from tailrace.engine.models.activations import Activations, total_width
from tailrace.engine.models.shard import Shard
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.models.state import (
    Held,
    KeysAndValues,
    PerRow,
    Pooled,
    Recent,
    SharedWith,
    State,
    Vectors,
)
from tailrace.kernels.compressed import Entries
from tailrace.kernels.interface import BLOCK_SIZE, CacheShape, Kernels

_ALIGNMENT = 256  # Of each layer's per-row state and pooled entries, in bytes.
_LEAST_BLOCK = 1 << 16  # In bytes, for a model that has only per-row state.
_COST_OF_A_TABLE = 0.02  # One more table is worth it if it saves this share of the memory.


class PagedCache(NamedTuple):
    """What a layer gets for `KeysAndValues` or `SharedWith`."""

    cache: Any
    table: int


def _declared(spec: ModelSpec, shard: Shard) -> list[tuple[int, State]]:
    """Each state with the number of its layer, in the order in which the layers take them."""
    return [
        (index, state)
        for index, layer in enumerate(spec.layers)
        for block in layer.blocks
        for state in block.kind.state(shard)
    ]


def _divide(layers: Sequence[KeysAndValues]) -> list[list[int]]:
    """Divides the layers among tables of about equal size. Those without a window come first."""
    sizes = [layer.kv_heads * layer.head_dim for layer in layers]
    windows = sorted({layer.window or 0 for layer in layers})
    classes = [[i for i, each in enumerate(layers) if (each.window or 0) == w] for w in windows]
    if len(classes) < 2:
        return classes or [[]]

    def fill(members: list[int], room: int) -> list[list[int]]:
        tables: list[list[int]] = [[]]
        for index in members:
            if sum(sizes[i] for i in tables[-1]) + sizes[index] > room:
                tables.append([])
            tables[-1].append(index)
        return tables

    def cost(room: int) -> float:
        counts = [len(fill(members, room)) for members in classes]
        used = (sum(sizes[i] for i in members) for members in classes)
        waste = max(count * room / size for count, size in zip(counts, used, strict=True))
        return waste + _COST_OF_A_TABLE * sum(counts)

    rooms = {size * count for size in set(sizes) for count in range(1, len(sizes))}
    room = min(sorted(room for room in rooms if room >= max(sizes)), key=cost)
    return [table for members in classes for table in fill(members, room)]


class StateLayout:
    """Where one rank keeps each of a model's states. It allocates nothing."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels[Any, Any],
        slides: bool = True,
        drafted: bool = False,
        handed: Recent | None = None,
    ) -> None:
        """Unless it `slides`, as a draft model's doesn't, it has one whole table and no snapshots.

        If `drafted`, a draft model shares the first table, which must then keep every block.
        `handed` is what the model keeps for its MTP layer, after its layers' own state.
        """
        self._spec, self._kernels, self._saved = spec, kernels, slides
        self._handed: list[tuple[int, State]] = [(len(spec.layers), handed)] if handed else []
        self.states = _declared(spec, spec.shard) + self._handed
        # By the whole model's sizes, so that every rank has the same tables.
        paged = [s for _, s in _declared(spec, Shard()) if isinstance(s, KeysAndValues)]
        self.vectors = [s.width for _, s in self.states if isinstance(s, Vectors)]
        self.tables = _divide(paged)
        windows = [paged[table[0]].window if table else None for table in self.tables]
        pooled = any(isinstance(state, Pooled) for _, state in self.states)
        if not slides or (windows[0] and (drafted or self.vectors or pooled)):
            self.tables, windows = [list(range(len(paged)))], [None]
        self.page_bytes, self.state_bytes = self._sizes(spec.shard)
        each_rank = map(self._sizes, spec.shard.of_every_rank())
        snapshot = max(-(-state // page) if state and slides else 0 for page, state in each_rank)
        self.paging = Paging(tuple(windows), snapshot)

    @property
    def block_bytes(self) -> int:
        return self.page_bytes + 2 * BLOCK_SIZE * sum(self.vectors)

    @property
    def row_bytes(self) -> int:
        """A row's state is padded to whole blocks, so that a snapshot is a plain copy."""
        return self.paging.snapshot * self.page_bytes or self.state_bytes

    @property
    def held_width(self) -> int:
        return sum(total_width(s.buffers) for _, s in self.states if isinstance(s, Held))

    def shape_of(self, state: KeysAndValues) -> CacheShape:
        return CacheShape(state.kv_heads, state.head_dim, self._spec.cache_dtype)

    def _sizes(self, shard: Shard) -> tuple[int, int]:
        """The bytes of a rank's block of keys and values, and of its state for one row."""
        states = [state for _, state in _declared(self._spec, shard) + self._handed]
        shapes = (self.shape_of(s) for s in states if isinstance(s, KeysAndValues))
        sizes = [self._kernels.cache_bytes(shape) for shape in shapes]
        row = sum(self.room(s) for s in states if isinstance(s, PerRow | Recent))
        pooled = sum(self.room(s) for s in states if isinstance(s, Pooled))
        page = max(sum(sizes[i] for i in table) for table in self.tables)
        page = page or (_LEAST_BLOCK if row and self._saved and not pooled else 0)
        return pooled + (self._kernels.block_bytes(page) if page else 0), row

    def array_of(self, state: PerRow | Recent | Pooled) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and type of a state's part of one row or block."""
        if isinstance(state, PerRow):
            return (state.floats,), torch.float32
        vectors = state.size if isinstance(state, Recent) else -(-BLOCK_SIZE // state.stride)
        return (vectors, state.width), self._kernels.cache_type

    def room(self, state: PerRow | Recent | Pooled) -> int:
        shape, dtype = self.array_of(state)
        return max(1, -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT)) * _ALIGNMENT

    def view(self, memory: Tensor, offset: int, state: PerRow | Recent | Pooled) -> Tensor:
        """The state, `offset` bytes into each row or block of `memory`."""
        shape, dtype = self.array_of(state)
        own = memory[:, offset : offset + math.prod(shape) * dtype.itemsize]
        return own.view(dtype).view(len(memory), *shape)


class Caches:
    """One rank's allocated state. Iterating gives each layer what it declared, in order."""

    def __init__(
        self, layout: StateLayout, kernels: Kernels[Any, Any], blocks: int, rows: int, held: int
    ) -> None:
        """`blocks` and `rows` include those for padding. A step with drafts has `held` tokens."""
        self._kernels, snapshot, size = kernels, layout.paging.snapshot, layout.page_bytes
        self.paged: list[Tensor] = []  # Each of these divides evenly among the blocks.
        self.rows: Tensor | None = None  # [rows, bytes]
        if size:
            self.paged.append(kernels.allocate_blocks(blocks, size))
        if layout.row_bytes:
            self.rows = kernels.allocate_blocks(rows, layout.row_bytes)
        self._snapshot = torch.zeros(snapshot, dtype=torch.int32, device=kernels.device)
        self._items: list[Any] = []
        table_of = {index: t for t, table in enumerate(layout.tables) for index in table}
        numbers, offsets, row_offset = itertools.count(), [0] * len(layout.tables), 0
        pooled_offset = size  # Entries fill a block from its end.
        self.per_row: list[Tensor] = []  # Each layer's part of `rows`.
        by_layer: dict[int, PagedCache] = {}
        for layer, state in layout.states:
            match state:
                case KeysAndValues():
                    table, shape = table_of[next(numbers)], layout.shape_of(state)
                    cache = kernels.cache_in(self.paged[0], offsets[table], shape)
                    offsets[table] += kernels.cache_bytes(shape)
                    by_layer[layer] = PagedCache(cache, table)
                    self._items.append(by_layer[layer])
                case SharedWith():
                    self._items.append(by_layer[state.layer])
                case Vectors():
                    self.paged.append(kernels.allocate_slots(blocks, state.width))
                    self._items.append(self.paged[-1])
                case Pooled():
                    pooled_offset -= layout.room(state)
                    own = layout.view(self.paged[0], pooled_offset, state)
                    self._items.append(Entries(own, state.stride))
                case PerRow() | Recent():
                    assert self.rows is not None
                    self.per_row.append(layout.view(self.rows, row_offset, state))
                    self._items.append(self.per_row[-1])
                    row_offset += layout.room(state)
                case Held():
                    self._items.append(Activations.allocate(kernels, 0, state.buffers, held))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def copy_state(self, row: int, blocks: Sequence[int], to_blocks: bool) -> None:
        """Saves a row's state as a snapshot in `blocks`, or restores it from there."""
        assert self.rows is not None
        self._kernels.upload(self._snapshot, 0, blocks)
        flat = self.rows[row].view(len(blocks), -1)
        self._kernels.copy_blocks(self.paged[0], self._snapshot, flat, to_blocks)
