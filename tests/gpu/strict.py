"""A device that notices what would otherwise go wrong only on a real GPU."""

import contextlib
import inspect
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.conftest import ON_GPU
from tests.gpu.conftest import open_device
from tests.support.devices import InterpretedDevice
from tests.support.engines import Driver
from tests.support.instant import unchecked


def _specialization(x):
    if isinstance(x, torch.Tensor):
        return x.data_ptr() % 16 == 0
    return (x == 1, x % 16 == 0) if type(x) is int else None


def _storages(*values):
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return {x.untyped_storage().data_ptr(): x for x in tensors}


class _TorchOps(TorchDispatchMode):
    """Notes the memory that torch reads or writes. It holds the tensors, so no address recurs."""

    def __init__(self, device):
        super().__init__()
        self._device, self.touched = device, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        from_host = op is torch.ops.aten.lift_fresh.default
        if (from_host or not op.is_view) and not self._device.working:
            self.touched |= {at: (op, x) for at, x in _storages(args, kwargs, result).items()}
        return result


class StrictDevice(InterpretedDevice):
    """Its variants differ by alignment too, as Triton's do. If `idle`, it skips the kernels."""

    def __init__(self, idle=False):
        super().__init__(memory=1 << 32)
        self.working, self._idle, self._operands = False, idle, None

    def launch(self, kernel, grid, arguments, constants):
        self._note(arguments)
        variant = super().launch(kernel, (0,) if self._idle else grid, arguments, constants)
        varying = kernel.rewriter.kwargs.get("do_not_specialize") or ()
        named = zip(inspect.getargs(kernel.fn.__code__).args, arguments, strict=False)
        return variant, tuple(_specialization(x) for name, x in named if name not in varying)

    def multiply(self, out, x, weight, bias):
        assert x.dtype == weight.dtype
        assert out.dtype == x.dtype or (out.dtype == torch.float32 and bias is None)
        self._note([out, x])
        if not self._idle:
            super().multiply(out, x, weight, bias)

    def wait(self, event):
        self.working = True
        super().wait(event)
        self.working = False

    def _note(self, arguments):
        if self._operands is not None:
            self._operands |= _storages(arguments)

    @contextlib.contextmanager
    def only_kernels(self):
        """Fails if torch computes on, or creates, memory that a kernel in the block is given."""
        self._operands = operands = {}
        with _TorchOps(self) as ops:
            yield
        self._operands = None
        shared = {str(op) for at, (op, _) in ops.touched.items() if at in operands}
        assert not shared, f"torch ran {sorted(shared)} on the device's memory"


def open_strict(idle=False):
    """A real GPU is strict by itself."""
    return open_device() if ON_GPU else StrictDevice(idle)


def only_kernels(device):
    return contextlib.nullcontext() if ON_GPU else device.only_kernels()


def start_unchecked(folder, **settings):
    """An engine without its self-check. Its warm-up notes variants, but interprets no kernel."""
    device = open_strict()
    wait = device.wait

    def wait_without_kernels(event):
        for work in [] if ON_GPU else [device.queue.popleft() for _ in range(len(device.queue))]:
            if work[0] in ("event", "memcpy"):
                device.queue.append(work)
        wait(event)

    with unchecked(), mock.patch.object(device, "wait", wait_without_kernels):
        driver = Driver(folder, gpu=device, **settings)
        device.wait(device.event())
    return driver
