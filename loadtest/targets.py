"""The speed that `make bench` asks of each model and weight format."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from loadtest.workloads import WORKLOADS


@dataclass(frozen=True)
class Targets:
    """The least speeds, by workload."""

    ratios: Mapping[str, float]  # To the fastest peer.
    shares: Mapping[str, float] = field(default_factory=dict)  # Of the machine's limit.


def _targets(*ratios: float, **shares: float) -> Targets:
    return Targets({w.name: ratio for w, ratio in zip(WORKLOADS, ratios, strict=True)}, shares)


# The weights, the words in the model's repo id or path, and its targets. The first match counts.
_TABLE = [
    ("int8", ["smollm2-135m"], _targets(1.5, 2, 1.5)),
    ("int8", ["smollm2-1.7b"], _targets(1.3, 2, 1.5, single=0.85, prefill=0.65)),
    ("int8", ["granite-3.1-1b-a400m"], _targets(1.3, 2, 1.5)),
    ("int8", ["qwen3.5-0.8b"], _targets(1.3, 2, 1.5)),
    ("int8", [], _targets(1.4, 2, 1.5)),
    ("auto", [".gguf", "q4_k_m", "smollm2-1.7b"], _targets(1.3, 2, 1.5, single=0.75)),
    ("auto", [".gguf", "q4_k_m"], _targets(1.3, 2, 1.5)),
    ("auto", [".gguf"], _targets(1.1, 1.5, 1.2)),
    ("auto", [], _targets(1.3, 1.4, 1.2)),
]


def speed_targets(model: str, weights: str) -> Targets:
    return next(
        targets
        for own, words, targets in _TABLE
        if own == weights and all(word in model.lower() for word in words)
    )
