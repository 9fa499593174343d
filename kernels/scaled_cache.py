"""The 8-bit KV cache: its arithmetic on every back end, and its layout outside the CPU kernels.

Each token's key, and its value, has one float32 scale for each head, which maps its largest
magnitude to the largest code. So a token's bytes depend on no other token.

Keys have a few channels that are far larger than the rest, which would leave those only a few int8
steps. So for an int8 cache, queries and keys are first rotated by the same Hadamard matrix. That
spreads the outliers over the head, and changes no score. Fp8 has an exponent instead.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tailrace.kernels.interface import BLOCK_SIZE, CacheShape

LARGEST_VALUE = 65504.0  # Keys and values saturate here, as in a float16 cache.
LEAST_PEAK = 2.0**-60  # Stands in for the largest magnitude of a vector of zeros.
LARGEST_INT8, LARGEST_FP8 = 127.0, 448.0


def rotation_stages(head_dim: int) -> int:
    """A rotation mixes 2 ** stages values: the largest power of two that divides the head."""
    return (head_dim & -head_dim).bit_length() - 1


def spread_outliers(heads: Tensor) -> Tensor:
    """Rotates [..., head_dim]. Like RoPE, it mixes each run of one half with that of the other."""
    if not (stages := rotation_stages(dim := heads.shape[-1])):
        return heads
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    matrix = torch.kron(pair, torch.eye(dim >> stages))
    for _ in range(stages - 1):
        matrix = torch.kron(matrix, pair)
    return heads @ matrix * 2 ** (-stages / 2)


@dataclass(frozen=True, slots=True)
class ScaledCache:
    """One layer's 8-bit cache. It is indexed, read and written like the tensor that it encodes."""

    codes: Tensor  # [blocks, BLOCK_SIZE, 2, kv_heads, head_dim] int8 or float8_e4m3fn
    scales: Tensor  # [blocks, BLOCK_SIZE, 2, kv_heads] float32

    @staticmethod
    def bytes_in_block(shape: CacheShape) -> int:
        return BLOCK_SIZE * 2 * shape.kv_heads * (shape.head_dim + 4)

    @classmethod
    def within(cls, memory: Tensor, offset: int, shape: CacheShape) -> Self:
        """In each block, the scales follow the codes, with one head's tokens side by side."""
        own = memory[:, offset : offset + cls.bytes_in_block(shape)]
        split = BLOCK_SIZE * 2 * shape.kv_heads * shape.head_dim
        codes = own[:, :split].view(torch.int8 if shape.dtype == "int8" else torch.float8_e4m3fn)
        scales = own[:, split:].view(torch.float32).view(len(own), 2, shape.kv_heads, BLOCK_SIZE)
        return cls(
            codes.view(len(own), BLOCK_SIZE, 2, shape.kv_heads, -1), scales.permute(0, 3, 1, 2)
        )

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.codes.dtype

    def __getitem__(self, slots: Any) -> "ScaledCache":
        return ScaledCache(self.codes[slots], self.scales[slots])

    def __setitem__(self, slots: Any, vectors: Tensor) -> None:
        vectors = vectors.nan_to_num(-LARGEST_VALUE).clamp(-LARGEST_VALUE, LARGEST_VALUE)
        integers = self.dtype == torch.int8
        peaks = vectors.abs().amax(-1).clamp(min=LEAST_PEAK)
        self.scales[slots] = scales = peaks / (LARGEST_INT8 if integers else LARGEST_FP8)
        scaled = vectors / scales[..., None]
        self.codes[slots] = (scaled.round() if integers else scaled).to(self.dtype)

    def to(self, device: str, copy: bool) -> "ScaledCache":
        return ScaledCache(self.codes.to(device, copy=copy), self.scales.to(device, copy=copy))

    def float(self) -> Tensor:
        return self.codes.float() * self.scales[..., None]
