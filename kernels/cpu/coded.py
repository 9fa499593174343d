"""Trellis-coded experts on the CPU: encoding weights, and multiplying by the coded form."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cpu import qsrt
from tailrace.kernels.cpu.device import INDEX, expect
from tailrace.kernels.cpu.products import Products
from tailrace.kernels.interface import CodedCall, ExpertShape
from tailrace.kernels.qsrt import QsrtWeights
from tailrace.kernels.trellis import ATOM, STREAMS, Code, CodedWeights, rotation_size


@dataclass(frozen=True, slots=True)
class PackedCode:
    """One layer's trellis-coded experts, in the native layout."""

    shape: ExpertShape
    native: Any
    memory: list[Tensor]


class CodedProducts(Products):
    """The part of `CpuKernels` that encodes, packs and runs trellis-coded experts."""

    def encode(self, values: Tensor, code: Code, states: Tensor | None = None) -> Tensor:
        """Encodes `values` [..., steps, STREAMS], and overwrites them with the chosen levels.

        Returns the nearest code, as [..., steps / 8, bits, STREAMS]. It continues streams whose
        latest `WINDOW - bits` bits are `states` [..., STREAMS], or else begins them.
        """
        *stack, steps, _ = values.shape
        expect(values, *stack, steps // 8 * 8, STREAMS)
        states = torch.zeros(*stack, STREAMS, dtype=INDEX) if states is None else states
        expect(states, *stack, STREAMS)
        codes = torch.zeros(*stack, steps // 8, code.bits, STREAMS, dtype=torch.uint8)
        levels, matrices = code.levels(), values.numel() // (steps * STREAMS)
        self._device.encode(
            *(self._at(codes, torch.uint8), self._at(values), self._at(states, INDEX)),
            *(matrices, steps, self._at(levels, torch.int8), code.bits),
        )
        return codes

    def pack_coded(self, shape: ExpertShape, weights: CodedWeights | QsrtWeights) -> PackedCode:
        if isinstance(weights, QsrtWeights):
            native, memory = qsrt.pack(self._native, self._device, self._arena, shape, weights)
        else:
            native, memory = self._pack_own(shape, weights)
        needs = partial(self._native.coded_scratch_bytes, native, self._threads, shape.active)
        self._scratch_needs.append(needs)
        return PackedCode(shape, native, memory)

    def _pack_own(self, shape: ExpertShape, weights: CodedWeights) -> tuple[Any, list[Tensor]]:
        code, codes, matrices = weights.code, weights.codes, weights.codes.shape[2]
        atoms, blocks = -(-shape.intermediate // ATOM), -(-shape.hidden // ATOM)
        expect(codes, shape.count, atoms, matrices, blocks, code.bits, STREAMS)
        memory: list[Tensor] = []

        def place(source: Tensor | None, *size: int, dtype: torch.dtype = torch.float32) -> int:
            if source is None:
                return 0
            expect(source, *(size or source.shape))
            memory.append(self._arena.place(source, dtype))
            return memory[-1].data_ptr()

        native = self._native.Coded(
            code.bits, shape.count, atoms, matrices, shape.hidden, rotation_size(blocks * ATOM)
        )
        native.place(
            place(torch.tensor([code.coarse, code.fine]), 2, 16, dtype=torch.int8),
            place(codes[:, :, :-1], dtype=torch.uint8),
            place(codes[:, :, -1].transpose(1, 2), dtype=torch.uint8),
            place(weights.scales, shape.count, atoms, matrices, ATOM),
            place(weights.biases, shape.count, atoms, matrices - 1, ATOM),
            place(weights.input_scales, blocks * ATOM),
            place(weights.output_scales, blocks * ATOM),
            place(weights.output_bias, blocks * ATOM),
        )
        return native, memory

    def mix_coded(self, out: Tensor, x: Tensor, experts: PackedCode, call: CodedCall) -> None:
        shape, tokens = experts.shape, len(x)
        if isinstance(experts.native, self._native.Qsrt) and (
            call.choices is None or call.weights is None
        ):
            raise ValueError("QSRT's experts need the tokens' choices and weights")
        for buffer in (out, x):
            expect(buffer, tokens, shape.hidden)
        for routed in (call.choices, call.weights):
            if routed is not None:
                expect(routed, tokens, shape.active)
        if call.in_prompt is not None:
            expect(call.in_prompt, tokens)
        for buffer in experts.memory:
            self._keep(buffer)
        needed = self._native.coded_scratch_bytes(
            experts.native, self._threads, shape.active, tokens
        )
        self._device.mix_coded(
            *(self._at(out), self._at(x), experts.native),
            *(self._at(call.choices, INDEX), self._at(call.weights)),
            *(self._at(call.in_prompt, INDEX), tokens, shape.active, call.add, call.a8),
            self._activation(shape.activation, shape.clamp),
            self._scratch(self._product_scratch, needed),
        )
