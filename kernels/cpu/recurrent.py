"""The CPU's recurrent kernels: short convolutions, gated delta nets and Mamba-2."""

from typing import Any

from torch import Tensor

from tailrace.kernels.cpu.device import INDEX, NativeDevice, at_most, expect
from tailrace.kernels.interface import Batch
from tailrace.kernels.recurrent import Convolution, DeltaRule, StateSpace


class Recurrences(NativeDevice):
    """The part of `CpuKernels` that advances each row's recurrent state."""

    def _runs(self, state: Tensor, floats: int, batch: Batch, keep: bool) -> tuple[Any, ...]:
        """The arguments that say which state each token reads and advances."""
        indices = batch.rows, batch.positions, batch.state.lengths
        stored = self._strided(state, len(state), floats)
        return stored, len(batch.rows), *(self._at(b, INDEX) for b in indices), keep

    def _by_head(self, heads: int, sharing: int, *parameters: Tensor) -> list[int]:
        if heads % sharing:
            raise ValueError(f"{heads} heads can't share {sharing} keys equally")
        for parameter in parameters:
            expect(parameter, heads)
        return [self._at(parameter) for parameter in parameters]

    def convolve(
        self,
        out: Tensor | None,
        x: Tensor,
        state: Tensor,
        conv: Convolution,
        batch: Batch,
        keep: bool,
    ) -> None:
        tokens, (taps, channels) = len(batch.rows), conv.weight.shape
        at_most("the number of convolution taps", taps, self._native.MAX_TAPS)
        if conv.bias is not None:
            expect(conv.bias, channels)
        self._device.convolve(
            self._strided(out, tokens, channels),
            self._strided(x, tokens, channels),
            *self._runs(state, (taps - 1) * channels, batch, keep),
            self._strided(conv.weight, taps, channels),
            *(self._at(conv.bias), taps, channels, conv.silu),
        )

    def delta_rule(
        self,
        out: Tensor | None,
        qkv: Tensor,
        gates: Tensor,
        state: Tensor,
        rule: DeltaRule,
        batch: Batch,
        keep: bool,
    ) -> None:
        tokens, heads = len(batch.rows), rule.value_heads
        keys, values = rule.key_heads * rule.key_dim, heads * rule.value_dim
        at_most("the recurrent key size", rule.key_dim, self._native.MAX_STATE_DEPTH)
        self._device.delta_rule(
            self._strided(out, tokens, values),
            self._strided(qkv, tokens, 2 * keys + values),
            self._strided(gates, tokens, 2 * heads),
            *self._runs(state, rule.key_dim * values, batch, keep),
            *(rule.key_heads, heads, rule.key_dim, rule.value_dim),
            *self._by_head(heads, rule.key_heads, rule.rates, rule.step_biases),
        )

    def scan(
        self,
        out: Tensor | None,
        xbc: Tensor,
        steps: Tensor,
        state: Tensor,
        space: StateSpace,
        batch: Batch,
        keep: bool,
    ) -> None:
        tokens, heads = len(batch.rows), space.heads
        shared, values = space.groups * space.state_dim, heads * space.head_dim
        at_most("the recurrent state size", space.state_dim, self._native.MAX_STATE_DEPTH)
        self._device.scan(
            self._strided(out, tokens, values),
            self._strided(xbc, tokens, values + 2 * shared),
            self._strided(steps, tokens, heads),
            *self._runs(state, space.state_dim * values, batch, keep),
            *(space.groups, heads, space.state_dim, space.head_dim),
            *self._by_head(heads, space.groups, space.rates, space.step_biases, space.skips),
            *space.step_limits,
        )
