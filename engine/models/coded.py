"""A package's trellis-coded MLPs, and which of the two paths their tokens take."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from tailrace.engine.models.activations import Activations
from tailrace.kernels.interface import Batch, CodedCall, Kernels

Path = Literal["a16", "a8"]


@dataclass(slots=True)
class ActivationPaths:
    """Chooses the paths of a step, and notes those that were really launched or captured."""

    mode: Path | Literal["split"] = "a16"
    eager: Counter[tuple[str, Path]] = field(default_factory=Counter)  # Passes, by phase.
    _launched: set[Path] = field(default_factory=set)

    @property
    def split(self) -> bool:
        return self.mode == "split"

    def launch(self, marked: bool) -> tuple[Path, ...]:
        if self.mode != "split":
            paths: tuple[Path, ...] = (self.mode,)
        else:
            paths = ("a16", "a8") if marked else ("a8",)
        self._launched.update(paths)
        return paths

    def take(self) -> list[Path]:
        """Those since the last call."""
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
    """A dense MLP is one expert, which every token takes."""

    experts: object
    paths: ActivationPaths

    def run(self, k: Kernels[Any, Any], x: Activations, caches: object, batch: Batch) -> tuple[()]:
        self.mix(k, x.delta, x.normed, CodedCall(False, in_prompt=batch.in_prompt))
        return ()

    def mix(self, k: Kernels[Any, Any], out: Tensor, x: Tensor, call: CodedCall) -> None:
        for path in self.paths.launch(call.in_prompt is not None):
            k.mix_coded(out, x, self.experts, replace(call, a8=path == "a8"))
