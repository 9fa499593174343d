"""The router of a mixture of experts, which chooses each token's experts and their weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.models.activations import Buffers, named
from tailrace.engine.models.layers.kind import small_sizes
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.sources import Cut, Linear
from tailrace.kernels.interface import ExpertShape, Kernels, Norm, Routing


@dataclass(frozen=True, slots=True)
class Router:
    """A routing rule and its tensors. Where there are several names, a checkpoint has one."""

    rule: Routing = field(default_factory=Routing)  # Loading fills in its tensors.
    names: tuple[str, ...] = ("mlp.gate",)
    biased: bool = False  # The matrix has a bias.
    choice_bias: tuple[str, ...] = ()
    gains: str | None = None
    # The weight of an RMS norm that comes first, and whose output is divided by sqrt(hidden).
    norm: str | None = None
    table: str | None = None  # It lists the experts of each of `vocab` token ids.
    vocab: int = 0
    absent: tuple[str, ...] = ()  # Tensors that belong to another rule.

    def faults(self, shape: ExpertShape) -> Iterator[str]:
        yield from small_sizes(self.rule)
        groups, kept = self.rule.groups, self.rule.kept_groups
        if shape.count % groups or kept > groups or (kept < groups and shape.count < 2 * groups):
            yield f"it can't keep {kept} of {groups} equal groups of its {shape.count} experts"
        if shape.active > (offered := shape.count // groups * kept):
            yield f"each token takes {shape.active} experts, but has only {offered} to choose from"

    def buffers(self, shape: ExpertShape, hidden: int) -> Buffers:
        buffers = named(torch.float32, routed=shape.count, weights=shape.active)
        buffers += named(torch.int32, choices=shape.active)
        return buffers + (named(router_input=hidden) if self.norm else ())

    def load(self, at: Packer, shape: ExpertShape, hidden: int) -> "LoadedRouter":
        name, count = at.among(self.names, ".weight"), shape.count
        # In DeepSeek-V4, `bias` only shifts the choice of experts, so beside a table it is unused.
        if self.table or f"{name}.bias" in self.choice_bias:
            matrix = Linear(at.matrix(f"{name}.weight", Cut(count, hidden)))
        else:
            matrix = at.linear(name, count, hidden, self.biased)
        table = (
            at.indices(self.table, self.vocab, shape.active, below=count) if self.table else None
        )
        bias = at.vector(at.among(self.choice_bias), count) if self.choice_bias else None
        gains = at.vector(self.gains, count) if self.gains else None
        for other in self.absent:
            at.require_absent(other)
        norm = None
        if self.norm:
            norm = Norm(at.vector(self.norm, hidden) * hidden**-0.5, at.norms.eps)
        rule = replace(self.rule, bias=bias, gains=gains, table=table)
        return LoadedRouter(norm, at.pack(matrix, exact=True), rule)


@dataclass(frozen=True, slots=True)
class LoadedRouter:
    """A router with its weights. It fills the buffers `choices` and `weights`."""

    norm: Norm | None
    matrix: object
    rule: Routing

    def run(self, k: Kernels[Any, Any], b: Any, x: Tensor, ids: Tensor) -> None:
        if self.norm:
            k.norm(b.router_input, x, None, self.norm)
        k.linear(b.routed, b.router_input if self.norm else x, self.matrix)
        k.route(b.choices, b.weights, b.routed, self.rule, None if self.rule.table is None else ids)
