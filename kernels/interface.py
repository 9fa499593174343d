"""The kernel interface: every operation that a model may run, and the types that they take.

`Kernels` has three back ends: `reference/` (plain torch), `cpu/` (C++) and `gpu/` (Triton).

Kernels write into buffers that they are given, and read whatever varies between steps from buffers,
so any sequence of them can be captured once and replayed.

Terms:
- A row is one running request's index in the per-request state on the device (`Rows`, `Tables`).
- An entry is one request's run of consecutive tokens in a step's batch.
- A pick is a token of the batch whose logits are computed, so that the next token is sampled.
- A slot is one token's place in the KV cache.

Shapes use T for a step's tokens, S for its entries and N for its picks. Indices are int32.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.kernels.compressed import Compressor, Entries
from tailrace.kernels.encoder import Bidirectional, Pooling
from tailrace.kernels.low_rank import Factors, TokenAdapters, UpdateTable
from tailrace.kernels.qsrt import QsrtWeights
from tailrace.kernels.quantized import Quantized
from tailrace.kernels.recurrent import Convolution, DeltaRule, StateSpace
from tailrace.kernels.streams import Connection
from tailrace.kernels.trellis import CodedWeights
from tailrace.kernels.weights import Weight

BLOCK_SIZE = 32
"""Tokens in one block of the KV cache."""
PADDING_ROW = 0
"""The row that padding entries use. It stays at position 0, and its only KV block is block 0."""
LAST_TOKEN = -1
"""A placeholder input for the row's latest sampled token, which the host may not have read yet."""
NO_TOKEN = -1
"""The token that is sampled from logits with no finite maximum."""

PENALIZED, BIASED = 1, 2
"""The bits of `Rows.adjustments`: the row has penalties, and the row has a logit bias."""

Values = Sequence[float] | NDArray[Any]
Size = Literal[
    "head_dim",
    "kv_lora_rank",
    "kv_lora_rank + qk_rope_head_dim",
    "index_head_dim",
    "experts",
    "convolution taps",
    "recurrent key or state size",
    "head_dim of compressed attention",
    "hc_mult",
]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"]
CacheDtype = Literal["auto", "int8", "fp8"]
"""How keys and values are stored: in 16 bits, or in 8 as `scaled_cache.py` describes."""
Gate = Literal["identity", "sigmoid", "silu", "gelu_tanh"]
SIGMOID_TERMS = {"silu": (1.0, 0.0), "gelu_tanh": (1.5957691216, 1.5957691216 * 0.044715)}
"""Each of these is x * sigmoid(x * (linear + cubic * x**2)), with these two terms."""


class CaptureError(RuntimeError):
    """Something happened inside a captured region that a replay would not repeat."""


class UnusableGpuError(RuntimeError):
    """The GPU, its driver or a package that it needs is missing or too old."""


@dataclass(frozen=True, slots=True)
class Norm:
    """The parameters of one RMS norm or layer norm."""

    weight: Tensor  # [width]
    eps: float
    bias: Tensor | None = None  # [width]
    centered: bool = False  # Layer norm rather than RMS norm.
    # Multiplies the sublayer's output before it is added to the residual.
    delta_scale: float = 1.0
    residual_scale: float = 1.0  # Multiplies the residual after that addition.
    normalizes: bool = True  # If false, the output is just the residual times `weight`.


@dataclass(frozen=True, slots=True)
class Heads:
    """The parameters of one layer's attention, apart from its projections."""

    count: int  # Query heads. The number of KV heads comes from the cache's shape.
    scale: float
    window: int | None = None  # Sliding window: the keys that a query sees, its own included.
    # [positions, rotated]: cosines, then sines, for the first dimensions of each half of a head
    rope: Tensor | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None  # The three norms have the same epsilon.
    # [count] float32: a score for each head that joins the softmax, with a value of zero
    sinks: Tensor | None = None
    soft_cap: float | None = None  # A key's score becomes soft_cap * tanh(score / soft_cap).
    # The cache is an earlier layer's. `qkv` holds only queries, and `store_kv` stores nothing.
    shares_cache: bool = False


@dataclass(frozen=True, slots=True)
class Latents:
    """One layer's cache for multi-head latent attention (MLA), which all heads share.

    A key is both parts together, and a value is `plain` alone. Each part comes from
    `allocate_slots`.
    """

    plain: Tensor  # [slots, rank]
    rotary: Tensor  # [slots, rotary_dim]


