"""Random quantized matrices, in every layout that a format's reader yields."""

import pytest
import torch

from tailrace.kernels.quantized import FP4, FP8, INT8, Codebook, Factor, Quantized

UNEVEN = Codebook(4, table=(-128, -99, -80, -61, -45, -30, -18, -7, 2, 14, 27, 40, 55, 70, 92, 127))
ROW = 1 << 20  # A group that covers a whole row.
# The codebook, the scale's factors and the offset's. A factor is its type and its group.
LAYOUTS = {
    "int8": (INT8, [("float16", 32)], []),
    "int8 by row": (INT8, [("float32", ROW)], [("int8", ROW), ("float32", ROW)]),
    "int2": (Codebook(2), [("uint8", 16), ("float16", 256)], [("uint8", 16), ("float16", 256)]),
    "int3": (Codebook(3, 4), [("int8", 16), ("float16", 256)], []),
    "int4": (Codebook(4, 8), [("bfloat16", 96)], []),
    "int4 offset": (
        Codebook(4),
        [("uint8", 32), ("float16", 256)],
        [("uint8", 32), ("float16", 256)],
    ),
    "int4 zeros": (Codebook(4), [("float16", 128)], [("uint8", 128), ("float16", 128)]),
    "int5": (Codebook(5), [("float16", 32)], [("float16", 32)]),
    "int6": (Codebook(6, 32), [("int8", 16), ("float16", 256)], []),
    "table": (UNEVEN, [("int8", 32), ("float16", 256)], []),
    "mxfp4": (FP4, [("e8m0", 32)], []),
    "nvfp4": (FP4, [("e4m3", 16), ("divisor", ROW)], []),
    "fp8": (FP8, [("float32", 128)], []),
    "mxfp8": (FP8, [("e8m0", 32)], []),
}
layouts = pytest.mark.parametrize("layout", LAYOUTS)


def _factor(kind, group, rows, width, random):
    shape = rows, -(-width // group)
    ranges = {"int8": (-128, 128), "uint8": (0, 256), "e4m3": (0, 127), "e8m0": (120, 128)}
    if kind in ranges:
        values = torch.randint(*ranges[kind], shape, generator=random)
        values = values.to(torch.int8 if kind == "int8" else torch.uint8)
        return Factor(values, group, kind if kind.startswith("e") else None)
    if kind == "divisor":
        return Factor(torch.rand(shape, generator=random) + 0.5, group, divides=True)
    return Factor((torch.randn(shape, generator=random) / 64).to(getattr(torch, kind)), group)


def quantized(layout, rows, width, seed=0, shuffled=False):
    """Its codes cover their whole range. With `shuffled`, its columns have an order."""
    book, *factors = LAYOUTS[layout]
    random = torch.Generator().manual_seed(seed)
    codes = torch.randint(1 << book.bits, (rows, width), generator=random).byte()
    if book.fp8:
        codes[codes & 127 == 127] = 126  # Not NaN.
    scales, offsets = (tuple(_factor(*f, rows, width, random) for f in each) for each in factors)
    order = torch.randperm(width, generator=random) if shuffled else None
    return Quantized(codes, book, scales, offsets, order)
