"""Trellis-coded experts in plain torch, decoded a few atoms at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import Activation, CodedCall, ExpertShape
from tailrace.kernels.reference.int8 import round_groups
from tailrace.kernels.trellis import ATOM, CodedWeights, decode, hadamard, rotation_size

_ATOMS_AT_A_TIME = 8


@dataclass(frozen=True, slots=True)
class CodedExperts:
    """One layer's trellis-coded experts, in the package's own layout."""

    shape: ExpertShape
    weights: CodedWeights


def mix(
    out: Tensor,
    x: Tensor,
    experts: CodedExperts,
    call: CodedCall,
    activate: Callable[[Tensor, Tensor, Activation], None],
) -> None:
    def quantized(x: Tensor) -> Tensor:
        groups = torch.unflatten(x, 1, (-1, ATOM))
        return round_groups(groups, activations=True).flatten(1) if call.a8 else x

    shape, own = experts.shape, experts.weights
    padded, levels = len(own.input_scales), own.code.levels().to(x)
    choices = x.new_zeros(len(x), 1).int() if call.choices is None else call.choices
    x = functional.pad(x, (0, padded - shape.hidden)) * own.input_scales
    x = quantized(hadamard(x, rotation_size(padded)))
    outputs = x.new_zeros(*choices.shape, padded)
    for expert in set(choices.flatten().tolist()) - {shape.count}:
        tokens, places = torch.where(choices == expert)
        for first in range(0, own.codes.shape[1], _ATOMS_AT_A_TIME):
            atoms = expert, slice(first, first + _ATOMS_AT_A_TIME)
            blocks, scales = decode(own.codes[atoms], levels), own.scales[atoms]
            inputs = torch.unflatten(x[tokens], 1, (-1, ATOM))
            expanded = torch.einsum("ambci,tbi->tamc", blocks[:, :-1], inputs) * scales[:, :-1]
            if own.biases is not None:
                expanded += own.biases[atoms]
            activated = x.new_empty(len(tokens), len(blocks) * ATOM)
            activate(activated, expanded.transpose(1, 2).flatten(1), shape.activation)
            inputs = quantized(hadamard(activated * scales[:, -1].flatten(), ATOM))
            reduced = torch.einsum(
                "aboc,tac->tbo", blocks[:, -1], torch.unflatten(inputs, 1, (-1, ATOM))
            )
            outputs[tokens, places] += reduced.flatten(1)

    total = (outputs if call.weights is None else outputs * call.weights[..., None]).sum(1)
    total = hadamard(total, rotation_size(padded)) * own.output_scales
    if own.output_bias is not None:
        total += own.output_bias
    total = total[:, : shape.hidden] + (out if call.add else 0)
    taken = slice(None) if call.in_prompt is None else call.in_prompt != call.a8
    out[taken] = total[taken]
