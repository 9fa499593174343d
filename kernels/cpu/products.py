"""Packed matrices, and the kernels that read them: products, embeddings and experts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.cpu.device import INDEX, NativeDevice, at_most, expect
from tailrace.kernels.cpu.memory import Arena, map_bytes
from tailrace.kernels.interface import ExpertShape, Routing


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """One matrix, or a stack of `count` matrices, in the native layout."""

    native: Any
    memory: Tensor
    outputs: int
    inputs: int
    count: int
    source: torch.dtype


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """One layer's experts: `expand` is the gate and up projections, and `reduce` is down."""

    shape: ExpertShape
    expand: PackedMatrix
    reduce: PackedMatrix


def _interleave(weight: Tensor, run: int) -> Tensor:
    """Alternates runs of rows from the two halves of a matrix, padded with zeros."""
    halves = weight.reshape(2, -1, weight.shape[1])
    if padding := -halves.shape[1] % run:
        halves = functional.pad(halves, (0, 0, 0, padding))
    return halves.reshape(2, -1, run, weight.shape[1]).transpose(0, 1).flatten(0, 2)


class Products(NativeDevice):
    """The part of `CpuKernels` that packs matrices and runs matmuls, embeddings and experts."""

    def __init__(self, kernel_set: str, threads: int) -> None:
        super().__init__(kernel_set, threads)
        self._arena = Arena()
        # Each function maps a step's token count to the bytes of scratch that one matrix needs.
        self._scratch_needs: list[Callable[[int], int]] = []
        self._product_scratch = torch.empty(0, dtype=torch.uint8)

    def _format(self, dtype: torch.dtype) -> Any:
        return self._native.Format[str(dtype).removeprefix("torch.")]

    def _allocate(
        self, weight: Tensor, count: int, int8: bool, damping: Tensor | None = None
    ) -> PackedMatrix:
        """Allocates room for `count` matrices with the shape of `weight`."""
        outputs, inputs = weight.shape
        stored = self._format(torch.int8 if int8 else weight.dtype)
        native = self._native.Matrix(stored, outputs, inputs, count)
        memory = self._arena.take(count * native.bytes + 4 * inputs)
        if damping is not None:
            damping = memory[count * native.bytes :].view(torch.float32)[:inputs].copy_(damping)
        native.place(memory.data_ptr(), self._at(damping))
        return PackedMatrix(native, memory, outputs, inputs, count, weight.dtype)

    def _fill(
        self, stack: PackedMatrix, member: int, weight: Tensor, bias: Tensor | None = None
    ) -> None:
        expect(weight := weight.contiguous(), stack.outputs, stack.inputs)
        if bias is not None:
            expect(bias := bias.float().contiguous(), stack.outputs)
        source = self._at(weight, stack.source), self._format(stack.source)
        self._device.pack(stack.native.member(member), *source, self._at(bias))

    def pack(
        self, weight: Tensor, bias: Tensor | None, *, int8: bool, damping: Tensor | None = None
    ) -> PackedMatrix:
        matrix = self._allocate(weight, 1, int8, damping)
        self._fill(matrix, 0, weight, bias)
        self._scratch_needs.append(partial(self._native.linear_scratch_bytes, matrix.native))
        return matrix

    def pack_heads(self, weight: Tensor, *, int8: bool) -> PackedMatrix:
        stack = self._allocate(weight[0], len(weight), int8)
        for head, matrix in enumerate(weight):
            self._fill(stack, head, matrix)
        self._scratch_needs.append(partial(self._native.linear_scratch_bytes, stack.native))
        return stack

    def pack_experts(
        self,
        shape: ExpertShape,
        weights: Iterable[tuple[Tensor, Tensor]],
        *,
        int8: bool,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> PackedExperts:
        for expert, (first, second) in zip(range(shape.count), weights, strict=True):
            expect(first, (1 + shape.gated) * shape.intermediate, shape.hidden)
            expect(second, shape.hidden, shape.intermediate)
            first_bias, second_bias = (b[expert] for b in biases) if biases else (None, None)
            if expert == 0:
                reduce = self._allocate(second, shape.count, int8)
            paired, run = first, reduce.native.panel_width // 2
            if shape.gated:
                paired = _interleave(first, run)
                if first_bias is not None:
                    first_bias = _interleave(first_bias[:, None], run).flatten()
            if expert == 0:
                expand = self._allocate(paired, shape.count, int8)
            self._fill(expand, expert, paired, first_bias)
            self._fill(reduce, expert, second, second_bias)
        needs = partial(self._native.mix_scratch_bytes, reduce.native)
        self._scratch_needs.append(lambda tokens: needs(tokens * shape.active))
        return PackedExperts(shape, expand, reduce)

    def _reserve_products(self, tokens: int) -> None:
        self._product_scratch = map_bytes(max([1, *(need(tokens) for need in self._scratch_needs)]))

    def embed(self, out: Tensor, table: PackedMatrix, ids: Tensor) -> None:
        expect(out, len(ids), table.inputs)
        self._keep(table.memory)
        self._device.embed(self._at(out), table.native, self._at(ids, INDEX), len(ids))

    def linear(self, out: Tensor, x: Tensor, matrix: PackedMatrix) -> None:
        rows = x.shape[0]
        expect(x, rows, matrix.count * matrix.inputs)
        expect(out, rows, matrix.count * matrix.outputs)
        self._keep(matrix.memory)
        needed = self._native.linear_scratch_bytes(matrix.native, rows)
        scratch = self._scratch(self._product_scratch, needed)
        self._device.linear(self._at(out), self._at(x), matrix.native, rows, scratch)

    def linear_heads(self, out: Tensor, x: Tensor, matrices: PackedMatrix) -> None:
        self.linear(out, x, matrices)

    def route(self, choices: Tensor, weights: Tensor, logits: Tensor, rule: Routing) -> None:
        (tokens, experts), active = logits.shape, choices.shape[1]
        at_most("the number of experts", experts, self._native.MAX_EXPERTS)
        at_most("the number of active experts", active, experts)
        at_most("the number of expert groups", rule.groups, experts)
        expect(choices, tokens, active)
        expect(weights, tokens, active)
        for by_expert in (rule.bias, rule.gains):
            if by_expert is not None:
                expect(by_expert, experts)
        self._device.route(
            *(self._at(choices, INDEX), self._at(weights), self._at(logits)),
            *(tokens, experts, active, rule.sigmoid, rule.normalized, rule.scale),
            *(self._at(rule.bias), rule.groups, rule.kept_groups, self._at(rule.gains)),
        )

    def mix(
        self,
        out: Tensor,
        x: Tensor,
        experts: PackedExperts,
        choices: Tensor,
        weights: Tensor,
        add: bool,
    ) -> None:
        shape, tokens = experts.shape, len(x)
        for buffer in (out, x):
            expect(buffer, tokens, shape.hidden)
        for buffer in (choices, weights):
            expect(buffer, tokens, shape.active)
        self._keep(experts.expand.memory)
        self._keep(experts.reduce.memory)
        needed = self._native.mix_scratch_bytes(experts.reduce.native, tokens * shape.active)
        self._device.mix(
            *(self._at(out), self._at(x), experts.expand.native, experts.reduce.native),
            *(self._at(choices, INDEX), self._at(weights), tokens, shape.active, add),
            *(shape.gated, self._activation(shape.activation, shape.clamp)),
            self._scratch(self._product_scratch, needed),
        )
