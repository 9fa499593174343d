"""What the recurrent kinds share: their convolution, and their way of undoing rejected drafts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from tailrace.engine.models.activations import Activations, Buffers
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.sublayer import AfterAccept
from tailrace.kernels.interface import Batch
from tailrace.kernels.recurrent import Convolution


def load_convolution(
    at: Packer, name: str, shape: tuple[int, int], own: slice | Tensor, bias: bool, silu: bool
) -> Convolution:
    """Reads the channels `own` of a depthwise convolution, whose `shape` is (channels, taps)."""
    channels, taps = shape
    weight = at.floats(at.read(f"{name}.weight", channels, 1, taps)[own][:, 0].T.contiguous())
    if not bias:
        at.require_absent(f"{name}.bias")
    added = at.floats(at.read(f"{name}.bias", channels)[own]) if bias else None
    return Convolution(weight, added, silu)


def working_buffers(x: Activations, held: Activations, buffers: Buffers, batch: Batch) -> Any:
    """A step with drafts works in the layer's own `Held` buffers, since it reads them again."""
    return (x if batch.depths is None else held.first(len(batch.tokens))).view(buffers)


def recur(launch: Callable[[bool, bool], None], batch: Batch) -> Iterator[AfterAccept]:
    """Calls `launch(write, keep)`, which runs the layer's recurrent kernels.

    A step with drafts computes its outputs without touching the state, and afterwards advances the
    state over only the accepted tokens. That costs a second pass, but no copy of the state.
    """
    launch(True, batch.depths is None)
    if batch.depths is not None:
        yield AfterAccept(partial(launch, False, True))
