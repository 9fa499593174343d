"""Finds sizes in a config that transformers accepts, but that describe no valid model."""

from collections.abc import Iterator
from dataclasses import fields

from tailrace.engine.models.spec import ModelSpec


def faults(spec: ModelSpec) -> Iterator[str]:
    """Yields what is wrong with the spec. Read only the first: later checks assume earlier ones."""
    mixture, latent, indexer = spec.mixture, spec.latent, spec.indexer
    for part in (spec, latent, indexer, *((mixture.shape, mixture.routing) if mixture else ())):
        sizes = {field.name: getattr(part, field.name) for field in fields(part)} if part else {}
        for name, size in (sizes | {"layers": len(spec.layers)}).items():
            if type(size) is int and size < 1 and not name.endswith("scale"):
                yield f"its size for `{name}` is below 1"
    if spec.heads % spec.kv_heads:
        yield f"{spec.kv_heads} KV heads can't share evenly its {spec.heads} attention heads"
    if not spec.embedding_scale > 0:
        yield "its embedding_multiplier is not above 0"
    if mixture:
        shape, groups, kept = mixture.shape, mixture.routing.groups, mixture.routing.kept_groups
        if shape.count % groups or kept > groups or (kept < groups and shape.count < 2 * groups):
            yield f"it can't keep {kept} of {groups} equal groups of its {shape.count} experts"
        if shape.active > (offered := shape.count // groups * kept):
            yield f"each token takes {shape.active} experts, but has only {offered} to choose from"
    if latent and indexer:
        if not spec.layers[0].indexes:
            yield "its first layer shares an indexer, but has no earlier layer to share with"
        if not latent.query_rank:
            yield "its indexer needs a q_lora_rank"
        if indexer.head_dim % 2 or indexer.head_dim < latent.rotary_dim:
            yield f"index_head_dim must be even, and at least {latent.rotary_dim}"
