"""What a model may ask of a device.

Kernels write into buffers that they are given and read whatever varies between steps from buffers,
so any sequence of them can be captured once and replayed. Shapes use T for a step's tokens, S for
its entries (one per request) and N for the tokens it samples. Indices are int32.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.kernels.trellis import CodedWeights

BLOCK_SIZE = 32
"""Tokens in one block of the KV cache."""
PADDING_ROW = 0
"""The row of padding entries. It stays at position 0, and its one block is block 0."""
LAST_TOKEN = -1
"""An input token that stands for the row's latest sample, which the host may not have seen yet."""
NO_TOKEN = -1
"""The sample from logits with no finite maximum."""

PENALIZED, BIASED = 1, 2
"""The bits of a row's `adjustments`."""

Values = Sequence[float] | NDArray[Any]
Size = Literal[
    "head_dim", "kv_lora_rank", "kv_lora_rank + qk_rope_head_dim", "index_head_dim", "experts"
]
Activation = Literal["silu", "gelu_tanh"]
SIGMOID_TERMS = {"silu": (1.0, 0.0), "gelu_tanh": (1.5957691216, 1.5957691216 * 0.044715)}
"""Each activation is x * sigmoid(x * (linear + cubic * x**2)), with these two terms."""


class CaptureError(RuntimeError):
    """Something happened inside a captured region that a replay would not repeat."""


class UnusableGpuError(RuntimeError):
    """The GPU, its driver or a package that it needs is missing or too old."""


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor  # [width]
    eps: float
    bias: Tensor | None = None  # [width]
    centered: bool = False  # Layer norm rather than RMS norm.
    delta_scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Heads:
    """One layer's attention, apart from its projections."""

    count: int  # Query heads; the cache knows the KV heads.
    scale: float
    window: int | None = None  # Keys that a query sees, its own included.
    rope: Tensor | None = None  # [positions, head_dim]: cosines, then sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True, slots=True)
class Latents:
    """One layer's compressed cache, which all heads share. A key is both parts, a value the first.

    Each part comes from `allocate_slots`.
    """

    plain: Tensor  # [slots, rank]
    rotary: Tensor  # [slots, rotary_dim]


@dataclass(frozen=True, slots=True)
class Routing:
    """How a token's logits over the experts become its choices and their weights."""

    sigmoid: bool = False  # An expert's score is its logit's sigmoid, rather than the softmax.
    normalized: bool = True  # The chosen scores are divided by their sum.
    scale: float = 1.0
    bias: Tensor | None = None  # [experts] float32: added to scores, but only to choose
    groups: int = 1  # Equal runs of experts. Each is worth its two best biased scores.
    kept_groups: int = 1


@dataclass(frozen=True, slots=True)
class ExpertShape:
    count: int
    active: int  # For each token.
    hidden: int
    intermediate: int
    activation: Activation


@dataclass(frozen=True, slots=True)
class CodedCall:
    """Which tokens take which of a layer's trellis-coded experts, and by which path."""

    a8: bool  # Activations are quantized to int8, in groups of 32.
    choices: Tensor | None = None  # As for `mix`. Without them, there is just one expert.
    weights: Tensor | None = None
    add: bool = False
    # As in `Batch`. With it, only some tokens are written: the prompts', or with `a8` the others.
    in_prompt: Tensor | None = None


