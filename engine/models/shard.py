"""Which of a model's heads, channels, experts and token ids one rank holds."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from tailrace.engine.errors import StartupError
from tailrace.engine.models.spec import ModelSpec
from tailrace.kernels.trellis import ATOM


def spans(count: int, parts: int) -> list[range]:
    """Splits `range(count)` into `parts` ranges as evenly as possible. The first is a longest."""
    return [range(*ends) for ends in pairwise(-(-count * i // parts) for i in range(parts + 1))]


def scaled(span: range, size: int = 1) -> slice:
    return slice(span.start * size, span.stop * size)


@dataclass(frozen=True, slots=True)
class Shard:
    """The ranges of a model that one rank holds under tensor and expert parallelism."""

    whole: ModelSpec
    by_tensor: bool
    by_expert: bool
    vocab: range
    heads: range
    kv_heads: range
    channels: range  # Intermediate channels of a dense MLP.
    experts: range
    expert_channels: range
    shared_channels: range

    @classmethod
    def of(
        cls, spec: ModelSpec, rank: int = 0, tensor: int = 1, expert: int = 1, coded: bool = False
    ) -> Self:
        """Computes a rank's shard.

        `tensor` and `expert` are each 1 or the number of ranks. `coded` MLPs split only between
        atoms, the groups of `ATOM` channels that are coded together.
        """
        mixture, index = spec.mixture, rank % tensor
        count = mixture.shape.count if mixture else 0
        if expert > max(count, 1):
            has = f"only {count} experts" if count else "no experts; use --tensor-parallel"
            raise StartupError(f"--expert-parallel is {expert}, but the model has {has}")

        def channels(width: int, parts: int, in_atoms: bool) -> range:
            unit = ATOM if in_atoms or width >= ATOM * parts else 1
            if 0 < (units := -(-width // unit)) < parts:
                _refuse(tensor, f"an MLP of only {units} {'atoms' if in_atoms else 'channels'}")
            own = spans(units, parts)[index % parts]
            return range(own.start * unit, min(own.stop * unit, width))

        dense = not all(layer.sparse for layer in spec.layers)
        within = 1 if expert > 1 else tensor  # Expert parallelism keeps each expert whole.
        return cls(
            spec,
            tensor > 1,
            expert > 1,
            spans(spec.vocab, tensor)[index],
            *_heads(spec, index, tensor),
            channels(spec.intermediate, tensor if dense else 1, coded and not mixture),
            spans(count, expert)[rank % expert],
            channels(mixture.shape.intermediate if mixture else 0, within, coded),
            channels(mixture.shared if mixture else 0, within, coded),
        )

    @property
    def spec(self) -> ModelSpec:
        """The spec with this rank's widths.

        The expert count and the vocabulary stay whole, since a rank routes among all experts and
        samples among all ids.
        """
        if mixture := self.whole.mixture:
            shape = replace(mixture.shape, intermediate=len(self.expert_channels))
            mixture = replace(mixture, shape=shape, shared=len(self.shared_channels))
        sizes = {"heads": len(self.heads), "kv_heads": len(self.kv_heads)}
        return replace(self.whole, intermediate=len(self.channels), mixture=mixture, **sizes)  # type: ignore[arg-type]

    def parameters(self, predicts: bool) -> tuple[int, int]:
        """Counts this rank's parameters, as (those a package would trellis-code, the rest).

        `predicts` includes the MTP layer.
        """
        spec, mixture = replace(self.spec, vocab=len(self.vocab)), self.spec.mixture
        total, layers = spec.matrix_parameters, spec.layers
        if predicts:
            total += spec.predictor.layer_parameters + 2 * spec.hidden**2
            layers += spec.predictor.layers
        if not mixture:
            coded = len(layers) * spec.hidden * (spec.mlp_in_width + spec.intermediate)
            return coded, total - coded
        width, per_channel = mixture.shape.intermediate, 3 * spec.hidden
        per_channel *= sum(layer.sparse for layer in layers)
        coded = per_channel * (len(self.experts) * width + mixture.shared)
        return coded, total - per_channel * (mixture.shape.count * width + mixture.shared)


def _refuse(tensor: int, what: str) -> None:
    raise StartupError(f"--tensor-parallel is {tensor}, but the model has {what}")


def _heads(spec: ModelSpec, index: int, parts: int) -> tuple[range, range]:
    """Returns a rank's query heads and KV heads.

    KV heads are never split. Where ranks outnumber them, several ranks hold the same KV head and
    divide its query heads.
    """
    if parts > spec.heads:
        _refuse(parts, f"only {spec.heads} attention heads")
    kv_heads = spec.heads if spec.latent else spec.kv_heads
    each = spec.heads // kv_heads
    if parts <= kv_heads:
        own = spans(kv_heads, parts)[index]
        return range(own.start * each, own.stop * each), own
    head, sharing = next((h, r) for h, r in enumerate(spans(parts, kv_heads)) if index in r)
    own = spans(each, len(sharing))[index - sharing.start]
    return range(head * each + own.start, head * each + own.stop), range(head, head + 1)
