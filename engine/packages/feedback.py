"""Encodes matrices with error feedback: LDLQ (arXiv 2307.13304), in blocks that fit the streams.

Inputs are encoded a block at a time. Each block's target is moved to cancel, on typical inputs,
what it can of the error that the earlier blocks left in the outputs.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.trellis import (
    ATOM,
    STREAMS,
    WINDOW,
    Code,
    as_blocks,
    as_streams,
    hadamard,
    rotation_size,
)

_ROW_STREAMS = STREAMS // ATOM
# A search fixes this many steps of a stream, and looks further to end them in a useful state.
_STEPS, _LOOKAHEAD = 32, 8
_DAMPING = 0.01  # Of the moments' mean diagonal.
_TINY = 1e-18


class _Feedback:
    """Tracks the error of `weights` [inputs, outputs], whose inputs are encoded in order."""

    def __init__(self, weights: Tensor, moments: Tensor) -> None:
        damped = moments + _DAMPING * moments.diagonal().mean() * torch.eye(len(moments))
        # Lower triangular, with moments = factor^T factor. The loss is |factor errors|^2, so each
        # block's term depends only on itself and on earlier blocks.
        self._factor = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1).T
        self._weights, self._errors, self._done = weights, torch.empty_like(weights), 0

    def target(self, count: int) -> Tensor:
        """The best values for the next `count` inputs' weights, given the errors so far."""
        done, rows = self._done, self._factor[self._done : self._done + count]
        own, pull = rows[:, done : done + count], rows[:, :done] @ self._errors[:done]
        shift: Tensor = torch.linalg.solve_triangular(own, pull, upper=False)
        return self._weights[done : done + count] + shift

    def costs(self, count: int) -> Tensor:
        """The loss from a unit error in each of the next inputs, once later ones have made up."""
        block = slice(self._done, self._done + count)
        return torch.sum(self._factor[block, block].square(), 0)

    def commit(self, found: Tensor) -> None:
        block = slice(self._done, self._done + len(found))
        self._errors[block], self._done = self._weights[block] - found, block.stop


def _padded(moments: Tensor) -> Tensor:
    return functional.pad(moments, (0, -len(moments) % ATOM) * 2)


@dataclass(frozen=True, slots=True)
class FeedbackEncoder:
    """Encodes one expert's matrices. `deviation` is the RMS, in levels, that suits the code."""

    code: Code
    deviation: float
    kernels: CpuKernels

    def expand(self, rows: Tensor, moments: Tensor, input_scales: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the codes and scales of rotated gate and up `rows` [atoms, matrices, ATOM, P].

        A row has four streams, each of every fourth input. They are encoded one after another, so
        that a block of inputs is a long run of one stream, and few runs end early.
        """
        *stack, padded = rows.shape
        size, steps = rotation_size(padded), padded // _ROW_STREAMS
        moments = _padded(moments) * input_scales * input_scales[:, None]
        moments = hadamard(hadamard(moments, size).T, size)
        order = torch.arange(padded).view(steps, _ROW_STREAMS).T.flatten()
        scales = rows.square().mean(3).sqrt() / self.deviation
        wanted = (rows / scales[..., None].clamp_min(_TINY)).flatten(0, 2).T[order]
        wanted = functional.pad(wanted, (0, -scales.numel() % STREAMS))
        feedback = _Feedback(wanted, moments[order][:, order])
        streams = torch.stack([self._stream(feedback, steps) for _ in range(_ROW_STREAMS)], 2)
        by_row = streams[:, : scales.numel()].reshape(-1, self.code.bits, *stack[:2], STREAMS)
        return by_row.permute(2, 3, 0, 1, 4), scales

    def _stream(self, feedback: _Feedback, steps: int) -> Tensor:
        """Encodes one stream of every row, and returns their bytes as [bytes, rows]."""
        bits, runs, states = self.code.bits, [], None
        for first in range(0, steps, _STEPS):
            target = feedback.target(min(_STEPS + _LOOKAHEAD, steps - first))
            values = torch.unflatten(target, 1, (-1, STREAMS)).transpose(0, 1).contiguous()
            run = self.kernels.encode(values, self.code, states)[:, : _STEPS // 8].flatten(1, 2)
            feedback.commit(values[:, :_STEPS].transpose(0, 1).flatten(1))
            states = (run[:, -2].int() | run[:, -1].int() << 8) >> 16 - (WINDOW - bits)
            runs.append(run.transpose(0, 1).flatten(1))
        return torch.cat(runs)

    def reduce(self, rows: Tensor, spans: Iterable[Tensor], signs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the codes and scales of the rotated down projection, `rows` [atoms, ATOM, P].

        `spans` are the moments of successive runs of channels. An atom's streams each cross all of
        its channels, so a block is a whole atom.
        """
        codes, scales = list[Tensor](), list[Tensor]()
        for moments in map(_padded, spans):
            atoms = range(len(codes), len(codes) + len(moments) // ATOM)
            feedback = _Feedback(rows[atoms.start : atoms.stop].flatten(0, 1), moments)
            for atom in atoms:
                target = feedback.target(ATOM)
                # The rotation spreads the error evenly over the scaled channels. These scales
                # minimize its cost.
                own = (target.square().mean(1) / feedback.costs(ATOM)) ** 0.25
                size = (target / own[:, None].clamp_min(_TINY)).square().mean().sqrt()
                own *= size / self.deviation
                wanted = target * (signs[atom] / own.clamp_min(_TINY))[:, None]
                streams = as_streams(hadamard(wanted.T, ATOM).view(-1, ATOM, ATOM)).contiguous()
                codes.append(self.kernels.encode(streams, self.code))
                scales.append(own * signs[atom])
                feedback.commit((hadamard(as_blocks(streams).flatten(0, 1), ATOM) * scales[-1]).T)
        return torch.stack(codes), torch.stack(scales)