@dataclass(frozen=True, slots=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class Rows:
    """Each request's state on the device, by its row."""

    lengths: Tensor  # [rows]: tokens in the cache
    last_tokens: Tensor  # [rows]
    block_table: Tensor  # [rows, blocks per request]
    temperatures: Tensor  # [rows] float32; 0 is greedy
    top_ks: Tensor  # [rows]; 0 is off
    top_ps: Tensor  # [rows] float32
    min_ps: Tensor  # [rows] float32
    streams: Tensor  # [rows] int64: the key of the sampling noise
    adjustments: Tensor  # [rows]: whether its counts and its biases apply
    penalties: Tensor  # [rows, 3] float32: repetition, frequency, presence
    masked_until: Tensor  # [rows]: its mask applies to the successors of earlier positions


@dataclass(frozen=True, slots=True)
class Tables:
    """State for each row and token id. It is garbage unless `Rows` says that it applies."""

    counts: Tensor  # [rows, vocab]: 2 for each time in the reply, plus 1 if in the prompt
    biases: Tensor  # [rows, vocab] float32
    # Bit t % 32 of word t // 32 allows token t. A pick's is masks[depth * rows + row].
    masks: Tensor  # [depths * rows, vocab / 32]


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens. The host fills the first four fields, and `prepare` the rest."""

    entry_rows: Tensor  # [S]
    starts: Tensor  # [S + 1]: entry i owns tokens starts[i] to starts[i + 1], perhaps none
    tokens: Tensor  # [T]
    picks: Tensor  # [N]: the tokens whose successors are sampled
    rows: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T]: block * BLOCK_SIZE + offset
    state: Rows
    tables: Tables
    # [N], if the samples are tentative: how many of the tokens up to each pick, its own included,
    # are drafts. The host fills it.
    depths: Tensor | None = None
    lead: int = 0  # The noise is that of a position this much later.
    # [T], if a package treats prompts apart and the step has any: 1 for their tokens, else 0.
    in_prompt: Tensor | None = None


class Graph(Protocol):
    @property
    def nodes(self) -> Mapping[str, int]:
        """What it holds, counted by name, as its device reports it."""

    def replay(self) -> None: ...


Matrix = TypeVar("Matrix")
"""A weight matrix and its bias, in the back end's own layout."""
Cache = TypeVar("Cache")
"""One layer of the KV cache, in the back end's own layout."""


class Kernels(Protocol[Matrix, Cache]):
    name: str
    device: torch.device
    dtype: torch.dtype  # Of activations. The residual and the logits are always float32.
    asynchronous: bool  # Calls only queue their work.
    int8_bytes: float  # For each weight, with its share of the scales.

    @property
    def largest(self) -> Mapping[Size, int]:
        """Of a model's sizes, those that have a limit."""

    def pack(
        self, weight: Tensor, bias: Tensor | None, *, int8: bool, damping: Tensor | None = None
    ) -> Matrix:
        """Takes an [outputs, inputs] matrix, and keeps its precision unless `int8`.

        `damping` [inputs] is below 1 for inputs that are known to be large. It changes no product,
        but int8 then stores their weights more finely.
        """

    def pack_heads(self, weight: Tensor, *, int8: bool) -> Any:
        """Takes [heads, outputs, inputs]: a matrix for each head, for `linear_heads`."""

    def pack_experts(
        self, shape: ExpertShape, weights: Iterable[tuple[Tensor, Tensor]], *, int8: bool
    ) -> Any:
        """For `mix`. It takes one expert at a time, and all have one precision.

        Each is [2 * intermediate, hidden], the gate first, and [hidden, intermediate].
        """

    def pack_coded(self, shape: ExpertShape, weights: CodedWeights) -> Any:
        """For `mix_coded`. They stay coded."""

    def block_bytes(self, shape: CacheShape) -> int:
        """The memory of one block across all layers."""

    def allocate_cache(self, shape: CacheShape, blocks: int) -> list[Cache]:
        """A zeroed cache for each layer."""

    def cache_memory(self, caches: Sequence[Cache]) -> list[Tensor]:
        """All that `allocate_cache` gave, as tensors that each divide evenly among the blocks."""

    def allocate_slots(self, blocks: int, width: int) -> Tensor:
        """A zeroed cache of one 16-bit vector for each token, [blocks * BLOCK_SIZE, width]."""

    def reserve(self, tokens: int, picks: int, vocab: int, indexed: int = 0) -> None:
        """Allocates all scratch, for the matrices packed so far and steps of up to this size.

        `indexed` is the longest context that `index` will search.
        """

    def freeze(self) -> None:
        """From here on, a kernel that has yet to be compiled is a CaptureError."""

    def synchronize(self) -> None:
        """Waits for all queued work. Never part of a step."""

    def upload(self, buffer: Tensor, start: int, values: Values) -> None:
        """Writes host values into a flat buffer, in order with the kernels."""

    def download(self, buffer: Tensor) -> Callable[[], list[Any]]:
        """Starts reading a buffer back. The result waits for the values it has at this point."""

    def timed(self, work: Callable[[], None]) -> Callable[[], float]:
        """Launches `work`. The result waits for the seconds that it took on the device."""

    def profile(self) -> None:
        """From here on, times each kernel. An asynchronous back end can't within a graph."""

    def laps(self) -> Callable[[], list[tuple[str, float]]]:
        """The result waits for the name and seconds of each kernel since the last call."""

    def capture(self, region: Callable[[], None]) -> Graph:
        """Records the kernels that `region` launches, without running them."""

    def prepare(self, batch: Batch) -> None:
        """Completes the batch from the rows' state, and advances their lengths."""

    def embed(self, out: Tensor, table: Matrix, ids: Tensor) -> None:
        """out[t] = table[ids[t]]"""

    def norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        """residual += delta_scale * delta; out = norm(residual)

        Without `delta`, `residual` may have the type of activations.
        """

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        """out = x @ weight.T + bias"""

    def linear_heads(self, out: Tensor, x: Tensor, matrices: Any) -> None:
        """out[t, head] = x[t, head] @ weight[head].T, where both are [T, heads * width]."""

    def route(self, choices: Tensor, weights: Tensor, logits: Tensor, rule: Routing) -> None:
        """Fills choices and float32 weights, both [T, active], from float32 logits [T, experts].

        The best comes first, and ties go to the lowest group and expert. Whatever the logits, NaN
        included, a token's choices are distinct experts.
        """

    def mix(
        self, out: Tensor, x: Tensor, experts: Any, choices: Tensor, weights: Tensor, add: bool
    ) -> None:
        """out[t] = the sum of weights[t, i] * expert choices[t, i] of x[t], in order of i.

        With `add`, the sum starts from what `out` holds.
        """

    def mix_coded(self, out: Tensor, x: Tensor, experts: Any, call: CodedCall) -> None:
        """Like `mix`, straight from the code."""

    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor) -> None:
        """Rotates every head of x [T, heads * dim] in place. `rope` is as in `Heads`."""

    def scatter(self, cache: Tensor, x: Tensor, slots: Tensor) -> None:
        """cache[slots[t]] = x[t], made finite. The cache is from `allocate_slots`."""

    def index(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Tensor, batch: Batch
    ) -> None:
        """Lists in out [T, most] the best positions up to each token's own, in rising order.

        A position's score is the sum over heads of gains[t, head] * relu(queries[t, head] . key),
        with queries [T, heads * dim], float32 gains [T, heads] and the cache `keys` [slots, dim].
        Ties go to the lowest. Only the first min(position + 1, most) places are written, and
        whatever the scores, they hold positions that the token may see.
        """

    def attend_latent(
        self,
        out: Tensor,
        plain: Tensor,
        rotary: Tensor,
        cache: Latents,
        scale: float,
        chosen: Tensor | None,
        batch: Batch,
    ) -> None:
        """Causal attention over all of the cache, or over the positions that `index` has chosen.

        `plain` [T, heads * rank] and `rotary` [T, heads * rotary_dim] are the queries' two parts,
        and `out` is [T, heads * rank].
        """

    def store_kv(self, qkv: Tensor, cache: Cache, heads: Heads, batch: Batch) -> None:
        """Norms and rotates queries and keys in place, and caches the keys and values."""

    def attend(self, out: Tensor, qkv: Tensor, cache: Cache, heads: Heads, batch: Batch) -> None:
        """Causal attention of the queries in `qkv`. Every key and value comes from the cache."""

    def activate(self, out: Tensor, x: Tensor, kind: Activation) -> None:
        """out = kind(x), or kind(first half) * second half if `x` is twice as wide."""

    def select(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        """out[i] = x[indices[i]], where `x` may be a cache from `allocate_slots`."""

    def sample(self, out: Tensor, logits: Tensor, vocab: int, batch: Batch, greedy: bool) -> None:
        """Draws from logits[:, :vocab] into `out`, the rows' last tokens and their counts.

        Penalties, biases and the mask adjust a copy of the logits. Then top-k applies, then top-p
        over what is left, then min-p; each keeps all ties. `greedy` promises that every row has
        temperature 0.

        With `batch.depths`, a row may have several picks. Each counts the drafts up to it as part
        of the reply and takes its depth's mask, and only `out` is written.
        """

    def accept(self, samples: Tensor, batch: Batch) -> None:
        """Settles the tentative samples [T] of a batch in which every token was a pick.

        An entry keeps its samples up to the first that differs from its next token, that one
        included. They are counted as `sample` would, and the row's length drops the other drafts.
        """

    def rank(self, out: Tensor, logits: Tensor, vocab: int, targets: Tensor, tops: Tensor) -> None:
        """Log-probabilities under the softmax of whole rows, ranked among the ids below `vocab`.

        out[i] is the log-probability of targets[i] and its rank from 1, then (id, log-probability)
        for the tops[i] likeliest ids, ties in order of id. A row with a negative top is skipped.
        Where too few logits are finite, the other places hold any valid id.
        """
