"""The settings that the engine reads. `None` and "auto" are resolved once, at start."""

from dataclasses import dataclass
from typing import Literal

from tailrace.kernels.cpu.sets import KernelSet

MOST_DRAFTS = 31
"""The largest `draft_tokens`."""


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The engine's options, named as on the command line."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    cpu_kernels: Literal["auto", KernelSet] = "auto"
    threads: int | None = None
    weights: Literal["auto", "int8", "int4", "fp8"] = "auto"
    images: Literal["auto", "off"] = "auto"
    package_digest: str | None = None
    package_activations: Literal["auto", "a16", "a8", "split"] = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = "auto"
    max_logprobs: int | None = None
    graphs: Literal["auto", "off"] = "auto"
    prefix_cache: bool = True
    deterministic: bool = False
    gpu_memory_utilization: float = 0.9
    trace_detail: Literal["request", "step", "kernel"] = "request"
    load_format: Literal["auto", "random"] = "auto"
    speculate: Literal["off", "ngram", "draft", "mtp"] = "off"
    draft_model: str | None = None
    draft_tokens: int | None = None
    tensor_parallel: int = 1
    expert_parallel: int = 1  # If both are above 1, they are equal.
    rank_timeout: float = 60
    lora: dict[str, str] | None = None  # Each adapter's folder or hub name, by its served name.

    @property
    def takes_adapters(self) -> bool:
        """Whether steps look up each token's adapter."""
        return bool(self.lora)

    @property
    def ranks(self) -> int:
        return max(self.tensor_parallel, self.expert_parallel)


@dataclass(frozen=True, slots=True)
class Resolved:
    """The value chosen for a setting that was left automatic, and the reason."""

    value: object
    reason: str
