"""A model's shape and tensor names, in the terms that the decoder needs."""

from dataclasses import dataclass

from tailrace.engine.models.rope import Rope
from tailrace.kernels.interface import Activation, CacheShape


@dataclass(frozen=True, slots=True)
class Names:
    """Module names in the checkpoint. Those from `attention_norm` on are within a layer."""

    prefix: str  # Before all but the head; checkpoints saved from the bare decoder lack it.
    embedding: str
    final_norm: str
    layers: str
    attention_norm: str
    qkv: tuple[str, ...]  # Joined along their outputs.
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # Likewise: the gate, if there is one, then the rest.
    mlp_out: str
    query_key_norms: tuple[str, str] | None = None
    positions: str | None = None
    transposed: bool = False  # Layer matrices are stored as [inputs, outputs].
    head: str = "lm_head"


@dataclass(frozen=True, slots=True)
class LayerSpec:
    scale: float
    window: int | None = None


@dataclass(frozen=True, slots=True)
class ModelSpec:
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

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(len(self.layers), self.kv_heads, self.head_dim)

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def mlp_in_width(self) -> int:
        return self.intermediate * len(self.names.mlp_in)

    @property
    def matrix_parameters(self) -> int:
        layer = self.qkv_width + self.heads * self.head_dim + self.mlp_in_width + self.intermediate
        tables = self.vocab * (1 if self.tied_head else 2)
        if self.names.positions:
            tables += self.context
        return self.hidden * (len(self.layers) * layer + tables)
