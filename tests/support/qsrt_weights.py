"""QSRT experts with random codes, for the tests of every back end."""

import torch

from tailrace.kernels.qsrt import PAIR, PAIR_ATOMS, PAIR_BITS, QsrtWeights


def weights_for(shape):
    """The first four experts have each mix of rates. Products are about as large as inputs."""
    experts, hidden, intermediate = shape.count, shape.hidden, shape.intermediate
    random, pairs = torch.Generator().manual_seed(0), intermediate // PAIR

    def scales(width, size):
        signs = torch.randint(2, (experts, 3, width), generator=random) * 2 - 1
        return (signs * size * (0.5 + torch.rand(signs.shape, generator=random))).half()

    numbers = torch.arange(experts)[:, None] + torch.arange(pairs)
    uneven = torch.stack([numbers % 2 == 1, numbers % 4 > 1], -1)
    sizes = experts, pairs, PAIR_ATOMS, 3, 2 * PAIR_BITS * hidden
    codes = torch.randint(256, sizes, generator=random, dtype=torch.uint8)
    return QsrtWeights(uneven, codes, scales(intermediate, 0.6), scales(hidden, hidden**-0.5))
