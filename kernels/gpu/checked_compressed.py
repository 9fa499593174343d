"""The self-check of DeepSeek-V4's ops: rings, compressors, their attention, and streams."""

from dataclasses import replace

import torch
from torch import Tensor

from tailrace.kernels.compressed import Compressor, Entries
from tailrace.kernels.gpu.comparison import Comparison, first_blocks, host_copy
from tailrace.kernels.interface import Batch, Heads
from tailrace.kernels.streams import Connection


def _used_entries(cache: Entries | None, host_batch: Batch) -> Entries | None:
    table = host_batch.state.block_table
    return replace(cache, memory=first_blocks(cache.memory, table)) if cache else None


class CompressedChecks(Comparison):
    """The part of `CheckedKernels` for compressed attention and hyper-connections."""

    def rotate_tail(
        self, x: Tensor, dim: int, rope: Tensor, positions: Tensor, inverse: bool
    ) -> None:
        self._kernels.synchronize()
        expected, angles = host_copy(x), host_copy(rope[: int(positions.max()) + 1])
        self._reference.rotate_tail(expected, dim, angles, host_copy(positions), inverse)
        self._kernels.rotate_tail(x, dim, rope, positions, inverse)
        self._compare("rotate_tail", x, expected)
        # An error in the few rotated dimensions could pass as a share of the whole row.
        tails = (each.view(len(x), -1, dim)[..., dim - rope.shape[1] :] for each in (x, expected))
        self._compare("rotate_tail", *tails)

    def store_recent(self, ring: Tensor, x: Tensor, batch: Batch) -> None:
        host_batch, expected = self._on_host(batch), self._used_rows(ring)
        self._reference.store_recent(expected, host_copy(x), host_batch)
        self._kernels.store_recent(ring, x, batch)
        self._compare_vectors("store_recent", ring, expected)

    def load_recent(self, out: Tensor, ring: Tensor, batch: Batch) -> None:
        host_batch, expected = self._on_host(batch), host_copy(out)
        self._reference.load_recent(expected, self._used_rows(ring), host_batch)
        self._kernels.load_recent(out, ring, batch)
        self._compare("load_recent", out, expected)

    def compress(
        self,
        cache: Entries | None,
        x: Tensor,
        state: Tensor,
        rule: Compressor,
        batch: Batch,
        keep: bool,
    ) -> None:
        host_batch, after = self._on_host(batch), self._used_rows(state)
        expected = _used_entries(cache, host_batch)
        host_rule = host_copy(replace(rule, rope=rule.rope[: int(host_batch.positions.max()) + 1]))
        # An empty group's top score is zero on the GPU, and -inf in the reference.
        top, total, _ = after.chunk(3, 1)
        top.masked_fill_(total == 0, -torch.inf)
        self._reference.compress(expected, host_copy(x), after, host_rule, host_batch, keep)
        top.masked_fill_(total == 0, 0)
        self._kernels.compress(cache, x, state, rule, batch, keep)
        if cache and expected:
            self._compare_vectors("compress", cache.memory, expected.memory)
        self._compare_vectors("compress", *(s.view(len(s), 3, -1) for s in (state, after)))

    def index_entries(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Entries, batch: Batch
    ) -> None:
        self._index("index_entries", out, queries, gains, keys, batch)

    def attend_compressed(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        ring: Tensor,
        cache: Entries | None,
        chosen: Tensor | None,
        heads: Heads,
        batch: Batch,
    ) -> None:
        host_batch, expected = self._on_host(batch), host_copy(out)
        self._reference.attend_compressed(
            expected,
            host_copy(queries),
            host_copy(keys),
            self._used_rows(ring),
            _used_entries(cache, host_batch),
            host_copy(chosen),
            host_copy(heads),
            host_batch,
        )
        self._kernels.attend_compressed(out, queries, keys, ring, cache, chosen, heads, batch)
        self._compare("attend_compressed", out, expected)

    def read_streams(
        self, out: Tensor, gates: Tensor | None, streams: Tensor, rule: Connection
    ) -> None:
        self.reach(rule)
        self._run_both("read_streams", out, gates, streams, rule)

    def write_streams(self, streams: Tensor, delta: Tensor, gates: Tensor) -> None:
        self._run_both("write_streams", streams, delta, gates)

    def _used_rows(self, state: Tensor) -> Tensor:
        return state[: self._rows].to("cpu", copy=True)

    def _compare_vectors(self, op: str, memory: Tensor, expected: Tensor) -> None:
        """An unwritten vector may hold anything, so one with the expected bits always passes."""
        self._kernels.synchronize()
        actual = memory[: len(expected)].cpu()
        if (differs := (actual.view(torch.int16) != expected.view(torch.int16)).any(2)).any():
            self._compare(op, actual[differs], expected[differs])
