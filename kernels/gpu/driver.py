"""Queries the CUDA driver through cuda-python, about the GPU and about captured graphs.

It also shares a GPU's memory with other processes.
"""

import ctypes
from collections import Counter
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cuda

from tailrace.kernels.interface import UnusableGpuError

_OLDEST_CAPABILITY = (8, 0)  # The first with bf16 tensor cores.
_OLDEST_DRIVER = 12040
_HANDLE_BYTES = 64


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    multiprocessors: int


def _call(
    function: Any, *arguments: object, error: type[Exception] = UnusableGpuError
) -> list[Any]:
    status, *answers = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise error(f"the driver answered {function.__name__} with {status.name}")
    return list(answers)


def _text(name: bytes) -> str:
    return name.partition(b"\0")[0].decode()


def inspect_gpu(torch_cuda: str | None, index: int = 0) -> Gpu:
    """Checks the driver and GPU `index` against the CUDA version that torch was built for."""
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

    (device,) = _call(cuda.cuDeviceGet, index)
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


class SharedZeros:
    """Memory on this thread's GPU that other processes may map. Errors are OSError.

    It lasts as long as the process, since freeing it while a peer has it mapped is undefined.
    torch's allocator can't supply it: a handle stands for a whole allocation of the driver's.
    """

    def __init__(self, size: int) -> None:
        (pointer,) = _call(cuda.cuMemAlloc, size, error=OSError)
        _call(cuda.cuMemsetD8, pointer, 0, size, error=OSError)
        _call(cuda.cuCtxSynchronize, error=OSError)  # A peer's store must not precede the zeros.
        (handle,) = _call(cuda.cuIpcGetMemHandle, pointer, error=OSError)
        self.handle = ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()
        self._address = int(pointer)
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._address, False),
        }

    def open(self, handle: str) -> int:
        """Maps any process's memory for this GPU's kernels, and returns its address."""
        if handle == self.handle:  # The driver refuses a process its own handle.
            return self._address
        native = cuda.CUipcMemHandle()
        ctypes.memmove(native.getPtr(), bytes.fromhex(handle).ljust(_HANDLE_BYTES), _HANDLE_BYTES)
        flags = cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        return int(_call(cuda.cuIpcOpenMemHandle, native, flags, error=OSError)[0])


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