@dataclass(frozen=True, slots=True)
class Routing:
    """How an MoE router turns a token's logits into its chosen experts and their weights."""

    sigmoid: bool = False  # An expert's score is its logit's sigmoid, rather than the softmax.
    normalized: bool = True  # The chosen scores are divided by their sum.
    scale: float = 1.0
    bias: Tensor | None = None  # [experts] float32: biases the choice, but not the weights
    # Experts are divided into equal groups. A group's score is the sum of its two best biased
    # scores, and experts are chosen only from the best `kept_groups` groups.
    groups: int = 1
    kept_groups: int = 1
    gains: Tensor | None = None  # [experts] float32: multiplies a chosen expert's final weight
    sqrt_softplus: bool = False  # An expert's score is sqrt(softplus(logit)), not the softmax.
    # [vocab, active] int32: the experts of each token id, in place of a choice by score
    table: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Clamp:
    """A clamped SwiGLU: g * sigmoid(alpha * g) * (u + shift).

    The gate g is at most `limit`, and the up projection u is within ±`limit`.
    """

    limit: float
    alpha: float = 1.0
    shift: float = 0.0


@dataclass(frozen=True, slots=True)
class ExpertShape:
    """The sizes and the activation of one layer's experts."""

    count: int
    active: int  # Experts that each token is routed to.
    hidden: int
    intermediate: int
    activation: Activation
    gated: bool = True  # Otherwise an expert has an up projection and no gate.
    clamp: Clamp | None = None  # Takes the activation's place.


@dataclass(frozen=True, slots=True)
class CodedCall:
    """The arguments of `mix_coded`: each token's experts, and the precision of activations."""

    a8: bool  # Whether activations are quantized to int8, in groups of 32, or 128 for QSRT.
    choices: Tensor | None = None  # As for `mix`. Without them, there is one expert, in our code.
    weights: Tensor | None = None
    add: bool = False
    # As in `Batch`. If it is given, only some tokens' outputs are written: those of prompt tokens
    # without `a8`, and those of the other tokens with `a8`.
    in_prompt: Tensor | None = None


@dataclass(frozen=True, slots=True)
class CacheShape:
    """The sizes that determine the layout of one layer's keys and values."""

    kv_heads: int
    head_dim: int
    dtype: CacheDtype = "auto"


@dataclass(frozen=True, slots=True)
class Rows:
    """The state of every running request on the device, indexed by row."""

    lengths: Tensor  # [rows]: tokens in the cache
    last_tokens: Tensor  # [rows]
    block_table: Tensor  # [rows, blocks per request]
    temperatures: Tensor  # [rows] float32; 0 is greedy
    top_ks: Tensor  # [rows]; 0 is off
    top_ps: Tensor  # [rows] float32
    min_ps: Tensor  # [rows] float32
    streams: Tensor  # [rows] int64: the key of the sampling noise
    adjustments: Tensor  # [rows]: PENALIZED and BIASED bits, which enable counts and biases
    penalties: Tensor  # [rows, 3] float32: repetition, frequency, presence
    masked_until: Tensor  # [rows]: the mask applies to picks at positions below this one


@dataclass(frozen=True, slots=True)
class Tables:
    """Sampling state for each row and token id. It is garbage unless `Rows` enables it."""

    counts: Tensor  # [rows, vocab]: 2 per occurrence in the reply, plus 1 if in the prompt
    biases: Tensor  # [rows, vocab] float32
    # Bit t % 32 of word t // 32 allows token t. A pick uses masks[depth * rows + row], with its
    # depth from `Batch.depths`.
    masks: Tensor  # [depths * rows, vocab / 32]


