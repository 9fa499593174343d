"""Builds a Decoder from a checkpoint, one matrix at a time."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from tailrace.engine.errors import StartupError
from tailrace.engine.models.adapters import Adapters
from tailrace.engine.models.coded import ActivationPaths
from tailrace.engine.models.decoder import Block, Decoder, MtpMerge
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.parallelism import Parallelism
from tailrace.engine.models.rope import RopeTables
from tailrace.engine.models.shard import scaled
from tailrace.engine.models.sources import Coder, Cut, Linear, Tensors
from tailrace.engine.models.spec import BlockSpec, LayerSpec, ModelSpec, Predictor
from tailrace.engine.models.state import SharedWith
from tailrace.engine.models.streams import StreamMerge
from tailrace.engine.models.sublayer import Sublayer
from tailrace.engine.models.temporaries import reuse_on_this_thread
from tailrace.kernels.interface import Kernels, Norm
from tailrace.kernels.streams import Connection
from tailrace.kernels.weights import identical, take_columns


class _Layer(NamedTuple):
    blocks: list[Block]
    scalar: float  # Multiplies the residual afterwards.


class _Outer(NamedTuple):
    embedding: object
    positions: object | None
    prologue: list[Sublayer]
    final_norm: Norm
    head: object
    connection: Connection | None


class _Predictor(NamedTuple):
    merge: MtpMerge | StreamMerge
    layer: _Layer
    final_norm: Norm
    connection: Connection | None


class WeightLoader:
    """Reads the weights of `spec.shard`, and packs them into a Decoder."""

    def __init__(
        self,
        files: Tensors,
        spec: ModelSpec,
        kernels: Kernels[Any, Any],
        weights: str,
        context: int,
        coder: Coder | None = None,
        paths: ActivationPaths | None = None,
        parallel: Parallelism | None = None,
        longest: int | None = None,
        adapters: Adapters | None = None,
        ropes: RopeTables | None = None,
    ) -> None:
        """With a `coder`, MLPs are trellis-coded and run on the activation `paths`.

        `weights` is the value of `--weights`. `longest` is the context that chooses among a rope's
        frequencies. `ropes` takes the place of both, with the tables of a loaded model.
        """
        names = spec.names
        ropes = ropes or RopeTables(context, longest or spec.context, kernels.device)
        found = (at for at in ("", *names.prefixes) if f"{at}{names.embedding}.weight" in files)
        self._files, self._spec, self._kernels = files, spec, kernels
        self._root = Packer(
            files=files,
            kernels=kernels,
            weights=weights,
            at=next(found, names.prefixes[0]),
            shard=spec.shard,
            norms=spec.norms,
            ropes=ropes,
            coder=coder,
            paths=paths or ActivationPaths(),
            parallel=parallel,
            adapters=adapters,
        )
        # When transformers saves Kimi K2.5, it renames the text layers along with the tower's.
        self._layers = self._root.among([names.layers, "blocks"], ".0.input_layernorm.weight")

    @property
    def has_predictor(self) -> bool:
        return self._predicts(len(self._spec.layers))

    def load(self, threads: int = 1) -> Decoder:
        """With several `threads`, that many layers are read and packed at a time."""
        self._check_depth()
        root, spec = self._root, self._spec
        places = map(self._in_layer, range(len(spec.layers)))
        with ThreadPoolExecutor(threads, "tailrace-load", reuse_on_this_thread) as pool:
            # The tables take as long as several layers, so they go first.
            tables = pool.submit(self._outer_weights).result if threads > 1 else self._outer_weights
            layers = list((pool.map if threads > 1 else map)(self._layer, places, spec.layers))
            outer = tables()
        blocks, final_norm = _chained(layers, outer.final_norm)
        return Decoder(
            self._kernels,
            spec,
            outer.embedding,
            outer.positions,
            outer.prologue,
            blocks,
            final_norm,
            outer.head,
            root.paths,
            root.parallel,
            final_connection=outer.connection,
            ropes=root.ropes,
            adapters=root.adapters,
        )

    def load_predictor(self, model: Decoder) -> Decoder:
        """Loads the first multi-token-prediction layer, which shares the embedding and head.

        The layer's slot i takes token i + 1 and the model's hidden state at position i, after the
        final norm or as its streams, and scores token i + 2. transformers numbers that slot i + 1,
        which makes no difference because RoPE depends only on relative positions.
        """
        merge, layer, final_norm, connection = self._predictor(len(self._spec.layers))
        blocks, final_norm = _chained([layer], final_norm)
        changed = replace(
            model, spec=model.spec.predictor, prologue=[], blocks=blocks, adapters=None
        )
        return replace(changed, final_norm=final_norm, merge=merge, final_connection=connection)

    def parts(self) -> dict[str, Callable[[], object]]:
        """Returns a function that loads each part: the tables, each layer and each MTP layer."""
        self._check_depth()
        parts: dict[str, Callable[[], object]] = {"tables": self._outer_weights}
        for index, layer in enumerate(self._spec.layers):
            parts[f"layer-{index}"] = partial(self._layer, self._in_layer(index), layer)
        while self._predicts(index := len(parts) - 1):
            parts[f"layer-{index}"] = partial(self._predictor, index)
        return parts

    def _predictor_places(self, index: int) -> tuple[Packer, Packer]:
        """Where the modules around MTP layer `index` are, and where the layer itself is."""
        at, mtp = replace(self._in_layer(index), adapters=None), self._spec.mtp
        if not (mtp and mtp.root):
            return at, at
        around = replace(at, at=f"{mtp.root}.")
        if mtp.holds_layer:
            return around, around
        return around, around.within(f"layers.{index - len(self._spec.layers)}")

    def _predicts(self, index: int) -> bool:
        mtp = self._spec.mtp
        if not mtp or (mtp.root and index > len(self._spec.layers)):
            return False
        return f"{mtp.merge}.weight" in self._predictor_places(index)[0]

    def _check_depth(self) -> None:
        spec, count = self._spec, len(self._spec.layers)
        first, at = spec.layers[-1].blocks[0], self._in_layer(count)
        beyond, numbered = f"{first.norm or first.post_norm}.weight", spec.mtp and not spec.mtp.root
        if beyond in at and not (numbered and self.has_predictor):
            message = f"the checkpoint has {at.at}{beyond}, but its config has {count} layers"
            raise StartupError(message)

    def _outer_weights(self) -> _Outer:
        spec, names, root = self._spec, self._spec.names, self._root
        positions = None
        if names.positions:
            # It is only ever looked up, so int8 would cost accuracy and save no time.
            positions = root.pack(root.linear(names.positions, spec.context, spec.hidden), True)
        final_norm = self._norm(root, names.final_norm)
        final_norm.weight.mul_(spec.logit_scale)
        embedding, head = self._tables(final_norm)
        prologue = [kind.load(root) for kind in spec.prologue]
        return _Outer(
            embedding, positions, prologue, final_norm, head, self._final_connection(root)
        )

    def _final_connection(self, at: Packer) -> Connection | None:
        streams = self._spec.streams
        return streams.load(at, streams.final) if streams else None

    def _predictor(self, index: int) -> _Predictor:
        mtp, (at, within) = self._spec.mtp, self._predictor_places(index)
        assert mtp
        merge, layer = self._merge(at, mtp), self._layer(within, mtp.layer)
        return _Predictor(merge, layer, self._norm(at, mtp.final_norm), self._final_connection(at))

    def _merge(self, at: Packer, mtp: Predictor) -> MtpMerge | StreamMerge:
        hidden, streams = self._spec.hidden, self._spec.streams
        if streams and mtp.state_merge:
            return StreamMerge(
                streams,
                at.unweighted_norm(hidden),
                at.norm(mtp.state_norm, hidden).weight[None],
                at.pack(at.linear(mtp.state_merge, hidden, hidden)),
                self._norm(at, mtp.token_norm),
                at.pack(at.linear(mtp.merge, hidden, hidden)),
            )
        both = at.linear(mtp.merge, hidden, 2 * hidden).weight
        from_token, from_state = (take_columns(both, slice(i, i + hidden)) for i in (0, hidden))
        return MtpMerge(
            self._norm(at, mtp.state_norm),
            at.pack(Linear(from_state)),
            self._norm(at, mtp.token_norm),
            at.pack(Linear(from_token)),
        )

    def _in_layer(self, index: int) -> Packer:
        names = self._spec.names
        at = self._root.within(f"{self._layers}.{index}")
        return replace(at, transposed=names.transposed, layer=index)

    def _tables(self, final_norm: Norm) -> tuple[object, object]:
        """Loads the embedding and the output head.

        As in transformers, a tied pair needs only one tensor, and two that differ are kept
        separate.
        """
        spec, root = self._spec, self._root
        top = replace(root, at="")
        head_name = top.among(spec.names.heads, ".weight")
        top.require_absent(f"{head_name}.bias")
        names = [f"{root.at}{spec.names.embedding}.weight", f"{head_name}.weight"]
        if spec.tied_head:
            names = [name for name in names if name in self._files] or names
        own = Cut(spec.vocab, spec.hidden, scaled(spec.shard.part(spec.vocab)))
        tables = [self._files.matrix(name, own) for name in names]
        if len(tables) == 2 and identical(*tables):
            tables.pop()
        # GPT-2's final norm makes a few inputs of the head a hundred times larger than the rest.
        gains = final_norm.weight.abs()
        damping = (gains.median() / gains).nan_to_num(1).clamp(1 / 32, 1)
        head = self._kernels.pack(tables.pop(), None, int8=root.int8, damping=damping)
        if root.adapters:
            root.adapters.note(head, top.origins(head_name, own))
        return self._kernels.pack(tables[0], None, int8=root.int8) if tables else head, head

    def _layer(self, at: Packer, layer: LayerSpec) -> _Layer:
        for name in self._spec.names.absent:
            at.require_absent(name)
        blocks = [self._block(at, block) for block in layer.blocks]
        return _Layer(blocks, float(at.read(layer.scalar, 1)) if layer.scalar else 1.0)

    def _block(self, at: Packer, block: BlockSpec) -> Block:
        kind, streams = block.kind, self._spec.streams
        return Block(
            f"layer {at.layer}'s {kind.title}",
            self._norm(at, block.norm),
            kind.load(at),
            at.norm(block.post_norm, self._spec.hidden) if block.post_norm else None,
            stateful=any(not isinstance(state, SharedWith) for state in kind.state(at.shard)),
            connection=streams.load(at, block.connection) if streams and block.connection else None,
        )

    def _norm(self, at: Packer, name: str | None) -> Norm:
        """Loads a norm of the residual. Without a name, it passes the residual on as it is.

        The residual is kept divided by `embedding_scale`, so the norm is scaled to match.
        """
        spec, scale = self._spec, self._spec.embedding_scale
        if name:
            norm = at.norm(name, spec.hidden)
        else:
            norm = Norm(at.floats(torch.full([spec.hidden], scale)), 0, normalizes=False)
        return replace(norm, eps=norm.eps / scale**2, delta_scale=spec.delta_scale / scale)


def _chained(layers: Iterable[_Layer], final_norm: Norm) -> tuple[list[Block], Norm]:
    """Gives each layer's scalar to the norm that follows the layer."""
    blocks, scalar = [], 1.0
    for (first, *rest), following in layers:
        blocks += [replace(first, norm=replace(first.norm, residual_scale=scalar)), *rest]
        scalar = following
    return blocks, replace(final_norm, residual_scale=scalar)
