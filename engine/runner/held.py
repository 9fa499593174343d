"""Lets a row skip a step's sampler and sample in a later step, if its grammar's mask is late.

The forward pass can't be repeated, since it has advanced the row's recurrent state. But the output
head needs only the token's final hidden state, so that is kept.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.plan import SamplerPlan
from tailrace.kernels.interface import PADDING_ROW, Batch, Kernels


class HeldStates:
    """Has room for one hidden state for each row, and moves them between steps."""

    def __init__(self, kernels: Kernels[Any, Any], states: Tensor, rows: int) -> None:
        """`states` [tokens, hidden] is where a forward pass leaves its final hidden states."""
        self._kernels, self._states = kernels, states
        self._held = torch.empty(
            rows + 1, states.shape[1], dtype=states.dtype, device=states.device
        )

    def warm_up(self) -> None:
        """A GPU compiles the copy for each alignment of its two addresses."""
        for state, held in itertools.product(self._states[:2], self._held[:2]):
            self._copy(held, state)

    def exchange(self, plan: SamplerPlan, batch: Batch) -> None:
        """Between a step's forward pass and its head, changes which rows its tokens sample for."""
        upload = self._kernels.upload
        for token, row, position in plan.resumed:
            self._copy(self._states[token], self._held[row])
            upload(batch.rows, token, [row])
            upload(batch.positions, token, [position])
        for token, row, _ in plan.held:
            self._copy(self._held[row], self._states[token])
            upload(batch.rows, token, [PADDING_ROW])

    def _copy(self, to: Tensor, source: Tensor) -> None:
        self._kernels.add(to[None], source[None], None)