class Chunk(NamedTuple):
    """An entry's prompt tokens, as the host knows them."""

    first: int  # In the batch.
    tokens: int
    position: int  # Of the first.


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens.

    The host fills `entry_rows`, `starts`, `tokens` and `picks`. `prepare` then fills `rows`,
    `positions` and `slots` on the device.
    """

    entry_rows: Tensor  # [S]: each entry's row
    starts: Tensor  # [S + 1]: entry i owns tokens starts[i] to starts[i + 1], perhaps none
    tokens: Tensor  # [T]
    picks: Tensor  # [N]: indices into `tokens`, of those whose next token is sampled
    rows: Tensor  # [T]: each token's row
    positions: Tensor  # [T]
    slots: Tensor  # [T]: block * BLOCK_SIZE + offset
    state: Rows
    tables: Tables
    # [N], only in speculative decoding, where samples are tentative: the number of draft tokens up
    # to and including each pick. The host fills it.
    depths: Tensor | None = None
    lead: int = 0  # Added to each pick's position when its sampling noise is generated.
    # [T]: 1 for prompt tokens, else 0. It is set only if the step has prompt tokens and the model
    # is a package that computes them at another precision.
    in_prompt: Tensor | None = None
    # [tables, rows, blocks per request], if layers differ in which blocks they keep. The first is
    # `state.block_table`, and `slots` are always in that one.
    block_tables: Tensor | None = None
    # [T]: the row of `Heads.rope` for each token, where images make it differ from the position
    rope_rows: Tensor | None = None
    # [T]: the last position that each token attends to, if some see later tokens of their image.
    # It is from the token's own position to its entry's last, and never decreases in an entry.
    horizons: Tensor | None = None
    # The chunks that are long enough for `expanded.py`, in order. No captured kernel may use them.
    chunks: tuple[Chunk, ...] = ()

    def in_table(self, index: int) -> "Batch":
        """The batch as a layer sees it whose blocks are listed in another table."""
        if not index:
            return self
        assert self.block_tables is not None
        return replace(self, state=replace(self.state, block_table=self.block_tables[index]))


class Graph(Protocol):
    """A captured sequence of kernel launches: a CUDA graph on a GPU, or a tape on a CPU."""

    @property
    def nodes(self) -> Mapping[str, int]:
        """The graph's nodes, counted by the names that the device reports."""

    def replay(self) -> None: ...


Matrix = TypeVar("Matrix")
"""A weight matrix and its bias, in the back end's own layout."""
Cache = TypeVar("Cache")
"""One layer of the KV cache, in the back end's own layout."""


