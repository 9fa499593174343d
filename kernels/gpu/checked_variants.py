"""The self-check of a large step, at a cost that grows with neither its size nor the model's depth.

A compiler's fault belongs to one variant of a kernel, and layers of one shape share their variants.
So an op is compared with the reference only if its launches are new, and otherwise just runs.
"""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.checked import CheckedKernels

# These choose tiles by the step's size, as cuBLAS does unseen, so they are new in every step.
_TILED = {"linear", "linear_heads", "mix", "mix_coded"}
_TILED |= {"attend", "attend_latent", "attend_expanded"}


class VariantChecks:
    """Stands in for `GpuKernels` during one step. `seen` is shared with the other steps."""

    def __init__(
        self,
        kernels: GpuKernels,
        places: Mapping[int, str],
        rows: int,
        captured: bool,
        seen: set[Hashable],
    ) -> None:
        self._kernels, self._seen = kernels, seen
        self._seen_in_step: set[Hashable] = set()
        self._checked = CheckedKernels(kernels, places, rows, captured)
        self._checked.thinned = True

    def __getattr__(self, name: str) -> Any:
        is_op = hasattr(CheckedKernels, name)
        return partial(self._run, name) if is_op else getattr(self._checked, name)

    def _run(self, op: str, *arguments: object, **options: object) -> None:
        self._checked.reach(*arguments)
        unchecked = partial(getattr(self._kernels, op), *arguments, **options)
        seen = self._seen_in_step if op in _TILED else self._seen
        if (launches := frozenset(self._kernels.dry_run(unchecked))) in seen:
            unchecked()
        else:
            seen.add(launches)
            self._kernels.synchronize()  # The ops before it may still be writing its inputs.
            getattr(self._checked, op)(*arguments, **options)
