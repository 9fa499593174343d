"""Amends Triton's interpreter."""

from dataclasses import replace

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)


def _rounded(x):
    narrow = torch.from_numpy(x.data.astype(numpy.float32)).bfloat16()
    return TensorHandle(narrow.view(torch.uint16).numpy(), tl.bfloat16)


def multiply_rows_alike():
    """Its products go to BLAS, which on AVX2 rounds a row by its place in the tile."""

    def create_dot(self, a, b, total, *precision):
        left, right = (numpy.ascontiguousarray(x.data, total.data.dtype) for x in (a, b))
        product = numpy.einsum("...mk,...kn->...mn", left, right)
        return TensorHandle(product + total.data, total.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot


def add_bfloat16():
    """It would otherwise multiply the bits as integers, with no error."""
    builder = InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def cast_impl(self, x, to):
        return _rounded(_widened(x)) if to.scalar == tl.bfloat16 else cast(self, _widened(x), to)

    def binary_op(self, a, b, op):
        result = binary(self, _widened(a), _widened(b), op)
        narrow = a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return _rounded(result) if narrow else result

    def create_dot(self, a, b, *rest):
        return dot(self, _widened(a), _widened(b), *rest)

    builder.cast_impl, builder.binary_op, builder.create_dot = cast_impl, binary_op, create_dot


def _extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize if x.numel() else 0)


def check_bounds():
    """Each load and store must stay within one of the kernel's tensors."""
    launch, extents = GridExecutor.__call__, []

    def noting_extents(executor, *arguments, **constants):
        extents[:] = [_extent(x) for x in arguments if isinstance(x, torch.Tensor)]
        return launch(executor, *arguments, **constants)

    def check(name, pointers_at, mask_at):
        access = getattr(InterpreterBuilder, name)

        def checked(builder, *arguments):
            addresses = arguments[pointers_at].data[arguments[mask_at].data.astype(bool)]
            if addresses.size:
                low, high = int(addresses.min()), int(addresses.max())
                assert any(low in x and high in x for x in extents), f"{name} is out of bounds"
            return access(builder, *arguments)

        setattr(InterpreterBuilder, name, checked)

    GridExecutor.__call__ = noting_extents
    check("create_masked_load", 0, 1)
    check("create_masked_store", 0, 2)
    check("create_atomic_rmw", 1, 3)


def skip_idle_work():
    """It patches the language anew for every call within a kernel, and computes overflow checks
    that it then ignores. Both take much of its time.
    """
    patch, launch, patched = interpreter._patch_lang, GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **constants):
        patched.clear()  # Each launch undoes its patches.
        return launch(*arguments, **constants)

    interpreter._patch_lang, GridExecutor.__call__ = patch_once, launch_afresh
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
