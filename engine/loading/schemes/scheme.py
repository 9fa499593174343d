"""What a checkpoint's config says about its quantized matrices."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tailrace.engine.loading.formats import QuantizedAs

WHOLE = 1 << 62
"""The side of a block that spans its matrix."""
SERVED = (
    "FP8 (e4m3), MXFP8, MXFP4, NVFP4, GPTQ, AWQ (GEMM), compressed-tensors' integers, GGUF and "
    "unquantized weights are served"
)


class Block(NamedTuple):
    """The weights that share a scale."""

    rows: int
    columns: int


PER_TENSOR, PER_CHANNEL = Block(WHOLE, WHOLE), Block(1, WHOLE)
MX_BLOCK, NVFP4_BLOCK = Block(1, 32), Block(1, 16)


@dataclass(frozen=True, slots=True)
class Scheme:
    """The formats that a checkpoint's matrices may have. Any of them may also be unquantized."""

    at_best: QuantizedAs  # If every matrix had the narrowest format.
    blocks: tuple[Block, ...] = ()  # Of FP8 and integer matrices.
    # How integers are stored. "gptq" stores each zero point minus one, and "gptq_v2" does not.
    integers: Literal["gptq", "gptq_v2", "awq", "compressed-tensors"] | None = None
    bits: tuple[int, ...] = ()  # Of integers.
    symmetric: bool | None = None  # None if the config doesn't say, or if matrices differ.
    act_order: bool = False  # Every matrix with several groups says which one each input is in.
    fp8_inputs: bool = False  # Its FP8 matrices were made for FP8 activations, as W8A8.
