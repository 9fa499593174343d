"""Reads a layer's routed experts, in each of the ways that checkpoints store them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.engine.models.packing import ALL, Packer, chosen_rows
from tailrace.engine.models.shard import scaled
from tailrace.engine.models.sources import Linear
from tailrace.kernels.interface import ExpertShape


@dataclass(frozen=True, slots=True)
class ExpertNames:
    """The names of a layer's experts: those that are published, and those that transformers uses.

    `{}` stands for an expert's number. Without it, one tensor holds all the experts.
    """

    expand: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    reduce: str = "mlp.experts.{}.down_proj"
    # transformers' module holds two tensors for all the experts: `gate_up_proj`, or `up_proj` if
    # they have no gate, and `down_proj`. An empty `expand` means that there is no other form.
    fused: str = "mlp.experts"
    # As in gpt-oss: the fused matrices are transposed and have biases, and their gate and up
    # channels alternate.
    interleaved: bool = False


@dataclass(frozen=True, slots=True)
class ExpertReader:
    """Reads the given `channels` of the given `experts`."""

    at: Packer
    names: ExpertNames
    shape: ExpertShape
    experts: range
    channels: range

    def matrices(self) -> Iterator[tuple[Linear, Linear]]:
        """Yields each expert's up projection, after any gate, and its down projection."""
        read, dtype = (
            self._interleaved if self.names.interleaved else self._plain,
            self.at.files.dtype,
        )
        for expert in self.experts:
            expand, reduce = read(expert)
            yield Linear(expand.to(dtype)), Linear(reduce.to(dtype))

    def biases(self) -> tuple[Tensor, Tensor] | None:
        """Both projections' biases, each as [experts, outputs]."""
        if not self.names.interleaved:
            return None
        at, shape, own = self.at.within(self.names.fused), self.shape, scaled(self.experts)
        part = own, scaled(self.channels, 2)
        expand = at.read("gate_up_proj_bias", shape.count, 2 * shape.intermediate, part=part)
        reduce = at.read("down_proj_bias", shape.count, shape.hidden, part=(own,))
        if self.channels.start:  # The ranks' outputs are summed, so only the first adds it.
            reduce = torch.zeros_like(reduce)
        return torch.cat([expand[:, ::2], expand[:, 1::2]], 1), reduce

    def _plain(self, expert: int) -> tuple[Tensor, Tensor]:
        at, names, shape, own = self.at, self.names, self.shape, scaled(self.channels)
        hidden, width, parts = shape.hidden, shape.intermediate, 1 + shape.gated
        first = f"{names.fused}.{'gate_up_proj' if shape.gated else 'up_proj'}"
        second = f"{names.fused}.down_proj"
        if names.expand and first not in at:
            if "{}" in names.reduce:
                each = [name.format(expert) for name in names.expand]
                return (
                    at.joined(each, [width] * parts, hidden, False, [own] * parts).weight,
                    at.linear(names.reduce.format(expert), hidden, width, columns=own).weight,
                )
            first, second = f"{names.expand[0]}.weight", f"{names.reduce}.weight"
        one, rows = slice(expert, expert + 1), chosen_rows([width] * parts, [own] * parts)
        return (
            at.read(first, shape.count, parts * width, hidden, part=(one, rows))[0],
            at.read(second, shape.count, hidden, width, part=(one, ALL, own))[0],
        )

    def _interleaved(self, expert: int) -> tuple[Tensor, Tensor]:
        at, shape, one = self.at.within(self.names.fused), self.shape, slice(expert, expert + 1)
        count, hidden, width, own = shape.count, shape.hidden, shape.intermediate, self.channels
        (expand,) = at.read(
            "gate_up_proj", count, hidden, 2 * width, part=(one, ALL, scaled(own, 2))
        )
        (reduce,) = at.read("down_proj", count, width, hidden, part=(one, scaled(own)))
        return torch.cat([expand.T[::2], expand.T[1::2]]), reduce.T.contiguous()
