"""The parameters of hyper-connections (arXiv 2512.24880), which widen the residual to n streams.

Streams are float32 [T, n * hidden], one after another. All arithmetic is in float32, and a token's
does not depend on the other tokens of its step.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Connection:
    """How one sublayer reads the streams, and how its output is written back.

    With x as all of a token's streams:
        z = (weight @ x) * rsqrt(mean(x ** 2) + norm_eps) * scales + biases
        pre = sigmoid(z[:n]) + eps
        post = 2 * sigmoid(z[n : 2 * n])
        comb = softmax(z[2 * n :] as [n, n], along each row) + eps
    Sinkhorn's iteration then divides comb by (its columns' sums + eps), and `iterations - 1` more
    times by (its rows' sums + eps) and then (its columns' sums + eps).

    The connection before the final norm only reads, and has just the n rows of `pre`.
    """

    weight: Tensor  # [(2 + n) * n or n, n * hidden] float32
    scales: Tensor  # [len(weight)] float32
    biases: Tensor  # [len(weight)] float32
    norm_eps: float
    eps: float
    iterations: int
