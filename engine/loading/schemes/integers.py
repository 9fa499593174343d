"""Readers of integer matrices: GPTQ's, AWQ's and compressed-tensors'.

In each, a weight is (code - zero point) * scale. Codes and zero points are unsigned here, so a
symmetric matrix's zero points are all 2 ** (bits - 1).
"""

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.schemes.bits import reordered, transposed, unpack, unpack_awq
from tailrace.engine.loading.schemes.stored_matrix import FLOATS, SCALES, StoredMatrix
from tailrace.engine.loading.weight_file import Stored
from tailrace.kernels.quantized import INT8, Codebook, Factor, Quantized

_WORDS, _INDICES = ["I32"], ["I32", "I64"]


def read_gptq(matrix: StoredMatrix, stored: Stored) -> Quantized:
    """Codes are packed along the inputs, as [words, outputs], and zero points along the outputs."""
    outputs, inputs = matrix.cut.outputs, matrix.cut.inputs
    bits = _bits(matrix, stored, {b: (_words(inputs, b), outputs) for b in matrix.scheme.bits})
    words = matrix.read(stored, _WORDS, _words(inputs, bits), outputs)
    codes = unpack(transposed(words[:, matrix.cut.rows]), bits, inputs)
    scales = _transposed_scales(matrix)
    groups = scales.values.shape[1]
    packed = matrix.read(matrix.require(".qzeros"), _WORDS, groups, _words(outputs, bits))
    lessened = matrix.scheme.integers == "gptq"
    if lessened and 32 % bits == 0:
        # GPTQModel subtracts the ones from whole words, so a zero point of 0 borrows from the next.
        packed += sum(1 << at for at in range(0, 32, bits))
    zeros = unpack(packed, bits, outputs)
    if lessened and 32 % bits:
        zeros = (zeros + 1) & (1 << bits) - 1
    order = _order(matrix, ".g_idx", scales)
    return _quantized(matrix, codes, bits, scales, zeros.T[matrix.cut.rows], order)


def read_awq(matrix: StoredMatrix, stored: Stored) -> Quantized:
    """4-bit codes and zero points are both packed along the outputs, as [inputs, words]."""
    width = _words(matrix.cut.outputs, 4)

    def wanted_rows(words: Tensor) -> Tensor:
        rows = matrix.rows
        first, end = int(rows.min()) // 8, int(rows.max()) // 8 + 1
        codes, start = unpack_awq(words[:, first:end]), int(rows[0]) - 8 * first
        consecutive = bool((rows.diff() == 1).all())
        return codes[start : start + len(rows)] if consecutive else codes[rows - 8 * first]

    codes = wanted_rows(matrix.read(stored, _WORDS, matrix.cut.inputs, width))
    scales = _transposed_scales(matrix)
    zeros = matrix.read(matrix.require(".qzeros"), _WORDS, scales.values.shape[1], width)
    return _quantized(matrix, codes, 4, scales, wanted_rows(zeros), None)


def read_compressed(matrix: StoredMatrix, stored: Stored) -> Quantized:
    """compressed-tensors' signed bytes, or its codes packed along the inputs."""
    outputs, inputs = matrix.cut.outputs, matrix.cut.inputs
    if stored.kind == "I8":
        codes, bits = matrix.read_rows(stored, ["I8"], inputs).view(torch.uint8), 8
        codes ^= INT8.zero
    else:
        bits = _bits(matrix, stored, {b: (outputs, _words(inputs, b)) for b in matrix.scheme.bits})
        codes = unpack(matrix.read_rows(stored, _WORDS, _words(inputs, bits)), bits, inputs)
    if (size := matrix.find("_shape")) and (given := logical_shape(size)) != (outputs, inputs):
        raise StartupError(
            f"{size.name} is {list(given)}, but config.json implies {[outputs, inputs]}"
        )
    scales = matrix.factor(matrix.require(*SCALES), FLOATS, matrix.scheme.blocks)
    zeros = _compressed_zeros(matrix, bits, scales)
    return _quantized(matrix, codes, bits, scales, zeros, _order(matrix, "_g_idx", scales))


def logical_shape(stored: Stored) -> tuple[int, ...]:
    """The outputs and inputs that a `weight_shape` tensor gives."""
    if stored.kind not in _INDICES or stored.count < 2:
        raise StartupError(f"{stored.name} does not hold a matrix's shape")
    return tuple(stored.elements(stored.count - 2, stored.count).tolist())


