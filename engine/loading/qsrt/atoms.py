"""One layer's file of a QSRT package: its experts' rates, scales and atoms."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from tailrace.engine.errors import PackageError
from tailrace.engine.loading.qsrt.fields import Fields
from tailrace.engine.loading.qsrt.seal import CODE, CONFIG, MANIFEST, SCHEMA
from tailrace.engine.loading.weight_file import Stored, WeightFile
from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.qsrt import PAIR, PAIR_ATOMS, PAIR_BITS, TILE, QsrtWeights

NO_X4T = "X4T experts are not served"
_RATES, _SCALES, _ATOMS = "_qsrt_format_section", "_qsrt_shared_scale_section", "qsrt_atoms"
_MATRICES = "gate", "up", "down"
_ATOM_CHANNELS = 2 * TILE
_LARGEST_RATE, _X4T = 2, 0xFF


def _slots(shape: ExpertShape) -> int:
    return shape.intermediate // _ATOM_CHANNELS


def _code_bytes(shape: ExpertShape) -> int:
    """Of one matrix in one atom."""
    return TILE * PAIR_BITS * shape.hidden // 8


def _bundle_bytes(shape: ExpertShape) -> int:
    """Of one expert's atom: the three matrices' codes, and then their float16 scales."""
    return len(_MATRICES) * (_code_bytes(shape) + 2 * _ATOM_CHANNELS)


def resident_bytes(shape: ExpertShape, experts: int, channels: int) -> int:
    """The memory for so many of a layer's experts, with so many channels of each."""
    atoms = channels // _ATOM_CHANNELS * _bundle_bytes(shape)
    return experts * (atoms + len(_MATRICES) * 2 * shape.hidden)


def bundle_bounds(file: WeightFile, shape: ExpertShape) -> Iterator[int]:
    """Yields where the atoms of a layer's file begin and end. It yields none for other files."""
    if atoms := file.tensors.get(_ATOMS):
        stride, size = atoms.size // _slots(shape), _bundle_bytes(shape)
        for slot in range(_slots(shape)):
            row = atoms.start + slot * stride
            yield from range(row, row + min(stride, shape.count * size) + 1, size)


