"""Converts weights to and from a package's tensors: MLPs as atoms, other matrices as int8.

An atom is `ATOM` intermediate channels of one expert, which are coded and hashed together.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.models.sources import MlpSource
from tailrace.engine.packages.manifest import Descriptor
from tailrace.kernels.trellis import ATOM, STREAMS, Code, CodedWeights

INT8_GROUP = 32
INT8_SCALES = ".scales"  # The suffix that names an int8 matrix's scales.
_SLICE = 1 << 22  # Weights converted at a time, which bounds the temporaries.


def describe(source: MlpSource) -> Descriptor:
    shape = source.shape
    return Descriptor(shape.count, shape.hidden, shape.intermediate, source.gated, source.biased)


def _fields(mlp: Descriptor, bits: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and dtypes of an atom's codes, scales and biases."""
    matrices, blocks = 2 + mlp.gated, -(-mlp.hidden // ATOM)
    fields: list[tuple[tuple[int, ...], torch.dtype]]
    fields = [((matrices, blocks, bits, STREAMS), torch.uint8), ((matrices, ATOM), torch.float32)]
    return fields + [((matrices - 1, ATOM), torch.float32)] * mlp.biased


def _sizes(mlp: Descriptor, bits: int) -> list[int]:
    return [math.prod(shape) * dtype.itemsize for shape, dtype in _fields(mlp, bits)]


def mlp_tensors(mlp: Descriptor, bits: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and shape of each of a coded MLP's tensors, by the suffix of its name."""
    atoms = mlp.experts, -(-mlp.intermediate // ATOM), sum(_sizes(mlp, bits))
    vectors = ["input_scales", "output_scales"] + ["output_bias"] * mlp.biased
    vector = "F32", (mlp.hidden + -mlp.hidden % ATOM,)
    return {"atoms": ("U8", atoms), **dict.fromkeys(vectors, vector)}


def store_mlp(weights: CodedWeights) -> dict[str, Tensor]:
    fields = (weights.codes, weights.scales, weights.biases)
    atoms = torch.cat([part.flatten(2).view(torch.uint8) for part in fields if part is not None], 2)
    stored = {"input_scales": weights.input_scales, "output_scales": weights.output_scales}
    if weights.output_bias is not None:
        stored["output_bias"] = weights.output_bias
    return stored | {"atoms": atoms}


def restore_mlp(stored: Mapping[str, Tensor], mlp: Descriptor, code: Code) -> CodedWeights:
    parts = torch.split(stored["atoms"], _sizes(mlp, code.bits), 2)
    codes, scales, *biases = (
        torch.unflatten(part.view(dtype), 2, shape)
        for part, (shape, dtype) in zip(parts, _fields(mlp, code.bits), strict=True)
    )
    vectors = stored["input_scales"], stored["output_scales"], stored.get("output_bias")
    return CodedWeights(code, codes, scales, biases[0] if biases else None, *vectors)


def _slices(rows: int, columns: int) -> list[slice]:
    step = max(1, _SLICE // columns)
    return [slice(first, first + step) for first in range(0, rows, step)]


def store_int8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes a matrix to int8 codes, with a bfloat16 scale for each group along a row."""
    rows, columns = matrix.shape
    codes = torch.empty(rows, columns, dtype=torch.int8)
    scales = torch.empty(rows, -(-columns // INT8_GROUP), dtype=torch.bfloat16)
    for part in _slices(rows, columns):
        groups = functional.pad(matrix[part].float(), (0, -columns % INT8_GROUP))
        groups = torch.unflatten(groups, 1, (-1, INT8_GROUP))
        scales[part] = (groups.abs().amax(2) / 127).clamp_min(1e-30)
        rounded = (groups / scales[part, :, None]).round().clamp(-127, 127)
        codes[part] = rounded.flatten(1)[:, :columns]
    return codes, scales


def restore_int8(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    matrix = torch.empty(codes.shape, dtype=dtype)
    for part in _slices(*codes.shape):
        expanded = scales[part].float().repeat_interleave(INT8_GROUP, 1)
        matrix[part] = codes[part] * expanded[:, : codes.shape[1]]
    return matrix
