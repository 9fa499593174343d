"""The parameters of the recurrent kernels: short convolutions, gated delta nets and Mamba-2.

A recurrent kernel keeps a float32 state for each row, in a view [rows, floats] whose rows need not
be adjacent. What a row's floats mean is the back end's own matter. All three kernels obey the same
rules:

- A run of consecutive tokens with the same `batch.rows` belongs to one request, and is taken in
  order. A kernel reads only the per-token fields of the batch and `batch.state.lengths`, so its
  launch depends only on the number of tokens.
- A run that starts at position 0 starts from a zero state, whatever the row held.
- Tokens of the padding row change no state, and get zeros as their output.
- With `out`, the outputs are written. With `keep`, the row's state advances over those tokens
  whose position is below the row's length. A step with drafts calls the kernel once with only
  `out`, and after `accept` once more with only `keep`, so rejected drafts leave no trace.
- Each token takes the same arithmetic, however its run is split into steps.

Inputs and outputs may be column slices of wider buffers.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Convolution:
    """A causal depthwise convolution. Its state is the last `taps - 1` inputs."""

    weight: Tensor  # [taps, channels] float32; the last tap multiplies the token's own input
    bias: Tensor | None  # [channels] float32
    silu: bool  # Whether SiLU follows.


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """A gated delta net (arXiv 2412.06464). Its state S is [key_dim, value_dim] for each head.

    With q and k scaled to unit length (epsilon 1e-6), and q then by key_dim ** -0.5:
        S *= exp(-rate * softplus(a + step_bias))
        S += outer(k, (v - k @ S) * sigmoid(b))
        out = q @ S
    """

    key_heads: int  # Each serves `value_heads / key_heads` consecutive value heads.
    value_heads: int
    key_dim: int
    value_dim: int
    rates: Tensor  # [value_heads] float32
    step_biases: Tensor  # [value_heads] float32


@dataclass(frozen=True, slots=True)
class StateSpace:
    """Mamba-2's selective scan (arXiv 2405.21060). Its state S is [state_dim, head_dim] by head.

    With step = clamp(softplus(dt + step_bias), *step_limits):
        S = S * exp(-rate * step) + outer(B, x * step)
        out = C @ S + skip * x
    """

    groups: int  # Each has one B and one C, for `heads / groups` consecutive heads.
    heads: int
    state_dim: int
    head_dim: int
    rates: Tensor  # [heads] float32
    step_biases: Tensor  # [heads] float32
    skips: Tensor  # [heads] float32
    step_limits: tuple[float, float]
