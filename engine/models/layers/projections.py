"""The two ways in which attention fills its buffer of queries, keys and values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.interface import Batch, Kernels, Norm


@dataclass(frozen=True, slots=True)
class FusedProjection:
    """Computes all three in one product. `store_kv` then applies any norms and the rope."""

    matrix: object

    def run(self, k: Kernels[Any, Any], b: Any, x: Tensor, batch: Batch) -> None:
        k.linear(b.qkv, x, self.matrix)


class NormedPart(NamedTuple):
    """The queries or the keys of a `SeparateProjection`."""

    matrix: object
    norm: Norm  # Of one head, or of all heads together.
    own: slice  # This rank's columns of the product.


@dataclass(frozen=True, slots=True)
class SeparateProjection:
    """For norms that `store_kv` can't apply: those that span the heads, or follow the rope."""

    queries: NormedPart
    keys: NormedPart
    values: object
    rope: Tensor | None  # If it precedes the norms.

    def run(self, k: Kernels[Any, Any], b: Any, x: Tensor, batch: Batch) -> None:
        *places, values = torch.split(b.qkv, [b.attended.shape[1], *[b.values.shape[1]] * 2], 1)
        parts = zip(places, (b.queries, b.keys), (self.queries, self.keys), strict=True)
        for place, product, part in parts:
            k.linear(product, x, part.matrix)
            if self.rope is not None:
                k.rotate(product, self.rope, batch.positions)
            normed = product.view(-1, len(part.norm.weight))
            k.norm(normed, normed, None, part.norm)
            k.add(place, product[:, part.own], None)
        k.linear(b.values, x, self.values)
        k.add(values, b.values, None)
