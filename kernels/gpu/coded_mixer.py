"""Runs a package's experts in whichever trellis code they have: ours, or QSRT's."""

from torch import Tensor

from tailrace.kernels.gpu import coded, qsrt
from tailrace.kernels.gpu.launcher import Launcher
from tailrace.kernels.interface import CaptureError, CodedCall, ExpertShape
from tailrace.kernels.qsrt import QsrtWeights
from tailrace.kernels.trellis import CodedWeights

AnyWeights = CodedWeights | QsrtWeights
AnyExperts = coded.CodedExperts | qsrt.QsrtExperts


class CodedMixer:
    """The back end's `pack_coded` and `mix_coded`, with the scratch that they need."""

    def __init__(self, launch: Launcher, like: Tensor, deterministic: bool) -> None:
        self._launch, self._like, self._deterministic = launch, like, deterministic
        self._coded_shapes: set[ExpertShape] = set()
        self._qsrt_shapes: set[ExpertShape] = set()
        self.scratch: tuple[coded.CodedScratch | None, qsrt.QsrtScratch | None] = None, None

    def pack(self, shape: ExpertShape, weights: AnyWeights) -> AnyExperts:
        if isinstance(weights, QsrtWeights):
            self._qsrt_shapes.add(shape)
            return qsrt.QsrtExperts.pack(shape, weights, self._like.device)
        self._coded_shapes.add(shape)
        return coded.CodedExperts.pack(shape, weights, self._like.device)

    def release(self) -> None:
        self.scratch = None, None

    def reserve(self, tokens: int) -> None:
        ours, theirs, like = self._coded_shapes, self._qsrt_shapes, self._like
        self.scratch = (
            coded.CodedScratch.allocate(tokens, ours, like) if ours else None,
            qsrt.QsrtScratch.allocate(tokens, theirs, like) if theirs else None,
        )

    def mix(self, out: Tensor, x: Tensor, experts: AnyExperts, call: CodedCall) -> None:
        (ours, theirs), size = self.scratch, (len(x), experts.shape)
        if isinstance(experts, coded.CodedExperts) and ours and ours.holds(*size):
            coded.mix(self._launch, out, x, experts, call, ours, self._deterministic)
        elif isinstance(experts, qsrt.QsrtExperts) and theirs and theirs.holds(*size):
            qsrt.mix(self._launch, out, x, experts, call, theirs, self._deterministic)
        else:
            raise CaptureError(f"no scratch was reserved for {len(x)} tokens of {experts.shape}")