class AtomFile:
    """Reads some of a layer's experts, still coded.

    Opening one checks its metadata, rates, hidden scales and padding, and reads no atom.
    """

    def __init__(
        self, file: WeightFile, layer: int, shape: ExpertShape, descriptor: Fields
    ) -> None:
        self._file, self._layer, self._shape = file, layer, shape
        self._pairs, self._bundle = shape.intermediate // PAIR, _bundle_bytes(shape)
        metadata = Fields(file.path, {"metadata": file.metadata}).within("metadata")
        self._check_metadata(metadata, descriptor)
        self._rotation = _number(metadata, "rotation_multiplier", least=0)
        self._alignment = _number(metadata, "alignment_bytes", least=1)
        for name in sorted(file.tensors.keys() ^ {_RATES, _SCALES, _ATOMS}):
            verb = "has the unknown" if name in file.tensors else "lacks the"
            raise PackageError(file.path, f"it {verb} tensor {name}")
        self._rates = self._read_rates()
        self._hidden_scales()
        self._atoms = self._padded(_ATOMS, _slots(shape), shape.count * self._bundle)

    def read(self, experts: range, channels: range) -> QsrtWeights:
        """Reads only the atoms of these experts and channels, which make whole pairs."""
        pairs = range(channels.start // PAIR, channels.stop // PAIR)
        size, width = (len(experts), len(pairs), PAIR_ATOMS, 3), _code_bytes(self._shape)
        codes = torch.empty(*size, width, dtype=torch.uint8)
        scales = torch.empty(*size, 2, TILE, dtype=torch.float16)  # Those of each record.
        into_codes, into_scales = (x.flatten(3).view(torch.uint8).numpy() for x in (codes, scales))
        bundle, stride = torch.empty(self._bundle, dtype=torch.uint8).numpy(), self._atoms.shape[1]
        for slot, expert in itertools.product(range(_slots(self._shape)), experts):  # File order.
            pair = (slot // PAIR_ATOMS - self._rotation * expert - self._layer) % self._pairs
            if pair in pairs:
                start = self._atoms.start + slot * stride + expert * self._bundle
                self._atoms.file.read_into(bundle, start)
                place = expert - experts.start, pair - pairs.start, slot % PAIR_ATOMS
                into_codes[place], into_scales[place] = bundle[: 3 * width], bundle[3 * width :]
        channel_scales = scales.permute(0, 3, 1, 4, 2, 5).flatten(2)
        self._check_finite(channel_scales, experts.start, _ATOMS)
        own = slice(experts.start, experts.stop)
        uneven = torch.arange(pairs.start, pairs.stop)[:, None] < self._rates[own, None]
        return QsrtWeights(uneven, codes, channel_scales, self._hidden_scales()[own].contiguous())

    def _check_metadata(self, metadata: Fields, descriptor: Fields) -> None:
        shape = self._shape
        for key, value in {"schema": SCHEMA, "version": 1, **CODE}.items():
            metadata.only(key, str(value))
        if metadata.find("x4t_experts") not in (None, "0"):
            raise metadata.fault("x4t_experts", f"; {NO_X4T}")
        metadata.only("atom_channels", str(_ATOM_CHANNELS))
        metadata.agree("layer", str(self._layer), MANIFEST)
        for key in ("source_sha256", "encoder_fingerprint"):
            metadata.agree(key, descriptor.find(key), CONFIG)
        geometry = {
            "experts": shape.count,
            "latent_channels": shape.hidden,
            "intermediate_channels": shape.intermediate,
            "atom_slots": _slots(shape),
            "atom_bundle_bytes": self._bundle,
        }
        # These follow from the others, so a builder may leave them out.
        repeats = dict.fromkeys(["compressed_experts", "shared_scale_rows"], shape.count)
        repeats |= {"record_channels": PAIR // 2, "pair_count": self._pairs}
        geometry |= {key: size for key, size in repeats.items() if key in metadata.members}
        for key, size in geometry.items():
            metadata.agree(key, str(size), CONFIG)

    def _padded(self, name: str, *shape: int) -> Stored:
        """A tensor of bytes whose rows have this shape before they are padded with zeros."""
        stored, used = self._file.tensors[name], shape[-1]
        stride = used + -used % self._alignment
        if (stored.kind, stored.shape) != ("U8", expected := (*shape[:-1], stride)):
            found = f"{stored.kind[:40]} {list(stored.shape)}"
            raise PackageError(self._file.path, f"its {name} is {found}, not U8 {list(expected)}")
        for row in range(0, stored.size, stride):
            if any(stored.file.read(stored.start + row + used, stride - used)):
                raise PackageError(self._file.path, f"its {name} has non-zero padding")
        return stored

    def _read_rates(self) -> Tensor:
        """[experts, 2]: how many pairs are uneven in the gate and up projections, and in down."""
        count, path = self._shape.count, self._file.path
        formats = self._padded(_RATES, count).elements(0, count).tolist()
        for expert, both in enumerate(formats):
            if both == _X4T:
                raise PackageError(path, f"its expert {expert} is kept in X4T; {NO_X4T}")
            if (rate := max(divmod(both, 16))) > min(_LARGEST_RATE, self._pairs):
                limit = f"above {_LARGEST_RATE}" if rate > _LARGEST_RATE else "but only one pair"
                raise PackageError(path, f"its expert {expert} has the rate code {rate}, {limit}")
        return torch.tensor([divmod(both, 16) for both in formats])

    def _hidden_scales(self) -> Tensor:
        """[experts, 3, hidden]"""
        count, hidden = self._shape.count, self._shape.hidden
        size = len(_MATRICES) * count * hidden * 2
        stored = self._padded(_SCALES, size).elements(0, size).view(torch.float16)
        self._check_finite(scales := stored.view(-1, count, hidden).transpose(0, 1), 0, _SCALES)
        return scales

    def _check_finite(self, scales: Tensor, first: int, tensor: str) -> None:
        """`scales` is [experts, 3, scales], from the expert `first` on."""
        for expert, matrix in (~scales.isfinite().all(2)).nonzero().tolist():
            whose = f"the {_MATRICES[matrix]} projection of expert {first + expert}"
            raise PackageError(self._file.path, f"a scale of {whose} in {tensor} is not finite")


def _number(metadata: Fields, key: str, least: int) -> int:
    text = metadata.get(key, str)
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text) >= least):
        raise metadata.fault(key, f", but must be a whole number from {least} up")
    return int(text)
