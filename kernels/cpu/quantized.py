"""Hands a checkpoint's quantized matrix to the native code, which packs it without rounding."""

from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.quantized import Factor, Quantized


def _factors(weight: Quantized) -> list[tuple[int, Factor]]:
    """Each factor, with its place among the native format's four."""
    return [*enumerate(weight.scales), *enumerate(weight.offsets, 2)]


def describe(native: Any, weight: Quantized) -> Any:
    """The native `Quantization` of a matrix. `native` is a kernel set's extension module."""
    book = weight.codebook
    if (book.fp8 or book.unit != 1) and weight.offsets:
        raise ValueError("float codes can't have offsets")
    if book.bits not in (2, 3, 4, 5, 6, 8) or book.largest > 128:
        raise ValueError(f"{book} can't be packed")
    table = [value + book.depth for value in book.table] if book.table else [0] * 16
    described = native.Quantization(
        *(book.bits, book.depth, book.largest, book.fp8, bool(book.table), book.unit),
        *(weight.codes.shape[1], weight.order is not None, table),
    )
    for index, factor in _factors(weight):
        number = native.Number[factor.encoding or str(factor.values.dtype).removeprefix("torch.")]
        described.set_factor(index, number, factor.packed_group, factor.divides)
    return described


def fill(device: Any, matrix: Any, weight: Quantized, bias: Tensor | None) -> None:
    """Writes `weight` and its float32 `bias` to a native matrix that `describe` gave its format."""
    codes = weight.codes.contiguous()
    device.pack_codes(matrix, codes.data_ptr(), 0 if bias is None else bias.data_ptr())
    for index, factor in _factors(weight):
        if factor.group != factor.packed_group:
            factor = factor.regrouped(factor.packed_group, 0, codes.shape[1])
        values = factor.values.contiguous()
        device.pack_factor(matrix, index, values.data_ptr(), values.shape[1])
    if weight.order is not None:
        order = weight.order.to(torch.int32).contiguous()
        matrix.set_order(order.data_ptr())
