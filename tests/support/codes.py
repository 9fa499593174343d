"""Random trellis-coded experts, and their dense matrices as docs/packages.md defines them."""

import math

import torch

from tailrace.engine.packages.encoder import CODES
from tailrace.kernels.trellis import CodedWeights

_TAPS = {4: ((1, 2, 1), (0, 1, 0)), 3: ((2, 1, 4, 2), (0, 1, 1, 0))}


def random_code(shape, bits, gated=True, biased=False, code=None):
    random = torch.Generator().manual_seed(bits)
    atoms, blocks, matrices = -(-shape.intermediate // 32), -(-shape.hidden // 32), 2 + gated

    def floats(*size):
        return torch.randn(size, generator=random)

    size = shape.count, atoms, matrices, blocks, bits, 128
    scales = floats(shape.count, atoms, matrices, 32)
    scales[:, :, :-1] /= 12 * shape.hidden**0.5
    return CodedWeights(
        code or CODES[bits],
        torch.randint(256, size, generator=random, dtype=torch.uint8),
        scales,
        floats(shape.count, atoms, matrices - 1, 32) if biased else None,
        floats(32 * blocks),
        floats(32 * blocks) / (12 * shape.intermediate**0.5),
        floats(32 * blocks) if biased else None,
    )


def levels_of(codes, bits, coarse, fine):
    """[..., blocks, bits, 128] bytes to [..., blocks, row, column], one symbol at a time."""
    streams = codes.flatten(-3, -2).long()
    levels = torch.zeros(*codes.shape[:-2], 32, 32, dtype=torch.float64)

    def symbol(step):
        places = range(step * bits, (step + 1) * bits) if step >= 0 else ()
        return sum((streams[..., at // 8, :] >> at % 8 & 1) << i for i, at in enumerate(places))

    for step in range(8 * codes.shape[-3]):
        window = [symbol(step - age) for age in range(12 // bits)]
        level = 0
        for table, taps in zip((coarse, fine), _TAPS[bits], strict=True):
            index = sum(tap * one for tap, one in zip(taps, window, strict=True))
            level = level + torch.tensor(table)[index % 16]
        column = step % 8 * 4
        levels[..., step // 8, :, column : column + 4] = level.unflatten(-1, (32, 4))
    return levels


def _rotation(size):
    run = min(math.gcd(size, 1024), size)
    signs = [[(-1) ** (i & j).bit_count() for j in range(run)] for i in range(run)]
    return torch.block_diag(*[torch.tensor(signs).double() / run**0.5] * (size // run))


def dense(weights, hidden):
    """[experts, matrices - 1, channels, hidden] and [experts, hidden, channels]"""
    code, scales = weights.code, weights.scales.double()
    levels = levels_of(weights.codes, code.bits, code.coarse, code.fine)
    wide = _rotation(len(weights.input_scales))
    expand = levels[:, :, :-1].transpose(3, 4).flatten(4) @ wide * weights.input_scales
    expand = (expand * scales[:, :, :-1, :, None]).transpose(1, 2).flatten(2, 3)
    reduce = wide @ levels[:, :, -1].flatten(2, 3) @ _rotation(32) * scales[:, :, -1, None]
    reduce = reduce.transpose(1, 2).flatten(2) * weights.output_scales[:, None]
    return expand[..., :hidden].float(), reduce[:, :hidden].float()
