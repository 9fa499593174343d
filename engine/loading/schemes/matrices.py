"""Finds a checkpoint's quantized matrices, and gives each to its format's reader."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping

import torch

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.formats import QuantizedAs
from tailrace.engine.loading.schemes import floats, integers
from tailrace.engine.loading.schemes.scheme import SERVED, Scheme
from tailrace.engine.loading.schemes.stored_matrix import FLOATS, SCALES, StoredMatrix, companion
from tailrace.engine.loading.weight_file import Stored
from tailrace.engine.models.sources import Cut
from tailrace.kernels.quantized import SMALLEST_GROUP, Factor, Quantized

_PACKED = ".qweight", "_packed", "_blocks"  # Codes with these suffixes stand in for a matrix.
# Biases are read by the layers. Activations and the KV cache are kept at our own precision.
_NOT_FOR_WEIGHTS = re.compile(
    r"[._](bias|amax|act_max|(input|output|activation|q|k|v|kv|prob)_"
    r"(global_)?(scale(_ub|_inv)?|zero_point))$"
)
_TOWER = re.compile(r"vision|visual|audio|projector")
_GPT2_MATRICES = ".c_attn.weight", ".c_proj.weight", ".c_fc.weight"

_Reader = Callable[[StoredMatrix, Stored], Quantized]


class QuantizedMatrices:
    """A checkpoint's quantized matrices, by the names that they would have unquantized."""

    def __init__(self, tensors: Mapping[str, Stored], scheme: Scheme | None) -> None:
        self._tensors, self._scheme, self._names = tensors, scheme, sorted(tensors)
        self._codes: dict[str, Stored] = {}
        for name, stored in tensors.items():
            if stored.kind in FLOATS or len(stored.shape) < 2:
                continue
            if suffix := next((end for end in _PACKED if name.endswith(end)), None):
                self._codes[name.removesuffix(suffix) + ".weight" * (suffix[0] == ".")] = stored
            elif name.endswith((".weight", "_proj")):
                self._codes.setdefault(name, stored)
        # The names of their codes, scales, biases and so on.
        self.parts = {part for name in self._codes for part in self._beside(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._codes

    def is_filler(self, name: str) -> bool:
        """Whether this is one of the biases of zeros that GPTQ and AWQ exporters add."""
        packed = name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in self._tensors
        return packed and self._tensors[name].is_zero()

    def transposed(self, name: str) -> bool:
        """Whether the matrix would be stored [inputs, outputs] if it were not quantized."""
        stored = self._codes[name].name
        gpt2 = stored.endswith(".qweight") and name.endswith(_GPT2_MATRICES)
        return gpt2 or stored.endswith("_blocks")

    def check_plain(self, name: str) -> None:
        """Refuses a matrix of ordinary floats that has scales, which may or may not be applied."""
        for suffix in (*SCALES, ".pre_quant_scale") if self._scheme else ():
            if (scale := companion(name, suffix)) in self._tensors:
                kind = self._tensors[name].type_name
                raise StartupError(f"{name} is {kind}, not quantized, but has {scale}; {SERVED}")

    def read(self, name: str, cut: Cut, on_read: Callable[[int], None]) -> Quantized:
        stored, scheme = self._codes[name], self._scheme
        if not scheme:
            raise StartupError(
                f"{stored.name} is {stored.type_name}, but config.json has no quantization_config"
            )
        if not (reader := _reader(stored, scheme)):
            raise StartupError(
                f"{stored.name} is {stored.type_name}, in a checkpoint quantized as "
                f"{scheme.at_best.name}; {SERVED}"
            )
        if cut.transposed != self.transposed(name):
            raise StartupError(
                f"{stored.name} is quantized in a layout that is not served for this model; "
                "gpt-oss's experts are served as MXFP4, and GPT-2 as GPTQ or AWQ"
            )
        matrix = StoredMatrix(name, self._tensors, cut, scheme, on_read)
        weight = reader(matrix, stored)
        for other in self._beside(name):
            if not (
                other == stored.name or other in matrix.found or _NOT_FOR_WEIGHTS.search(other)
            ):
                raise StartupError(f"{other} may change {name}, and is not applied; {SERVED}")
        if not _is_finite(weight):
            raise StartupError(
                f"a scale of {name} in {stored.file.path} holds NaN or infinite values, or "
                "makes weights infinite"
            )
        # Only an aligned range drops the other columns' codes, so one is taken first.
        start, stop, _ = cut.columns.indices(cut.inputs)
        aligned = 0 if weight.order is not None else start - start % SMALLEST_GROUP
        if weight.order is None:
            weight = weight.columns(slice(aligned, stop))
        return weight.columns(slice(start - aligned, stop - aligned))

    def summary(self) -> QuantizedAs | None:
        """From the tensors' sizes, leaving out any towers for images and audio."""
        if not (self._scheme and self._codes):
            return None
        weights, size, at_best = 0.0, 0.0, self._scheme.at_best
        apart = bool(at_best.bytes_per_routed_weight)
        routed_weights = routed_size = 0.0
        for name, stored in self._tensors.items():
            if name not in self.parts and len(stored.shape) > 1 and not _TOWER.search(name):
                weights, size = weights + stored.count, size + stored.size
        plain, plain_size = weights, size
        for name, stored in self._codes.items():
            if not _TOWER.search(name):
                count = self._count(name, self._scheme)
                own = stored.size + self._factor_bytes(name, count, self._scheme)
                if apart and ".experts." in name:
                    routed_weights, routed_size = routed_weights + count, routed_size + own
                else:
                    weights, size = weights + count, size + own
        if not weights:
            return at_best
        shares = size / weights, plain / weights, plain_size / weights
        return QuantizedAs(at_best.name, *shares, routed_size / (routed_weights or 1))

    def _beside(self, name: str) -> list[str]:
        """All the tensors of a matrix's module, or those that start with fused experts' name."""
        start = name.removesuffix("weight")
        first, end = (bisect_left(self._names, at) for at in (start, start + "\U0010ffff"))
        return self._names[first:end]

    def _count(self, name: str, scheme: Scheme) -> float:
        """A matrix's number of weights."""
        stored, bits = self._codes[name], float(max(scheme.bits, default=8))
        zeros, scales, shape = (
            self._tensors.get(companion(name, suffix))
            for suffix in (".qzeros", ".scales", "_shape")
        )
        if stored.kind != "I32":
            bits = (
                8 if _reader(stored, scheme) in (floats.read_fp8, integers.read_compressed) else 4
            )
        elif zeros and scales and zeros.size and scales.count:
            bits = 8 * zeros.size / scales.count
        elif shape and len(scheme.bits) > 1:
            bits = 32 * stored.shape[-1] / max(1, integers.logical_shape(shape)[1]) or bits
        return 8 * stored.size / bits

    def _factor_bytes(self, name: str, weights: float, scheme: Scheme) -> float:
        """Back ends repeat the scale of a block or a tensor for each row, and along the row."""
        found = (self._tensors.get(companion(name, end)) for end in (*SCALES, ".scale", ".scales"))
        scales = next(filter(None, found), None) or self._tensors.get(name + "_scales")
        if not (scales and scales.dtype):
            return 0
        count, each = max(scales.count, weights / 128), scales.dtype.itemsize
        has_zeros = any(companion(name, end) in self._tensors for end in (".qzeros", "_zero_point"))
        # An offset is a zero point times the scale.
        return count * (2 * each + 1 if has_zeros and not scheme.symmetric else each)


def _reader(stored: Stored, scheme: Scheme) -> _Reader | None:
    compressed = scheme.integers == "compressed-tensors"
    if stored.name.endswith(".qweight"):
        if not scheme.integers or compressed:
            return None
        return integers.read_awq if scheme.integers == "awq" else integers.read_gptq
    if stored.name.endswith("_blocks"):
        return floats.read_mxfp4_blocks
    match stored.kind:
        case "F8_E4M3":
            return floats.read_fp8
        case "I8" | "I32" if compressed and scheme.bits:
            return integers.read_compressed
        case "I8" | "U8" if not scheme.integers or (compressed and stored.kind == "U8"):
            return floats.read_fp4
    return None


def _is_finite(weight: Quantized) -> bool:
    """Whether every scale is a number, and none can make a weight overflow."""
    largest = weight.codebook.values.nan_to_num(0).abs().max() * (2 if weight.offsets else 1)
    for factor in weight.scales:
        values = factor.values
        if factor.encoding:  # The largest byte, without any sign, is the largest float or NaN.
            values = (values & 127 if factor.encoding == "e4m3" else values).max()
        sizes = Factor(torch.stack(values.abs().aminmax()), 1, factor.encoding).floats()
        largest = largest / sizes[0] if factor.divides else largest * sizes[1]
        if not (sizes[1].isfinite() and largest.isfinite()):
            return False
    return True
