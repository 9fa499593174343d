"""Packed matrices, and the kernels that read them: products, embeddings and experts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.cpu import quantized
from tailrace.kernels.cpu.device import INDEX, NativeDevice, at_most, expect
from tailrace.kernels.cpu.memory import Arena, map_bytes
from tailrace.kernels.cpu.sets import EXTENDED_SETS
from tailrace.kernels.interface import ExpertShape, Routing
from tailrace.kernels.quantized import Quantized
from tailrace.kernels.weights import Mixed, Weight


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """One matrix, or a stack of `count` matrices, in the native layout."""

    native: Any
    memory: Tensor
    outputs: int
    inputs: int
    count: int
    source: object  # The dtype or quantized layout that it is filled from.


@dataclass(frozen=True, slots=True)
class PackedParts:
    """A matrix whose rows have several formats, as a matrix for each run of them."""

    parts: list[PackedMatrix]


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """One layer's experts: `expand` is the gate and up projections, and `reduce` is down."""

    shape: ExpertShape
    expand: PackedMatrix
    reduce: PackedMatrix


def _interleaved(rows: int, run: int) -> Tensor:
    """Indexes runs of rows from each half of a matrix in turn. Padding repeats the first row."""
    halves = functional.pad(torch.arange(rows).view(2, -1), (0, -(rows // 2) % run))
    return halves.view(2, -1, run).transpose(0, 1).flatten()


def _source(weight: Tensor | Quantized) -> object:
    return weight.dtype if isinstance(weight, Tensor) else weight.layout


def _expect_matrix(weight: Tensor | Quantized, outputs: int, inputs: int) -> None:
    if weight.shape != (outputs, inputs):
        raise ValueError(f"expected a matrix of shape {outputs, inputs}, not {tuple(weight.shape)}")


class Products(NativeDevice):
    """The part of `CpuKernels` that packs matrices and runs matmuls, embeddings and experts."""

    def __init__(self, kernel_set: str, threads: int) -> None:
        super().__init__(kernel_set, threads)
        self._arena = Arena()
        self._extension = kernel_set if kernel_set in EXTENDED_SETS else None
        # Each function maps a step's token count to the bytes of scratch that one matrix needs.
        self._scratch_needs: list[Callable[[int], int]] = []
        self._product_scratch = torch.empty(0, dtype=torch.uint8)

    def _format(self, dtype: torch.dtype) -> Any:
        return self._native.Format[str(dtype).removeprefix("torch.")]

    def _describe(self, weight: Tensor | Quantized, count: int, int8: bool) -> Any:
        """The native layout of `count` matrices like `weight`, with no memory yet."""
        if isinstance(weight, Tensor):
            stored = self._format(torch.int8 if int8 else weight.dtype)
            native = self._native.Matrix(stored, *weight.shape, count)
        else:
            native = self._native.Matrix(self._native.Format.quantized, *weight.shape, count)
            native.quantization = quantized.describe(self._native, weight)
        if self._extension:
            native.extend(self._native.Extension[self._extension])
        return native

    def _allocate(
        self, weight: Tensor | Quantized, count: int, int8: bool, damping: Tensor | None = None
    ) -> PackedMatrix:
        """Allocates room for `count` matrices with the shape of `weight`."""
        (outputs, inputs), native = weight.shape, self._describe(weight, count, int8)
        memory = self._arena.take(count * native.bytes + 4 * inputs)
        if damping is not None:
            damping = memory[count * native.bytes :].view(torch.float32)[:inputs].copy_(damping)
        native.place(memory.data_ptr(), self._at(damping))
        return PackedMatrix(native, memory, outputs, inputs, count, _source(weight))

    def _fill(
        self,
        stack: PackedMatrix,
        member: int,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
    ) -> None:
        _expect_matrix(weight, stack.outputs, stack.inputs)
        if _source(weight) != stack.source:
            raise ValueError("the matrices of a stack must have one format")
        if bias is not None:
            expect(bias := bias.float().contiguous(), stack.outputs)
        if isinstance(weight, Quantized):
            quantized.fill(self._device, stack.native.member(member), weight, bias)
            return
        weight = weight.contiguous()
        source = self._at(weight, weight.dtype), self._format(weight.dtype)
        self._device.pack(stack.native.member(member), *source, self._at(bias))

    def pack(
        self, weight: Weight, bias: Tensor | None, *, int8: bool, damping: Tensor | None = None
    ) -> PackedMatrix | PackedParts:
        if not isinstance(weight, Mixed):
            return self._pack(weight, bias, int8, damping)
        return PackedParts(
            [
                self._pack(part, None if bias is None else bias[rows], int8, damping)
                for part, rows in weight.with_rows()
            ]
        )

    def _pack(
        self, weight: Tensor | Quantized, bias: Tensor | None, int8: bool, damping: Tensor | None
    ) -> PackedMatrix:
        matrix = self._allocate(weight, 1, int8, damping)
        self._fill(matrix, 0, weight, bias)
        self._scratch_needs.append(partial(self._native.linear_scratch_bytes, matrix.native))
        return matrix

    def pack_heads(self, weight: Tensor | Sequence[Quantized], *, int8: bool) -> PackedMatrix:
        stack = self._allocate(weight[0], len(weight), int8)
        for head, matrix in enumerate(weight):
            self._fill(stack, head, matrix)
        self._scratch_needs.append(partial(self._native.linear_scratch_bytes, stack.native))
        return stack

    def pack_experts(
        self,
        shape: ExpertShape,
        weights: Iterable[tuple[Tensor | Quantized, Tensor | Quantized]],
        *,
        int8: bool,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> PackedExperts:
        for expert, (first, second) in zip(range(shape.count), weights, strict=True):
            _expect_matrix(first, (1 + shape.gated) * shape.intermediate, shape.hidden)
            _expect_matrix(second, shape.hidden, shape.intermediate)
            first_bias, second_bias = (b[expert] for b in biases) if biases else (None, None)
            if expert == 0:
                reduce = self._allocate(second, shape.count, int8)
                run = self._describe(first, 1, int8).panel_width // 2
                rows = _interleaved(len(first), run) if shape.gated else slice(None)
            paired, first_bias = first[rows], None if first_bias is None else first_bias[rows]
            if expert == 0:
                expand = self._allocate(paired, shape.count, int8)
            self._fill(expand, expert, paired, first_bias)
            self._fill(reduce, expert, second, second_bias)
        needs = partial(self._native.mix_scratch_bytes, expand.native, reduce.native)
        self._scratch_needs.append(lambda tokens: needs(tokens * shape.active))
        return PackedExperts(shape, expand, reduce)

    def _reserve_products(self, tokens: int) -> None:
        self._product_scratch = map_bytes(max([1, *(need(tokens) for need in self._scratch_needs)]))

    def embed(self, out: Tensor, table: PackedMatrix, ids: Tensor) -> None:
        expect(out, len(ids), table.inputs)
        self._keep(table.memory)
        self._device.embed(self._at(out), table.native, self._at(ids, INDEX), len(ids))

    def linear(self, out: Tensor, x: Tensor, matrix: PackedMatrix | PackedParts) -> None:
        if isinstance(matrix, PackedParts):
            columns = torch.split(out, [part.outputs for part in matrix.parts], 1)
            for own, part in zip(columns, matrix.parts, strict=True):
                self.linear(own, x, part)
            return
        rows = x.shape[0]
        expect(x, rows, matrix.count * matrix.inputs)
        to = self._strided(out, rows, matrix.count * matrix.outputs)
        self._keep(matrix.memory)
        needed = self._native.linear_scratch_bytes(matrix.native, rows)
        scratch = self._scratch(self._product_scratch, needed)
        self._device.linear(to, self._at(x), matrix.native, rows, scratch)

    def linear_heads(self, out: Tensor, x: Tensor, matrices: PackedMatrix) -> None:
        self.linear(out, x, matrices)

    def route(
        self,
        choices: Tensor,
        weights: Tensor,
        logits: Tensor,
        rule: Routing,
        ids: Tensor | None = None,
    ) -> None:
        (tokens, experts), active = logits.shape, choices.shape[1]
        at_most("the number of experts", experts, self._native.MAX_EXPERTS)
        at_most("the number of active experts", active, experts)
        at_most("the number of expert groups", rule.groups, experts)
        expect(choices, tokens, active)
        expect(weights, tokens, active)
        for by_expert in (rule.bias, rule.gains):
            if by_expert is not None:
                expect(by_expert, experts)
        if rule.table is not None:
            if ids is None:
                raise ValueError("routing by a table needs the tokens' ids")
            expect(rule.table, max(1, len(rule.table)), active)
            expect(ids, tokens)
        self._device.route(
            *(self._at(choices, INDEX), self._at(weights), self._at(logits)),
            *(tokens, experts, active, rule.sigmoid, rule.sqrt_softplus),
            *(rule.normalized, rule.scale),
            *(self._at(rule.bias), rule.groups, rule.kept_groups, self._at(rule.gains)),
            *(self._at(rule.table, INDEX), 0 if rule.table is None else len(rule.table)),
            self._at(ids, INDEX),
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
        matrices = experts.expand.native, experts.reduce.native
        needed = self._native.mix_scratch_bytes(*matrices, tokens * shape.active)
        self._device.mix(
            *(self._at(out), self._at(x), *matrices),
            *(self._at(choices, INDEX), self._at(weights), tokens, shape.active, add),
            *(shape.gated, self._activation(shape.activation, shape.clamp)),
            self._scratch(self._product_scratch, needed),
        )