def _compressed_zeros(matrix: StoredMatrix, bits: int, scales: Factor) -> Tensor | None:
    symmetric, outputs = matrix.scheme.symmetric, matrix.cut.outputs
    stored = matrix.require("_zero_point") if symmetric is False else matrix.find("_zero_point")
    if not stored or (symmetric and stored.is_zero()):
        return None
    if stored.kind == "I32":
        words = matrix.read(stored, _WORDS, _words(outputs, bits), scales.values.shape[1])
        return unpack(words.T, bits, outputs).T[matrix.cut.rows]
    matrix.check(stored, ["I8"], *matrix.shape(matrix.require(*SCALES)))
    zeros = matrix.factor(stored, ["I8"], matrix.scheme.blocks).values.short() + (1 << bits - 1)
    if zeros.min() < 0 or zeros.max() >= 1 << bits:
        raise StartupError(f"{stored.name} has zero points that don't fit in {bits} bits")
    return zeros.byte()


def _words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def _bits(matrix: StoredMatrix, stored: Stored, shapes: dict[int, tuple[int, int]]) -> int:
    """Layers may differ in their bits, so the tensor's shape chooses among the config's."""
    fitting = [bits for bits, shape in shapes.items() if shape == matrix.shape(stored)]
    if len(fitting) != 1:
        matrix.refuse_shape(stored, *shapes.values())
    return fitting[0]


def _transposed_scales(matrix: StoredMatrix) -> Factor:
    stored, blocks = matrix.require(".scales"), matrix.scheme.blocks
    shape, shapes = matrix.shape(stored), [matrix.grid(block)[::-1] for block in blocks]
    if shape not in shapes:
        matrix.refuse_shape(stored, *shapes)
    block = matrix.block(stored, shape[::-1], blocks)
    values = matrix.read(stored, FLOATS, *shape).T[matrix.cut.rows]
    return Factor(values.contiguous(), block.columns)


def _order(matrix: StoredMatrix, suffix: str, scales: Factor) -> Tensor | None:
    """With act-order, the inputs sorted by their group."""
    inputs, groups = matrix.cut.inputs, scales.values.shape[1]
    expected = matrix.scheme.act_order and groups > 1
    if not (stored := matrix.require(suffix) if expected else matrix.find(suffix)):
        return None
    group_of, plain = matrix.read(stored, _INDICES, inputs), torch.arange(inputs) // scales.group
    if (group_of == -1).all():  # compressed-tensors' value until a layer has been calibrated.
        group_of = plain
    # An expert that calibration never reached is in order, but must have the others' layout.
    if not expected and (group_of == plain).all():
        return None
    ascending, order = torch.sort(group_of, stable=True)
    if ascending[0] < 0 or ascending[-1] >= groups:
        wrong = int(ascending[0 if ascending[0] < 0 else -1])
        raise StartupError(f"{stored.name} names group {wrong}, but there are {groups} groups")
    if (ascending != plain).any():
        raise StartupError(f"{stored.name} has uneven groups; each must have {scales.group} inputs")
    return order


def _quantized(
    matrix: StoredMatrix,
    codes: Tensor,
    bits: int,
    scales: Factor,
    zeros: Tensor | None,
    order: Tensor | None,
) -> Quantized:
    middle = 1 << bits - 1
    codes = codes if order is None else reordered(codes, order)
    # Only the config may rule out offsets, since all of a layer's experts need the same layout.
    if zeros is not None and matrix.scheme.symmetric:
        least, most = map(int, zeros.aminmax())
        if least == most == middle:
            zeros = None
        elif least == most and abs(least - middle) == 1:
            raise StartupError(
                f"{matrix.name} is symmetric, but its zero points are {least}, not {middle}; "
                "its config may confuse the formats gptq and gptq_v2"
            )
    if zeros is None:
        return Quantized(codes, Codebook(bits, middle), (scales,), order=order)
    book, zeros = Codebook(bits), zeros.contiguous()
    if bits == 8:
        book, zeros = INT8, (zeros ^ INT8.zero).view(torch.int8)
    return Quantized(codes, book, (scales,), (Factor(zeros, scales.group), scales), order)
