"""Reads a model as the server would, one part at a time, and keeps none of it."""

from collections.abc import Iterable
from typing import Any, cast

import torch

from tailrace.engine.models.mlps import Coder
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.models.tensors import Tensors
from tailrace.engine.models.weights import WeightLoader


class _NoKernels:
    device = torch.device("cpu")

    def pack(self, *_: object, **__: object) -> None: ...

    pack_heads = pack_coded = pack

    def pack_experts(self, _: object, weights: Iterable[object], *, int8: bool) -> None:
        for _ in weights:
            pass


def walker(tensors: Tensors, spec: ModelSpec, coder: Coder | None = None) -> WeightLoader:
    return WeightLoader(tensors, spec, cast(Any, _NoKernels()), True, 1, coder)
