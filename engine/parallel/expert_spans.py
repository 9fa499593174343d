"""The `expert.dispatch` and `expert.combine` spans of layers that run inside a graph."""

import torch
from torch import Tensor

from tailrace.telemetry.records import Attributes, Phase


class ExpertSpans:
    """A table on the device, in which each layer's kernels note their times and their tokens."""

    def __init__(self, layers: int, experts: int, device: torch.device) -> None:
        # The combine's start and end, the dispatch's, and each local expert's tokens.
        self._table = torch.zeros(layers, 4 + experts, dtype=torch.int64, device=device)
        self._tokens = 0

    def of_layer(self, layer: int) -> tuple[Tensor, Tensor]:
        """The buffers for `PeerKernels.dispatch` and for the combine's `all_reduce`."""
        return self._table[layer, 2:], self._table[layer, :2]

    def clear(self, tokens: int) -> None:
        """Prepares for a step of so many tokens, its padding included."""
        self._tokens = tokens
        self._table.zero_()

    def read(self, start: int, end: int) -> list[Phase]:
        """The spans of the step that ran from `start` to `end`. No other may have begun."""
        rows = [(layer, row) for layer, row in enumerate(self._table.tolist()) if row[0]]
        if not rows:
            return []
        # A GPU's clock is not the host's, so its times are moved into the step.
        shift = max(start - rows[0][1][2], min(end - rows[-1][1][1], 0))
        phases = []
        for layer, row in rows:
            combine, combined, dispatch, dispatched = (time + shift for time in row[:4])
            noted: Attributes = {"layer": layer, "tokens": self._tokens}
            noted["tokens_per_expert"] = row[4:]
            phases.append(Phase("expert.dispatch", dispatch, dispatched, noted))
            phases.append(Phase("expert.combine", combine, combined, {"layer": layer}))
        return phases
