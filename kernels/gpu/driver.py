"""Queries the CUDA driver through cuda-python, about the GPU and about captured graphs."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cuda

from tailrace.kernels.interface import UnusableGpuError

_OLDEST_CAPABILITY = (8, 0)  # The first with bf16 tensor cores.
_OLDEST_DRIVER = 12040


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    multiprocessors: int


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *answers = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise UnusableGpuError(f"the driver answered {function.__name__} with {status.name}")
    return list(answers)


def _text(name: bytes) -> str:
    return name.partition(b"\0")[0].decode()


def inspect_gpu(torch_cuda: str | None) -> Gpu:
    """Checks the driver and the first GPU against the CUDA version that torch was built for."""
    if torch_cuda is None:
        raise UnusableGpuError("this torch was built without CUDA")
    try:
        (status,) = cuda.cuInit(0)
    except Exception:  # The loader's error differs between releases of the bindings.
        raise UnusableGpuError("no NVIDIA driver is installed (libcuda.so.1 is missing)") from None
    if status == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        raise UnusableGpuError("the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES")
    _call(cuda.cuInit, 0)

    (version,) = _call(cuda.cuDriverGetVersion)
    needed = max(_OLDEST_DRIVER, int(torch_cuda.partition(".")[0]) * 1000)
    if version < needed:
        has, needs = (f"{v // 1000}.{v % 1000 // 10}" for v in (version, needed))
        raise UnusableGpuError(
            f"the NVIDIA driver supports CUDA {has}, but {needs} is needed with this torch "
            f"(built for {torch_cuda}); update the driver"
        )

    (device,) = _call(cuda.cuDeviceGet, 0)
    name = _text(_call(cuda.cuDeviceGetName, 256, device)[0])

    def attribute(suffix: str) -> int:
        kind = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{suffix}")
        return int(_call(cuda.cuDeviceGetAttribute, kind, device)[0])

    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    if (major, minor) < _OLDEST_CAPABILITY:
        raise UnusableGpuError(
            f"{name} has compute capability {major}.{minor}, but 8.0 (Ampere) or newer is needed"
        )
    return Gpu(name, attribute("MULTIPROCESSOR_COUNT"))


def graph_nodes(graph: int) -> Counter[str]:
    """A captured graph's nodes, counted by their kernel's name or else by their type."""
    handle = cuda.CUgraph(graph)
    _, count = _call(cuda.cuGraphGetNodes, handle, 0)
    nodes = _call(cuda.cuGraphGetNodes, handle, count)[0] if count else []
    return Counter(map(_node_name, nodes))


def _node_name(node: Any) -> str:
    (kind,) = _call(cuda.cuGraphNodeGetType, node)
    if kind == cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        # A library's kernel may have no function handle. It is then named by its node type.
        status, parameters = cuda.cuGraphKernelNodeGetParams(node)
        if status == cuda.CUresult.CUDA_SUCCESS and int(parameters.func):
            status, name = cuda.cuFuncGetName(parameters.func)
            if status == cuda.CUresult.CUDA_SUCCESS:
                return _text(name)
    return str(kind.name).removeprefix("CU_GRAPH_NODE_TYPE_").lower()
