"""Runs a package's trellis-coded MLPs, on float (a16) or int8 (a8) activations."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from tailrace.engine.models.activations import Activations
from tailrace.kernels.interface import Batch, CodedCall, Kernels

Path = Literal["a16", "a8"]


@dataclass(slots=True)
class ActivationPaths:
    """Chooses a step's activation paths, and records which were launched or captured.

    In "split" mode, prompt tokens take a16 and all other tokens take a8.
    """

    mode: Path | Literal["split"] = "a16"
    eager: Counter[tuple[str, Path]] = field(default_factory=Counter)  # Passes, by phase.
    _launched: set[Path] = field(default_factory=set)

    @property
    def split(self) -> bool:
        return self.mode == "split"

    def launch(self, prompts_marked: bool) -> tuple[Path, ...]:
        if self.mode != "split":
            paths: tuple[Path, ...] = (self.mode,)
        else:
            paths = ("a16", "a8") if prompts_marked else ("a8",)
        self._launched.update(paths)
        return paths

    def take(self) -> list[Path]:
        """Returns the paths that were launched since the last call."""
        launched, self._launched = self._launched, set()
        return sorted(launched)

    def reset(self) -> None:
        self.eager.clear()
        self._launched.clear()

    def ran_eagerly(self, phase: str) -> None:
        for path in self.take():
            self.eager[phase, path] += 1


@dataclass(frozen=True, slots=True)
class CodedMlp:
    """Trellis-coded experts. A dense MLP is a single expert that every token is routed to."""

    experts: object
    paths: ActivationPaths

    def run(self, k: Kernels[Any, Any], x: Activations, caches: object, batch: Batch) -> tuple[()]:
        self.mix(k, x.delta, x.normed, CodedCall(False, in_prompt=batch.in_prompt))
        return ()

    def mix(self, k: Kernels[Any, Any], out: Tensor, x: Tensor, call: CodedCall) -> None:
        for path in self.paths.launch(call.in_prompt is not None):
            k.mix_coded(out, x, self.experts, replace(call, a8=path == "a8"))
