"""QSRT's experts in plain torch, decoded one matrix at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.kernels.interface import Activation, CodedCall, ExpertShape
from tailrace.kernels.qsrt import RECORD, QsrtWeights, decode
from tailrace.kernels.trellis import hadamard


@dataclass(frozen=True, slots=True)
class QsrtExperts:
    """One layer's experts, in the package's own layout."""

    shape: ExpertShape
    weights: QsrtWeights


def _rounded(x: Tensor) -> Tensor:
    """Rounds each group to int8, with a scale that makes its largest magnitude 127."""
    groups = torch.unflatten(x, 1, (-1, RECORD))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-18)
    return ((groups / scales).round() * scales).flatten(1)


def project(x: Tensor, weights: QsrtWeights, expert: int, matrix: int, a8: bool) -> Tensor:
    scales = weights.hidden_scales[expert, matrix], weights.channel_scales[expert, matrix]
    before, after = scales[::-1] if matrix == 2 else scales
    x = hadamard(x * before.to(x), RECORD)
    product = (_rounded(x) if a8 else x) @ decode(weights, expert, matrix).to(x)
    return hadamard(product, RECORD) * after.to(x)


def mix(
    out: Tensor,
    x: Tensor,
    experts: QsrtExperts,
    call: CodedCall,
    activate: Callable[[Tensor, Tensor, Activation], None],
) -> None:
    assert call.choices is not None
    assert call.weights is not None
    shape, own = experts.shape, experts.weights
    outputs = x.new_zeros(*call.choices.shape, shape.hidden)
    for expert in set(call.choices.flatten().tolist()) - {shape.count}:
        tokens, places = torch.where(call.choices == expert)
        both = [project(x[tokens], own, expert, matrix, call.a8) for matrix in (0, 1)]
        activate(activated := torch.empty_like(both[0]), torch.cat(both, 1), shape.activation)
        outputs[tokens, places] = project(activated, own, expert, 2, call.a8)
    total = (outputs * call.weights[..., None]).sum(1) + (out if call.add else 0)
    taken = slice(None) if call.in_prompt is None else call.in_prompt != call.a8
    out[taken] = total[taken]
