"""The CPU kernels' int8 format in plain torch. kernels/cpu/native/quantize.h explains it."""

import functools

import torch
from torch import Tensor

from tailrace.kernels.quantized import Quantized

GROUP = 32


def round_trip(x: Tensor, *, activations: bool) -> Tensor:
    """Quantizes and dequantizes each row of `x`. The result is padded to whole groups."""
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 5).to(x)
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % GROUP))
    groups = padded.reshape(len(x), GROUP, -1).transpose(1, 2) @ hadamard  # [rows, groups, 32]
    rounded = round_groups(groups, activations=activations)
    return torch.flatten((rounded @ hadamard / GROUP).transpose(1, 2), 1)


def round_groups(groups: Tensor, *, activations: bool) -> Tensor:
    """Quantizes and dequantizes groups [rows, groups, 32] that are already rotated."""
    pairs = groups.view(len(groups), -1, 8, 2, 2)  # [rows, groups, quad, half, byte]
    largest = groups.abs().amax(2)
    if activations:
        largest = largest.maximum(pairs.sum(4).abs().amax((2, 3)))
    longest_half = pairs.square().sum((2, 4)).sqrt().amax(2)
    scales = (largest / 127).maximum(longest_half / 179).clamp_min(1e-18)
    if not activations:
        unit = scales.amax(1, keepdim=True) / 32766
        scales = (scales / unit + 0.501).round() * unit
    return (groups / scales[..., None]).round() * scales[..., None]


def round_inputs(x: Tensor, weight: Quantized, *, vnni: bool) -> Tensor:
    """Rounds the activations for a checkpoint's integer codes, as quantized_inputs.h explains."""
    book, finest = weight.codebook, min(f.packed_group for f in (*weight.scales, *weight.offsets))
    fits = book.bits in (4, 5, 8) if vnni else book.bits in (4, 5) and book.largest < 32
    size = 32 if fits and finest >= 32 else 16
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % size))
    groups = padded.view(len(x), -1, size // 4, 2, 2)  # [rows, groups, quad, half, byte]
    scales = (groups.abs().amax((2, 3, 4)) / 127).clamp_min(1e-18)
    if not vnni:
        highest = min(255, book.largest + book.depth)
        pairs = groups.sum(4).abs().amax((2, 3)) / (32767 // highest - 1)
        halves = groups.abs().sum((2, 4)).amax(2) / (32767 // book.largest - size / 4 - 0.5)
        scales = scales.maximum(pairs).maximum(halves)
    scales = scales[..., None, None, None]
    return ((groups / scales).round() * scales).flatten(1)[:, : x.shape[1]]