class Kernels(Protocol[Matrix, Cache]):
    """One back end: weight packing, cache allocation, graph capture and the kernels themselves."""

    name: str
    device: torch.device
    dtype: torch.dtype  # The activations' type. The residual and the logits are always float32.
    cache_type: torch.dtype  # The 16-bit type of cached vectors.
    asynchronous: bool  # Whether calls only queue their work, and return before it has run.
    int8_bytes: float  # Bytes per int8 weight, including the overhead of its scales.

    @property
    def size_limits(self) -> Mapping[Size, int]:
        """The largest value that this back end supports, for each model size that it limits."""

    def sibling(self) -> Self:
        """A back end for another model, on the same threads or queue. The two must take turns."""

    def pack(
        self, weight: Weight, bias: Tensor | None, *, int8: bool, damping: Tensor | None = None
    ) -> Matrix:
        """Packs an [outputs, inputs] matrix. A plain one keeps its precision unless `int8` is set.

        A quantized one keeps its codes and factors, whatever `int8` and `damping` say. A back end
        may round the activations that it multiplies by integer or table codes.

        `damping` [inputs] is below 1 for input channels that are known to be large. With int8,
        those inputs are multiplied by it and their weights divided by it. The exact product is
        unchanged, but those weights are stored more precisely.
        """

    def pack_heads(self, weight: Tensor | Sequence[Quantized], *, int8: bool) -> Any:
        """Packs [heads, outputs, inputs], one matrix for each head, for `linear_heads`.

        Quantized matrices have one layout, and keep their codes as in `pack`.
        """

    def pack_experts(
        self,
        shape: ExpertShape,
        weights: Iterable[tuple[Tensor | Quantized, Tensor | Quantized]],
        *,
        int8: bool,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> Any:
        """Packs a layer's experts for `mix`, reading one at a time.

        Each of the two projections has one format in all experts, though `order` may differ.
        Each expert is a pair: its gate and up projections [2 * intermediate, hidden], the gate
        first, and its down projection [hidden, intermediate]. Without a gate, the first has half as
        many rows. `biases` has the two matrices' biases, each as [experts, outputs].
        """

    def pack_coded(self, shape: ExpertShape, weights: CodedWeights | QsrtWeights) -> Any:
        """Packs trellis-coded experts for `mix_coded`, without decoding them."""

    def pack_factors(self, updates: Sequence[Factors]) -> list[Factors]:
        """Packs all of one adapter's updates, for `UpdateTable.put`."""

    def cache_bytes(self, shape: CacheShape) -> int:
        """The bytes that one layer's keys and values take in a block."""

    def block_bytes(self, contents: int) -> int:
        """The size of a block that holds so many bytes, with this back end's padding."""

    def allocate_blocks(self, blocks: int, size: int) -> Tensor:
        """Zeroed bytes, [blocks, size]. On a CPU, they become resident only as they are used."""

    def cache_in(self, memory: Tensor, offset: int, shape: CacheShape) -> Cache:
        """One layer's cache, `offset` bytes into each of the blocks from `allocate_blocks`.

        Layers with different block tables overlap there, and so do saved recurrent states. So a
        slot that its request has not written may hold any bits, NaN included.
        """

    def copy_blocks(self, memory: Tensor, blocks: Tensor, flat: Tensor, to_blocks: bool) -> None:
        """memory[blocks[i]] = flat[i], or the reverse. Both are bytes, [any, size]."""

    def allocate_slots(self, blocks: int, width: int) -> Tensor:
        """A zeroed cache of one 16-bit vector for each token, [blocks * BLOCK_SIZE, width]."""

    def reserve(self, tokens: int, picks: int, vocab: int, indexed: int = 0) -> None:
        """Allocates all scratch, for the matrices packed so far and steps of up to this size.

        `indexed` is the longest context that `index` or `index_entries` will search, in tokens.
        """

    def freeze(self) -> None:
        """Ends the warm-up. After this, a kernel that needs compiling raises CaptureError."""

    def synchronize(self) -> None:
        """Waits for all queued work. Never part of a step."""

    def upload(self, buffer: Tensor, start: int, values: Values) -> None:
        """Writes host values into a flat buffer, in order with the kernels."""

    def download(self, buffer: Tensor) -> Callable[[], list[Any]]:
        """Starts copying a buffer to the host, in order with the kernels.

        The returned function waits for the values that the buffer has at this point.
        """

    def timed(self, work: Callable[[], None]) -> Callable[[], float]:
        """Launches `work`. The returned function waits for its time on the device, in seconds."""

    def profile(self) -> None:
        """Turns on per-kernel timing. Asynchronous back ends can't time kernels inside a graph."""

    def laps(self) -> Callable[[], list[tuple[str, float]]]:
        """Returns a function that waits for (name, seconds) of each kernel since the last call."""

    def capture(self, region: Callable[[], None]) -> Graph:
        """Records the kernels that `region` launches, without running them."""

    def prepare(self, batch: Batch) -> None:
        """Fills the batch's rows, positions and slots, and advances the rows' lengths.

        It also replaces each LAST_TOKEN with the row's latest sample.
        """

    def embed(self, out: Tensor, table: Matrix, ids: Tensor) -> None:
        """out[t] = table[ids[t]]"""

    def norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        """residual = (residual + delta_scale * delta) * residual_scale; out = norm(residual)

        Without `delta`, `residual` is left as it is. It may then have the type of activations, and
        may be `out` itself. `out` may be float32.
        """

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        """out = x @ weight.T + bias"""

    def linear_heads(self, out: Tensor, x: Tensor, matrices: Any) -> None:
        """out[t, head] = x[t, head] @ weight[head].T, where both are [T, heads * width]."""

    def adapt(self, out: Tensor, x: Tensor, table: UpdateTable, tokens: TokenAdapters) -> None:
        """Adds to out[t] the updates of its token's adapter. It leaves a row with none as it is."""

    def route(
        self,
        choices: Tensor,
        weights: Tensor,
        logits: Tensor,
        rule: Routing,
        ids: Tensor | None = None,
    ) -> None:
        """Fills choices and float32 weights, both [T, active], from float32 logits [T, experts].

        The best expert comes first, and ties go to the lowest group and expert. A token's choices
        are distinct experts for any logits, NaN included. With `rule.table`, they are instead
        table[ids[t]], which may repeat an expert. An id outside the table is clamped into it.
        """

    def mix(
        self, out: Tensor, x: Tensor, experts: Any, choices: Tensor, weights: Tensor, add: bool
    ) -> None:
        """The MoE MLP: out[t] = the sum of weights[t, i] * expert[choices[t, i]](x[t]).

        Terms are summed in order of i. With `add`, the sum starts from what `out` holds. A choice
        may be the number of experts, with a weight of zero. It stands for another rank's expert,
        and costs nothing.
        """

    def mix_coded(self, out: Tensor, x: Tensor, experts: Any, call: CodedCall) -> None:
        """Like `mix`, for trellis-coded experts. Weights are decoded during the product."""

    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor) -> None:
        """Applies RoPE in place to every head of x [T, heads * dim]. `rope` is [positions, dim].

        `x` may be a column slice of a wider buffer.
        """

    def scatter(self, cache: Tensor, x: Tensor, slots: Tensor) -> None:
        """cache[slots[t]] = x[t], clamped to finite values. `cache` is from `allocate_slots`."""

    def index(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Tensor, batch: Batch
    ) -> None:
        """The sparse-attention indexer: lists each token's top-k positions in out [T, most].

        The candidates are the positions up to the token's own, and the chosen ones are listed in
        ascending order. A position's score is the sum over heads of gains[t, head] *
        relu(queries[t, head] . key), with queries [T, heads * dim], float32 gains [T, heads] and
        the cache `keys` [slots, dim]. Ties go to the lowest position. Only the first min(position +
        1, most) elements are written, and whatever the scores, they are positions that the token
        may see.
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
        """Causal latent attention over the whole context, or the positions chosen by `index`.

        `plain` [T, heads * rank] and `rotary` [T, heads * rotary_dim] are the queries' two parts,
        and `out` is [T, heads * rank].
        """

    def expands(self, keys: object) -> bool:
        """Whether the latent layer with these matrices may use `expanded.py` for long chunks."""

    def rotate_tail(
        self, x: Tensor, dim: int, rope: Tensor, positions: Tensor, inverse: bool
    ) -> None:
        """Applies RoPE in place to the end of every head of x [T, heads * dim], or undoes it.

        `rope` is [positions, rotated]: cosines, then sines. Neighbouring dimensions are a pair.
        """

    def store_recent(self, ring: Tensor, x: Tensor, batch: Batch) -> None:
        """Writes x [T, width] into the rows' rings. `compressed.py` has the rules.

        It skips a token whose position is below its row's length minus the ring's size.
        """

    def load_recent(self, out: Tensor, ring: Tensor, batch: Batch) -> None:
        """out[t] = ring[rows[t], positions[t] % size]"""

    def compress(
        self,
        cache: Entries | None,
        x: Tensor,
        state: Tensor,
        rule: Compressor,
        batch: Batch,
        keep: bool,
    ) -> None:
        """Pools float32 x [T, 2 * span], and writes the entry of each group that ends in the step.

        It is a recurrent kernel, by the rules of `recurrent.py`, with `cache` as its output.
        """

    def index_entries(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Entries, batch: Batch
    ) -> None:
        """Like `index`, but chooses among the entries that each token sees, which may be none."""

    def attend_compressed(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        ring: Tensor,
        cache: Entries | None,
        chosen: Tensor | None,
        heads: Heads,
        batch: Batch,
    ) -> None:
        """One softmax over a token's window, its entries and a sink. Each key is its own value.

        `out` and `queries` are [T, heads * width]. The window's keys come from `keys` [T, width],
        rounded as `store_recent` will round them, if their tokens are in the step, and otherwise
        from the ring. The entries are all that the token sees, or those in `chosen`, from
        `index_entries`. Of `heads`, it takes the count, scale, window and sinks.
        """

    def read_streams(
        self, out: Tensor, gates: Tensor | None, streams: Tensor, rule: Connection
    ) -> None:
        """out[t] = the sum of pre[i] * stream i, as float32 [T, hidden]. See `streams.py`.

        Float32 `gates` [T, n + n * n] gets post and then comb, unless the connection only reads.
        """

    def write_streams(self, streams: Tensor, delta: Tensor, gates: Tensor) -> None:
        """In place, stream j = post[j] * delta + the sum of comb[i, j] * stream i."""

    def store_kv(self, qkv: Tensor, cache: Cache, heads: Heads, batch: Batch) -> None:
        """Normalizes queries and keys and applies RoPE, in place, then caches keys and values.

        It finds each token's slot from `batch.state.block_table`, not from `batch.slots`.
        For an int8 cache, it also spreads the outliers of queries and keys: see `scaled_cache.py`.
        """

    def attend(self, out: Tensor, qkv: Tensor, cache: Cache, heads: Heads, batch: Batch) -> None:
        """Causal attention of the queries in `qkv`. Every key and value comes from the cache.

        No block that lies wholly behind a query's window affects its output. `batch.horizons`
        extends what a query sees ahead, and leaves the start of its window where it is.
        """

    def attend_bidirectional(
        self, out: Tensor, qkv: Tensor, rule: Bidirectional, starts: Tensor, longest: int
    ) -> None:
        """Attention within each input, where input i owns tokens starts[i] to starts[i + 1].

        `qkv` has all heads' queries, then keys, then values. No input is empty, or longer than
        `longest`, which sizes the launch and changes no result.
        """

    def pool(self, out: Tensor, x: Tensor, bounds: Tensor, kind: Pooling) -> None:
        """Float32 out[i] = the mean or maximum of the rows bounds[i, 0] to bounds[i, 1] of x.

        `x` may be float32. No range is empty.
        """

    def activate(
        self, out: Tensor, x: Tensor, kind: Activation, clamp: Clamp | None = None
    ) -> None:
        """out = kind(x), or kind(first half) * second half if `x` is twice as wide.

        A `clamp` takes the place of `kind`, and needs both halves. `out` may be `x` itself.
        """

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, kind: Gate) -> None:
        """out = x * kind(gates), where `gates` is [T, width], [T, 1] or [1, width].

        All three may be column slices of wider buffers, `out` may be `x` itself, and `gates` may be
        float32.
        """

    def add(self, out: Tensor, x: Tensor, y: Tensor | None) -> None:
        """out = x + y, or a copy of `x`. Slices and overlap are allowed as for `gate`.

        Any of the three may be float32.
        """

    def clip(self, out: Tensor, x: Tensor, low: float, high: float) -> None:
        """out = x, clamped from `low` to `high`. Slices and overlap are allowed as for `gate`."""

    def cap(self, logits: Tensor, limit: float) -> None:
        """logits = limit * tanh(logits / limit)"""

    def convolve(
        self,
        out: Tensor | None,
        x: Tensor,
        state: Tensor,
        conv: Convolution,
        batch: Batch,
        keep: bool,
    ) -> None:
        """Convolves x [T, channels] into a separate `out`. `recurrent.py` has the rules."""

    def delta_rule(
        self,
        out: Tensor | None,
        qkv: Tensor,
        gates: Tensor,
        state: Tensor,
        rule: DeltaRule,
        batch: Batch,
        keep: bool,
    ) -> None:
        """`qkv` has all heads' queries, then keys, then values. Float32 `gates` has b, then a."""

    def scan(
        self,
        out: Tensor | None,
        xbc: Tensor,
        steps: Tensor,
        state: Tensor,
        space: StateSpace,
        batch: Batch,
        keep: bool,
    ) -> None:
        """`xbc` has all heads' x, then all groups' B, then C. Float32 `steps` has the dt."""

    def select(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        """out[i] = x[indices[i]], where `x` may be a cache from `allocate_slots`."""

    def sample(self, out: Tensor, logits: Tensor, vocab: int, batch: Batch, greedy: bool) -> None:
        """Samples from logits[:, :vocab] into `out`, and updates the rows' last tokens and counts.

        Penalties, biases and the mask adjust a copy of the logits. Then top-k applies, then top-p
        over what is left, then min-p; each keeps all ties. `greedy` promises that every row has
        temperature 0.

        With `batch.depths`, a row may have several picks. Each pick counts the drafts up to it as
        part of the reply, and uses the mask for its depth. Only `out` is written; `accept` updates
        the rows later.
        """

    def accept(self, samples: Tensor, batch: Batch) -> None:
        """Verifies drafts against the samples [T] of a batch in which every token was a pick.

        An entry keeps its samples up to and including the first that differs from its next input
        token. Kept samples update the row as `sample` would, and the rejected drafts are subtracted
        from the row's length.
        """

    def rank(self, out: Tensor, logits: Tensor, vocab: int, targets: Tensor, tops: Tensor) -> None:
        """Computes logprobs over whole rows of logits, and ranks among the ids below `vocab`.

        out[i] holds the logprob of targets[i] and its rank from 1, then (id, logprob) for the
        tops[i] likeliest ids, with ties in order of id. A row with negative tops[i] is skipped. If
        too few logits are finite, the remaining pairs hold arbitrary valid ids.
        """
