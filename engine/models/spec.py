"""A model's shape and tensor names, in the terms that the decoder needs."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from tailrace.engine.models.rope import Rope
from tailrace.kernels.interface import Activation, CacheShape, ExpertShape, Routing, Size


@dataclass(frozen=True, slots=True)
class Names:
    """Module names in the checkpoint. Those from `attention_norm` on are within a layer."""

    prefix: str  # Precedes every name but the head's. A bare decoder's checkpoint lacks it.
    embedding: str
    final_norm: str
    layers: str
    attention_norm: str
    qkv: tuple[str, ...]  # Joined along their outputs.
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # Also joined: the gate projection, if any, then the up projection.
    mlp_out: str
    query_key_norms: tuple[str, str] | None = None
    positions: str | None = None
    transposed: bool = False  # Layer matrices are stored as [inputs, outputs].
    head: str = "lm_head"


@dataclass(frozen=True, slots=True)
class ExpertNames:
    """Module names of a mixture of experts, within a layer.

    `{}` stands for an expert's number. Without it, one tensor holds all the experts.
    """

    router: str = "mlp.gate"
    expand: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    reduce: str = "mlp.experts.{}.down_proj"
    # transformers has other names in memory, and can save those. Its module of experts holds two
    # tensors for them all, `gate_up_proj` and `down_proj`.
    fused_router: str = "mlp.gate"
    fused: str = "mlp.experts"


@dataclass(frozen=True, slots=True)
class MixtureSpec:
    """The names, sizes and routing of a model's mixture-of-experts layers."""

    names: ExpertNames
    shape: ExpertShape
    routing: Routing  # With sigmoid scores, the loader fills in the checkpoint's correction bias.
    shared: int = 0  # The intermediate size of the expert that every token takes.


@dataclass(frozen=True, slots=True)
class IndexerSpec:
    """The sizes of the indexer that selects positions for sparse attention."""

    heads: int
    head_dim: int
    most: int  # The top-k: how many positions a query attends to.
    interleaved: bool


@dataclass(frozen=True, slots=True)
class LatentSpec:
    """DeepSeek's multi-head latent attention (arXiv 2405.04434).

    The model's `head_dim` is that of the values. `plain_dim` is the part of a query or key that
    RoPE does not rotate.
    """

    rank: int
    query_rank: int | None
    plain_dim: int
    rotary_dim: int
    interleaved: bool  # Dimensions rotate in neighbouring pairs, rather than across halves.
    indexer: IndexerSpec | None = None


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """The settings that may differ from layer to layer. `scale` multiplies attention scores."""

    scale: float
    window: int | None = None
    sparse: bool = False  # The layer's MLP is a mixture of experts.
    # The layer has an indexer. Otherwise it reuses an earlier layer's, if any.
    indexes: bool = False


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """A model's architecture, in terms that are the same for every family."""

    names: Names
    vocab: int
    context: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    activation: Activation
    norm_eps: float
    tied_head: bool
    rope: Rope | None = None
    layer_norm: bool = False  # Centred and with a bias, where the default is RMS norm.
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    mixture: MixtureSpec | None = None
    latent: LatentSpec | None = None
    embedding_scale: float = 1.0
    delta_scale: float = 1.0  # Scales what each attention and MLP adds to the residual.
    logit_scale: float = 1.0
    predicts: bool = False  # A multi-token-prediction layer may follow the last one.
    transceiver: Literal["nixl"] | None = None  # The family's preferred way to transfer KV blocks.

    @property
    def predictor(self) -> Self:
        """The multi-token-prediction layer, as a model of its own."""
        layer = replace(self.layers[-1], sparse=True, indexes=self.indexer is not None)
        return replace(self, layers=(layer,))

    @property
    def indexer(self) -> IndexerSpec | None:
        return self.latent.indexer if self.latent else None

    @property
    def sizes(self) -> dict[Size, int]:
        sizes: dict[Size, int] = {"experts": self.mixture.shape.count if self.mixture else 0}
        if (latent := self.latent) is None:
            return sizes | {"head_dim": self.head_dim}
        return sizes | {
            "kv_lora_rank": latent.rank,
            "kv_lora_rank + qk_rope_head_dim": latent.rank + latent.rotary_dim,
            "index_head_dim": latent.indexer.head_dim if latent.indexer else 0,
        }

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(len(self.layers), self.kv_heads, self.head_dim)

    @property
    def latent_widths(self) -> list[int]:
        """The width of each vector that latent attention caches for a token, in layer order."""
        widths = []
        for layer in self.layers if self.latent else ():
            assert self.latent
            widths += [self.latent.rank, self.latent.rotary_dim]
            if self.indexer and layer.indexes:
                widths.append(self.indexer.head_dim)
        return widths

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def mlp_in_width(self) -> int:
        return self.intermediate * len(self.names.mlp_in)

    @property
    def matrix_parameters(self) -> int:
        tables = self.vocab * (1 if self.tied_head else 2)
        if self.names.positions:
            tables += self.context
        return self.hidden * tables + self.layer_parameters

    @property
    def layer_parameters(self) -> int:
        return sum(self._in_attention(layer) + self._in_mlp(layer) for layer in self.layers)

    def _in_attention(self, layer: LayerSpec) -> int:
        out, latent = self.hidden * self.heads * self.head_dim, self.latent
        if latent is None:
            return out + self.hidden * self.qkv_width
        source = latent.query_rank or self.hidden
        count = out + self.hidden * (latent.rank + latent.rotary_dim + (latent.query_rank or 0))
        count += self.heads * source * (latent.plain_dim + latent.rotary_dim)
        count += self.heads * latent.rank * (latent.plain_dim + self.head_dim)
        if (indexer := latent.indexer) and layer.indexes:
            count += indexer.heads * indexer.head_dim * source
            count += (indexer.heads + indexer.head_dim) * self.hidden
        return count

    def _in_mlp(self, layer: LayerSpec) -> int:
        if not (self.mixture and layer.sparse):
            return self.hidden * (self.mlp_in_width + self.intermediate)
        shape = self.mixture.shape
        return self.hidden * (shape.count * (3 * shape.intermediate + 1) + 3 * self.mixture.shared)
