"""Quantizes a plain matrix as it loads, for `--weights int4` and `--weights fp8`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tailrace.engine import host
from tailrace.kernels.quantized import FP8, LARGEST_GROUP, Codebook, Factor, Quantized
from tailrace.kernels.weights import Mixed, Weight, concatenate

_INT4_GROUP, _FP8_GROUP = 32, 128
_LARGEST_FP8 = 448
# Weights that are rounded at a time. On a CPU, their temporaries then stay in its caches.
_SLICE = {"cpu": 1 << 18, "cuda": 1 << 24}
_TINY = 1e-30


def _grouped(weight: Tensor, group: int) -> Tensor:
    """[rows, groups, group]. The last column is repeated, which widens no group's range."""
    if padding := -weight.shape[1] % group:
        weight = torch.cat([weight, weight[:, -1:].expand(-1, padding)], 1)
    return weight.reshape(len(weight), -1, group)


def _in_bytes(values: Tensor) -> tuple[tuple[Factor, Factor], Tensor]:
    """Rounds [rows, groups, 1] to int8 multiples of a unit for each LARGEST_GROUP columns."""
    each = LARGEST_GROUP // _INT4_GROUP
    units = (_grouped(values[..., 0], each).abs().amax(2) / 126 + _TINY).bfloat16()
    repeated = units.float().repeat_interleave(each, 1)[:, : values.shape[1]]
    multiples = (values[..., 0] / repeated).round()
    factors = Factor(multiples.to(torch.int8), _INT4_GROUP), Factor(units, LARGEST_GROUP)
    return factors, (multiples * repeated)[..., None]


def _int4(weight: Tensor) -> Quantized:
    """Rounds to 16 levels that span each group, fits the levels by least squares, and repeats."""
    x = _grouped(weight, _INT4_GROUP)

    def codes_for(scale: Tensor, offset: Tensor) -> Tensor:
        return (x + offset).div_(scale.clamp_min(_TINY)).round_().clamp_(0, 15)

    low = x.amin(2, keepdim=True)
    codes = codes_for((x.amax(2, keepdim=True) - low) / 15, -low)
    codes -= (middle := codes.mean(2, keepdim=True))
    fitted = (codes * x).sum(2, keepdim=True) / codes.square_().sum(2, keepdim=True).clamp_min(0.5)
    scales, scale = _in_bytes(fitted)
    offsets, offset = _in_bytes(scale * middle - x.mean(2, keepdim=True))
    codes = codes_for(scale, offset).byte().flatten(1)[:, : weight.shape[1]]
    return Quantized(codes, Codebook(4), scales, offsets)


def _fp8(weight: Tensor) -> Quantized:
    x = _grouped(weight, _FP8_GROUP)
    scales = x.abs().amax(2) / _LARGEST_FP8 + _TINY
    codes = (x / scales[..., None]).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1)
    factors = (Factor(scales, _FP8_GROUP),)
    return Quantized(codes[:, : weight.shape[1]], FP8, factors, fp8_inputs=True)


_ROUNDERS: dict[str, Callable[[Tensor], Quantized]] = {"int4": _int4, "fp8": _fp8}
ROUNDED_BYTES = {
    "int4": (4 + 16 / _INT4_GROUP + 32 / LARGEST_GROUP) / 8,
    "fp8": 1 + 4 / _FP8_GROUP,
}
"""Bytes for each weight, by the value of `--weights`."""


def rounded(weight: Weight, setting: str, device: torch.device) -> Weight:
    """Applies `--weights`, computing on `device`. What is already quantized stays as it is."""
    if setting not in _ROUNDERS or isinstance(weight, Quantized):
        return weight
    if isinstance(weight, Mixed):
        return concatenate([rounded(part, setting, device) for part in weight.parts])

    def round_rows(rows: Tensor) -> Quantized:
        return _ROUNDERS[setting](rows.to(device).float())

    slices = torch.split(weight, max(1, _SLICE[device.type] // weight.shape[1]))
    if device.type != "cpu":
        return concatenate(list(map(round_rows, slices)))
    with ThreadPoolExecutor(min(len(slices), host.usable_cores())) as pool:
        return concatenate(list(pool.map(round_rows, slices)))
