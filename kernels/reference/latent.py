"""The reference for latent attention (MLA) and its indexer, one token at a time."""

import torch
from torch import Tensor

from tailrace.kernels.interface import BLOCK_SIZE, Batch, Latents
from tailrace.kernels.reference.routing import best


def _past_slots(batch: Batch, token: int) -> Tensor:
    past = torch.arange(int(batch.positions[token]) + 1)
    blocks = batch.state.block_table[batch.rows[token], past // BLOCK_SIZE]
    return blocks * BLOCK_SIZE + past % BLOCK_SIZE


def index(out: Tensor, queries: Tensor, gains: Tensor, keys: Tensor, batch: Batch) -> None:
    for t, query in enumerate(queries):
        products = query.view(gains.shape[1], -1) @ keys[_past_slots(batch, t)].float().T
        chosen = best(gains[t] @ products.relu(), out.shape[1])
        out[t, : len(chosen)] = chosen.sort().values


def attend(
    out: Tensor,
    plain: Tensor,
    rotary: Tensor,
    cache: Latents,
    scale: float,
    chosen: Tensor | None,
    batch: Batch,
) -> None:
    for t in range(len(out)):
        slots = _past_slots(batch, t)
        if chosen is not None:
            slots = slots[chosen[t, : len(slots)]]
        values, rotated = cache.plain[slots].float(), cache.rotary[slots].float()
        scores = plain[t].view(-1, values.shape[1]) @ values.T
        scores += rotary[t].view(-1, rotated.shape[1]) @ rotated.T
        out[t] = ((scores * scale).softmax(1) @ values).flatten()


def attend_projected(
    plain: Tensor,
    rotary: Tensor,
    cache: Latents,
    scale: float,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
) -> Tensor:
    """What the expanded form must give, by the absorbed one. The matrices are an `Expansion`'s."""
    absorbed = torch.einsum("thp,hrp->thr", plain.view(len(plain), len(keys), -1), keys)
    attended = torch.empty(len(plain), absorbed[0].numel())
    attend(attended, absorbed.flatten(1), rotary, cache, scale, None, batch)
    return torch.einsum("thr,hvr->thv", attended.view(absorbed.shape), values).flatten(1)
