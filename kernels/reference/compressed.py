"""The reference for DeepSeek-V4's attention, one token at a time."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.compressed import Compressor, Entries
from tailrace.kernels.interface import BLOCK_SIZE, PADDING_ROW, Batch, Heads
from tailrace.kernels.reference.routing import best


def _cached(x: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return x.nan_to_num(-limit).clamp(-limit, limit).to(dtype)


def _places(cache: Entries, batch: Batch, token: int) -> tuple[Tensor, Tensor]:
    """Indexes the entries that a token sees."""
    count = (int(batch.positions[token]) + 1) // cache.stride
    last = (torch.arange(count) + 1) * cache.stride - 1
    blocks = batch.state.block_table[batch.rows[token], last // BLOCK_SIZE]
    return blocks, last % BLOCK_SIZE // cache.stride


def rotate_tail(x: Tensor, dim: int, rope: Tensor, positions: Tensor, inverse: bool) -> None:
    tail = x.view(len(x), -1, dim)[..., dim - rope.shape[1] :]
    cos, sin = rope[positions, None].chunk(2, dim=2)
    a, b, sin = tail[..., 0::2], tail[..., 1::2], -sin if inverse else sin
    tail[:] = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=3).flatten(2)


def store_recent(ring: Tensor, x: Tensor, batch: Batch) -> None:
    rows, positions, size = batch.rows, batch.positions, ring.shape[1]
    kept = (rows != PADDING_ROW) & (positions >= batch.state.lengths[rows] - size)
    ring[rows[kept], positions[kept] % size] = _cached(x[kept], ring.dtype)


def load_recent(out: Tensor, ring: Tensor, batch: Batch) -> None:
    out[:] = ring[batch.rows, batch.positions % ring.shape[1]]


def compress(
    cache: Entries | None, x: Tensor, state: Tensor, rule: Compressor, batch: Batch, keep: bool
) -> None:
    """A row's state is [top, total, sum] by [next group if they overlap, own group] by channel."""
    rows, positions, width = batch.rows.tolist(), batch.positions.tolist(), len(rule.gain)
    empty = torch.tensor([-torch.inf, 0, 0])[:, None, None].expand(3, 1 + rule.overlaps, width)
    for row, run in itertools.groupby(range(len(rows)), rows.__getitem__):
        if row == PADDING_ROW:
            continue
        tokens, stored = list(run), state[row].view(empty.shape)
        groups = stored.clone() if positions[tokens[0]] else empty
        for t in tokens:
            (top, total, weighted), place = groups, positions[t] % rule.stride
            values, scores = x[t].view(2, -1, width)
            scores = scores + rule.biases[place].view(-1, width)
            new = torch.maximum(top, scores)
            old, own = (top - new).exp(), (scores - new).exp()
            groups = torch.stack([new, total * old + own, weighted * old + own * values])
            if place == rule.stride - 1:
                if cache:
                    pooled = groups[2, -1:] / groups[1, -1:]
                    entry = functional.rms_norm(pooled, [width], rule.gain, rule.eps)
                    rotate_tail(entry, width, rule.rope, batch.positions[t, None] - place, False)
                    blocks, places = _places(cache, batch, t)
                    cache.memory[blocks[-1], places[-1]] = _cached(entry[0], cache.memory.dtype)
                groups = torch.cat([empty[:, :1], groups[:, :-1]], dim=1)
            if keep and positions[t] < batch.state.lengths[row]:
                stored.copy_(groups)


def index_entries(out: Tensor, queries: Tensor, gains: Tensor, keys: Entries, batch: Batch) -> None:
    for t, query in enumerate(queries):
        products = query.view(gains.shape[1], -1) @ keys.memory[_places(keys, batch, t)].float().T
        chosen = best(gains[t] @ products.relu(), out.shape[1])
        out[t, : len(chosen)] = chosen.sort().values


def attend_compressed(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    ring: Tensor,
    cache: Entries | None,
    chosen: Tensor | None,
    heads: Heads,
    batch: Batch,
) -> None:
    assert heads.window
    assert heads.sinks is not None
    rows, fresh, start = batch.rows.tolist(), _cached(keys, ring.dtype), 0
    for t, position in enumerate(batch.positions.tolist()):
        start = start if rows[t] == rows[start] else t
        count = min(heads.window, position + 1)
        in_step = min(count, t + 1 - start)
        earlier = torch.arange(position + 1 - count, position + 1 - in_step) % ring.shape[1]
        parts = [ring[rows[t], earlier], fresh[t + 1 - in_step : t + 1]]
        if cache:
            entries = cache.memory[_places(cache, batch, t)]
            parts.append(entries if chosen is None else entries[chosen[t, : len(entries)]])
        seen = torch.cat(parts).float()
        scores = queries[t].view(heads.count, -1) @ seen.T * heads.scale
        weights = torch.cat([scores, heads.sinks[:, None]], dim=1).softmax(1)
        out[t] = (weights[:, :-1] @ seen).flatten()
