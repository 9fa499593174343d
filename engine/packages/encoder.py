"""Encodes an MLP's weights as a trellis code: scale, rotate, search, and scale again."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.engine.models.sources import Linear, MlpSource
from tailrace.engine.packages.feedback import FeedbackEncoder
from tailrace.engine.packages.moments import Moments
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.trellis import (
    ATOM,
    Code,
    CodedWeights,
    as_blocks,
    as_streams,
    hadamard,
    rotation_size,
)
from tailrace.kernels.weights import decode

# The tables were fitted by Lloyd's method to Gaussian values with the deviation below, in levels.
CODES = {
    4: Code(
        4,
        (-26, -17, -13, -10, -7, -5, -3, -1, 1, 3, 5, 7, 10, 13, 17, 26),
        (1, -1, -2, -3, 4, -6, -4, 15, 0, 3, 2, -8, 4, 9, -2, -13),
    ),
    3: Code(
        3,
        (-7, 16, 2, -3, 13, 9, -13, -33, 7, -16, 21, 3, -2, 31, -21, -9),
        (0, 7, 0, 1, -2, 3, -12, -6, -4, 14, 8, 5, 3, -1, -1, -7),
    ),
}
DEVIATIONS = {4: 12.0, 3: 15.375}
_TINY = 1e-18
# Input scales are divided by this power of the inputs' mean squares. Without feedback 1/4 would be
# best, but feedback already makes up for much of a large input's error.
_INPUT_POWER = 0.125


def encode_mlp(
    source: MlpSource,
    bits: int,
    kernels: CpuKernels,
    advance: Callable[[], None] = lambda: None,
    moments: Moments | None = None,
) -> CodedWeights:
    """Encodes an MLP or a layer's experts, with error feedback if it has their `moments`.

    The experts are read twice, one at a time. `advance` is called after each expert is encoded.
    """
    random = torch.Generator().manual_seed(zlib.crc32(source.name.encode()))
    input_scales, output_scales = _hidden_scales(source, DEVIATIONS[bits], random)
    if moments:
        powers = moments.layer.diagonal()
        input_scales[: len(powers)] /= (powers / powers.median()).clamp_min(1 / 16) ** _INPUT_POWER
    divisors = torch.stack([input_scales] * (1 + source.gated) + [output_scales])[:, None]
    codes, scales, biases, output_bias = [], [], [], None
    for expert, (expand, reduce) in enumerate(source.read()):
        rows = hadamard(_by_channel(expand, reduce) / divisors, rotation_size(len(input_scales)))
        if moments:
            encoder = FeedbackEncoder(CODES[bits], DEVIATIONS[bits], kernels)
            signs = _signs(len(rows), ATOM, random=random)
            up = encoder.expand(rows[:, :-1], moments.inputs(expert), input_scales)
            down = encoder.reduce(rows[:, -1], moments.channels(expert, expand), signs)
            own_codes, own_scales = (
                torch.cat([first, last[:, None]], 1) for first, last in zip(up, down, strict=True)
            )
        else:
            own_codes, own_scales = _encode_atoms(rows, bits, kernels, random)
        codes.append(own_codes)
        scales.append(own_scales)
        if expand.bias is not None and reduce.bias is not None:
            by_matrix = _pad(expand.bias.view(1 + source.gated, -1))
            biases.append(torch.unflatten(by_matrix, 1, (-1, ATOM)).transpose(0, 1))
            output_bias = _pad(reduce.bias)
        advance()
    stacked = torch.stack(codes), torch.stack(scales), torch.stack(biases) if biases else None
    return CodedWeights(CODES[bits], *stacked, input_scales, output_scales, output_bias)


def _pad(x: Tensor) -> Tensor:
    return functional.pad(x.float(), (0, -x.shape[-1] % ATOM))


def _by_channel(expand: Linear, reduce: Linear) -> Tensor:
    """[atoms, matrices, ATOM, padded]: each channel's weights from and to the hidden dimension."""
    hidden, width = reduce.weight.shape
    rows = (
        torch.cat([decode(expand.weight), decode(reduce.weight).T]).view(-1, width, hidden).float()
    )
    rows = functional.pad(rows, (0, -hidden % ATOM, 0, -width % ATOM))
    return torch.unflatten(rows, 1, (-1, ATOM)).transpose(0, 1)


def _signs(*shape: int, random: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=random) * 2.0 - 1


def _hidden_scales(source: MlpSource, deviation: float, random: torch.Generator) -> Tensor:
    """Returns a scale for each hidden input and output: a random sign times sqrt(weights' RMS).

    The square root minimizes the expected error when nothing is known of the activations. The
    output scales also absorb the weights' overall magnitude, which keeps the down projection's
    input near its usual size, and so within float16.
    """
    squares = torch.zeros(2, source.shape.hidden)
    for expand, reduce in source.read():
        squares[0] += decode(expand.weight).float().square().mean(0)
        squares[1] += decode(reduce.weight).float().square().mean(1)
    sizes = (squares / source.shape.count).sqrt()
    usual = sizes.mean(1, keepdim=True).clamp_min(_TINY)
    scales = _pad(sizes / usual).clamp_min(1 / 16).sqrt()
    scales[1] *= usual[1] / deviation
    return scales * _signs(*scales.shape, random=random)


def _encode_atoms(
    rows: Tensor, bits: int, kernels: CpuKernels, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales for rotated `rows`, in the layout of `_by_channel`."""

    def normalized(x: Tensor, *dims: int) -> Tensor:
        return x / x.square().mean(dims, keepdim=True).sqrt().clamp_min(_TINY)

    wanted = normalized(rows, 3)
    down = wanted[:, -1] * _signs(len(rows), ATOM, 1, random=random)
    blocks = torch.unflatten(wanted, 3, (-1, ATOM)).transpose(
        2, 3
    )  # [atoms, matrices, blocks, out, in]
    blocks[:, -1] = torch.unflatten(normalized(hadamard(down.mT, ATOM), 1, 2), 1, (-1, ATOM))

    streams = as_streams(blocks * DEVIATIONS[bits]).contiguous()
    codes = kernels.encode(streams, CODES[bits])

    blocks = as_blocks(streams)
    found = blocks.transpose(2, 3).reshape(rows.shape).clone()
    found[:, -1] = hadamard(blocks[:, -1].flatten(1, 2), ATOM).mT
    # Least squares would shrink every row a little. This leaves the error orthogonal to the row.
    scales = rows.square().sum(3) / (rows * found).sum(3)
    return codes, scales.nan_to_num(0, 0, 0)
