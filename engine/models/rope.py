"""Rotary position embeddings. transformers supplies each rope type's frequencies."""

import copy
import functools
import math
import threading
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tailrace.engine.errors import StartupError

_ROWS = 1024  # A table is computed in parts, since its float64 form would be gigabytes.
_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")


@dataclass(frozen=True, slots=True, eq=False)
class Rope:
    """A model's rotary frequencies. They never depend on the length of a request."""

    frequencies: Tensor  # [rotated / 2], in radians per position.
    amplitude: float = 1.0  # Multiplies the cosines and sines.
    reach: int = 0  # The context that YaRN's factor implies, which may exceed the config's.
    score_gain: float = 1.0  # Multiplies latent attention's scores: DeepSeek's `mscale_all_dim`.
    short: "Rope | None" = None  # LongRoPE's other frequencies, for contexts up to their `reach`.
    # (beta, period): a query is multiplied by 1 + beta * log(1 + position // period).
    query_growth: tuple[float, int] | None = None

    @property
    def rotated(self) -> int:
        """How many of a head's dimensions turn."""
        return 2 * len(self.frequencies)

    def for_context(self, context: int) -> "Rope":
        """Chooses between LongRoPE's two sets of frequencies, once for the whole server.

        transformers switches when a sequence outgrows the short set. Keys that are already cached
        would then depend on how the prompt was chunked.
        """
        return self.short if self.short and context <= self.short.reach else self

    def order(self, dim: int, interleaved: bool = False) -> Tensor:
        """Permutes a head's dimensions for the kernels, which rotate i with i + dim / 2.

        A checkpoint has its rotated dimensions first. Queries and keys are both permuted as they
        are loaded, so their dot products stay the same.
        """
        rotated = torch.arange(self.rotated)
        halves = rotated.view(-1, 2).T if interleaved else rotated.view(2, -1)
        still = torch.arange(len(rotated), dim).view(2, (dim - len(rotated)) // 2)
        return torch.cat([halves, still], dim=1).flatten()

    def table(self, positions: int, dim: int) -> Tensor:
        """[positions, dim]: cosines, then sines, for dimensions permuted by `order`."""
        self.fill(table := torch.empty(positions, dim), 0, positions)
        return table

    def fill(self, table: Tensor, start: int, end: int) -> None:
        """Writes a table's rows from `start` to `end`."""
        for first in range(start, end, _ROWS):
            part = table[first : min(first + _ROWS, end)]
            part[:] = self.rows(torch.arange(first, first + len(part))[:, None], table.shape[1])

    def rows(self, positions: Tensor, dim: int) -> Tensor:
        """Rows like those of `table`, for `positions` [rows, 1] or [rows, frequencies]."""
        # The angles are float32, as in training. Their sines are float64, so that an entry's bits
        # don't depend on where the table's size puts it in a vector loop.
        rows, angles = torch.zeros(len(positions), 2, dim // 2), positions * self.frequencies
        rows[:, 0] = 1
        turns = torch.stack([angles.double().cos(), angles.double().sin()], 1)
        rows[..., : len(self.frequencies)] = turns * self.amplitude
        return rows.flatten(1)


class RopeTables:
    """Makes the tables by position for one model. Layers with the same rope share them."""

    def __init__(
        self, positions: int, longest: int, device: torch.device, lazy: bool = False
    ) -> None:
        """`longest` chooses between LongRoPE's sets of frequencies.

        If `lazy`, a CPU's later rows of angles take no memory, and are invalid, until `reach`.
        """
        self._positions, self._longest, self._device = positions, longest, device
        self._filled = min(positions, _ROWS) if lazy and device.type == "cpu" else positions
        self.tables: list[Tensor] = []  # All that it has made.
        self._angles: dict[tuple[Rope, int], Tensor] = {}
        self._query_gains = functools.cache(self._new_gains)
        self._lock = threading.Lock()  # Layers may load on several threads.

    def angles(self, rope: Rope, dim: int) -> Tensor:
        with self._lock:
            if (rope, dim) not in self._angles:
                self._angles[rope, dim] = self._new_angles(rope, dim)
            return self._angles[rope, dim]

    def reach(self, positions: int) -> None:
        """Makes the angles of at least this many positions valid."""
        end = min(positions + -positions % _ROWS, self._positions)
        if end > self._filled:
            with self._lock:
                for (rope, _), table in self._angles.items():
                    rope.for_context(self._longest).fill(table, self._filled, end)
                self._filled = end

    def only_table(self) -> Tensor:
        """The angles of a model whose layers all have the same rope."""
        [table] = self._angles.values()
        return table

    def query_gains(self, rope: Rope, dtype: torch.dtype) -> Tensor:
        with self._lock:
            return self._query_gains(rope, dtype)

    def _new_angles(self, rope: Rope, dim: int) -> Tensor:
        table = torch.empty(self._positions, dim)
        rope.for_context(self._longest).fill(table, 0, self._filled)
        self.tables.append(table.to(self._device))
        return self.tables[-1]

    def _new_gains(self, rope: Rope, dtype: torch.dtype) -> Tensor:
        assert rope.query_growth
        beta, period = rope.query_growth
        periods = (torch.arange(self._positions) // period).double()
        self.tables.append((1 + beta * periods.log1p())[:, None].to(self._device, dtype))
        return self.tables[-1]


def plain_rope(theta: float, rotated: int) -> Rope:
    return Rope(1 / theta ** (torch.arange(0, rotated, 2).float() / rotated))


def read_rope(
    config: Any, head_dim: int, partial: bool = False, layer_type: str | None = None
) -> Rope:
    """`partial` is for families that may rotate only the first dimensions of each head.

    `layer_type` is for those that have a rope for each type of layer.
    """
    # transformers has already folded `rope_theta` and `rope_scaling` into `rope_parameters`.
    given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = given.get("rope_type", "default")
    if kind not in _TYPES:
        raise StartupError(f"rope type {kind!r} is not supported; these are: {', '.join(_TYPES)}")
    fraction = given.get("partial_rotary_factor") or 1
    # A proportional rope spans the whole head, and its fraction says how many pairs turn at all.
    spanned = 1 if kind == "proportional" and 0 < fraction <= 1 else fraction
    if spanned != 1 and not partial:
        raise StartupError(f"{config.model_type} takes no partial_rotary_factor other than 1")
    rotated = int(head_dim * spanned)
    if head_dim % 2 or rotated % 2 or not 0 < rotated <= head_dim:
        raise StartupError(f"{rotated} of a head's {head_dim} dimensions can't rotate in pairs")
    if kind == "default":  # Each model class has its own copy of this one.
        return plain_rope(given["rope_theta"], rotated)

    # The initialisers fail on a null in these fields, which some configs have.
    config = copy.deepcopy(config)
    config.head_dim, config.rope_parameters = head_dim, dict(given)
    config.partial_rotary_factor = config.rope_parameters["partial_rotary_factor"] = fraction
    longest, strength = config.max_position_embeddings, given.get("mscale_all_dim")
    trained = given.get("original_max_position_embeddings", longest)
    factor = given.get("factor") or longest / trained

    def at_length(tokens: int) -> Rope:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=tokens)
        gain = 1 + 0.1 * (strength or 0) * math.log(max(factor, 1))
        return Rope(frequencies, amplitude, score_gain=gain**2)

    # Past `longest`, dynamic NTK's frequencies change with every token, so its context ends there.
    rope = at_length(longest)
    if kind == "longrope" and trained < longest:
        return replace(rope, short=replace(at_length(trained), reach=trained))
    return replace(rope, reach=int(factor * trained)) if kind == "yarn" else rope
