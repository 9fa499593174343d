"""Readers of FP8, MXFP4 and NVFP4 matrices."""

from dataclasses import replace

import numpy
import torch

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.schemes.bits import unpack
from tailrace.engine.loading.schemes.scheme import MX_BLOCK, NVFP4_BLOCK, PER_TENSOR
from tailrace.engine.loading.schemes.stored_matrix import EXPONENTS, FLOATS, SCALES, StoredMatrix
from tailrace.engine.loading.weight_file import Stored
from tailrace.kernels.quantized import FP4, FP8, SMALLEST_GROUP, Factor, Quantized


def read_fp8(matrix: StoredMatrix, stored: Stored) -> Quantized:
    """e4m3 codes, with a scale for the tensor, for each row or for each block."""
    codes = matrix.read_rows(stored, ["F8_E4M3"], matrix.cut.inputs).view(torch.uint8)
    # The two NaNs are the largest signed byte and the largest unsigned one.
    if codes.numpy().max() == 255 or codes.numpy().view(numpy.int8).max() == 127:
        raise StartupError(f"{stored.name} in {stored.file.path} holds NaN or infinite values")
    blocks = matrix.scheme.blocks
    native = not matrix.scheme.integers and len(blocks) == 1
    scales = matrix.require("_scale_inv" if native else "_scale", *SCALES, ".scale")
    if scales.kind in EXPONENTS:
        blocks = (*blocks, MX_BLOCK)
    _check_no_zero_point(matrix)
    scale = matrix.factor(scales, FLOATS + EXPONENTS, blocks)
    if scale.packed_group >= SMALLEST_GROUP:
        return Quantized(codes, FP8, (scale,), fp8_inputs=matrix.scheme.fp8_inputs)
    # Blocks of any other width are padded with columns that multiply no input.
    inputs, group = codes.shape[1], scale.group + -scale.group % SMALLEST_GROUP
    columns = torch.arange(inputs)
    places = columns // scale.group * group + columns % scale.group
    order = torch.full([int(places[-1]) + 1], -1).index_copy(0, places, columns)
    return Quantized(codes[:, order], FP8, (replace(scale, group=group),), (), order, inputs)


def read_fp4(matrix: StoredMatrix, stored: Stored) -> Quantized:
    """Two e2m1 codes in each byte. NVFP4 has a second scale, for the whole tensor."""
    inputs = matrix.cut.inputs
    codes = unpack(matrix.read_rows(stored, ["U8", "I8"], -(-inputs // 2)), 4, inputs)
    scales = matrix.require(*SCALES, ".scale")
    _check_no_zero_point(matrix)
    divisor, multipliers = "_global_scale", ("_scale_2", "_weight_scale_2")
    names = (divisor, *multipliers) if stored.name.endswith("_packed") else (*multipliers, divisor)
    if not (overall := matrix.require(*names) if scales.kind == "F8_E4M3" else matrix.find(*names)):
        return Quantized(codes, FP4, (matrix.factor(scales, FLOATS + EXPONENTS, [MX_BLOCK]),))
    first = matrix.factor(scales, ("F8_E4M3", *FLOATS), [NVFP4_BLOCK])
    second = matrix.factor(overall, FLOATS, [PER_TENSOR])
    return Quantized(codes, FP4, (first, replace(second, divides=overall.name.endswith(divisor))))


def read_mxfp4_blocks(matrix: StoredMatrix, stored: Stored) -> Quantized:
    """gpt-oss's experts, whose codes are [outputs, groups, 16] bytes."""
    inputs, group = matrix.cut.inputs, MX_BLOCK.columns
    groups = -(-inputs // group)
    codes = unpack(matrix.read_rows(stored, ["U8"], groups, group // 2), 4, inputs)
    scales = matrix.read_rows(matrix.require("_scales"), EXPONENTS, groups).view(torch.uint8)
    return Quantized(codes, FP4, (Factor(scales, group, "e8m0"),))


def _check_no_zero_point(matrix: StoredMatrix) -> None:
    """Some versions of compressed-tensors save zeros for a symmetric matrix."""
    if (zeros := matrix.find("_zero_point")) and not zeros.is_zero():
        raise StartupError(f"{zeros.name} is not zero, but floats are served without zero points")
