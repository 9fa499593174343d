"""Patches Triton's interpreter: stable products, bf16, assembly, bounds checks and more speed."""

import functools
import inspect
import itertools
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tailrace.kernels.low_rank import UpdateTable
from tests.gpu import op_cache

_BITWISE = (numpy.bitwise_and, numpy.bitwise_or, numpy.bitwise_xor)
_REVERSED = numpy.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], numpy.uint8)


def install():
    """Each patch wraps those before it."""
    _make_products_independent_of_the_row()
    _let_scalars_bound_loops()
    _add_bfloat16()
    _add_e4m3()
    _add_assembly()
    _speed_up_operations()
    _speed_up_launches()
    _check_bounds()


def _make_products_independent_of_the_row():
    """`tl.dot` would use BLAS, where on AVX2 a row's rounding depends on its place in the tile."""

    def create_dot(self, a, b, total, *precision):
        left, right = (numpy.ascontiguousarray(x.data, total.data.dtype) for x in (a, b))
        product = numpy.einsum("...mk,...kn->...mn", left, right)
        return TensorHandle(product + total.data, total.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot


def _let_scalars_bound_loops():
    """Triton 3.6 calls `int` on an array of one value, which newer releases of numpy refuse."""
    patch = interpreter._patch_lang_tensor

    def patch_lang_tensor(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_lang_tensor


def _is_bfloat16(dtype):
    return dtype.scalar.name == "bf16"


def _widened(x):
    if not _is_bfloat16(x.dtype):
        return x
    return TensorHandle((x.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)


def _rounded(x):
    narrow = torch.from_numpy(x.data.astype(numpy.float32)).bfloat16()
    return TensorHandle(narrow.view(torch.uint16).numpy(), tl.bfloat16)


def _add_bfloat16():
    """The interpreter stores bf16 as uint16, and would silently compute on those integers."""
    builder = InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def cast_impl(self, x, to):
        return _rounded(_widened(x)) if _is_bfloat16(to) else cast(self, _widened(x), to)

    def binary_op(self, a, b, op):
        result = binary(self, _widened(a), _widened(b), op)
        narrow = _is_bfloat16(a.dtype) and result.data.dtype != bool
        return _rounded(result) if narrow else result

    def create_dot(self, a, b, *rest):
        return dot(self, _widened(a), _widened(b), *rest)

    builder.cast_impl, builder.binary_op, builder.create_dot = cast_impl, binary_op, create_dot
    builder.get_bf16 = lambda self, value: _rounded(self.get_fp32(value))  # Triton 3.6 has none.


def _add_e4m3():
    """The interpreter's own conversion rounds ties up, and drops a carry into the exponent."""
    builder = InterpreterBuilder
    convert, dot = builder.create_fp_to_fp, builder.create_dot
    values = torch.arange(256).byte().view(torch.float8_e4m3fn).float().numpy()

    def create_fp_to_fp(self, x, to, rounding):
        if not to.scalar.is_fp8e4nv():
            return convert(self, x, to, rounding)
        codes = torch.tensor(_widened(x).data).clamp(-448, 448).to(torch.float8_e4m3fn)
        return TensorHandle(codes.view(torch.uint8).numpy(), to.scalar)

    def create_dot(self, a, b, *rest):
        if a.dtype.scalar.is_fp8e4nv():
            a, b = (TensorHandle(values[x.data], tl.float32) for x in (a, b))
        return dot(self, a, b, *rest)

    builder.create_fp_to_fp, builder.create_dot = create_fp_to_fp, create_dot


def _permute_bytes(low, high, selectors):
    both, result = high.astype(numpy.uint64) << 32 | low, 0
    for i in range(4):
        byte = both >> 8 * (selectors >> 4 * i & 7) & 0xFF
        result |= numpy.where(selectors >> 4 * i & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    return result.astype(numpy.uint32)


def _look_up_bits(table, a, b, c):
    rows = enumerate(itertools.product((~a, a), (~b, b), (~c, c)))
    return sum(x & y & z for row, (x, y, z) in rows if table >> row & 1)


def _reverse_bits(words):
    reversed_bytes = _REVERSED[numpy.ascontiguousarray(words).view(numpy.uint8)]
    return reversed_bytes.view(numpy.uint32).byteswap()


def _truncated_pair(low, high):
    def truncated(x):
        nearest = x.astype(numpy.float16)
        return nearest.view(numpy.uint16).astype(numpy.uint32) - (abs(nearest) > abs(x))

    return truncated(high) << 16 | truncated(low)


def _add_assembly():
    """The instructions that the kernels inline, as the PTX manual defines them."""
    instructions = {
        "prmt.b32 $0, $1, $2, $3;": _permute_bytes,
        "mov.b32 {$0, _}, $1;": lambda word: word.astype(numpy.uint16),
        "mov.b32 {_, $0}, $1;": lambda word: (word >> 16).astype(numpy.uint16),
        "lop3.b32 $0, $1, $2, $3, 0x78;": functools.partial(_look_up_bits, 0x78),
        "lop3.b32 $0, $1, $2, $3, 0xD8;": functools.partial(_look_up_bits, 0xD8),
        "brev.b32 $0, $1;": _reverse_bits,
        "dp2a.lo.u32.u32 $0, $1, 0x0101, 0x43800000;": lambda x: (
            (x & 0xFFFF) + (x >> 16) + 0x43800000
        ),
        "lg2.approx.ftz.f32 $0, $1;": numpy.log2,
        "cvt.rz.f16x2.f32 $0, $2, $1;": _truncated_pair,
    }

    def create_inline_asm(self, text, constraints, values, types, pure, pack):
        result = TensorHandle(instructions[text](*(x.data for x in values)), types[0].scalar)
        return SimpleNamespace(get_result=lambda _: result)

    InterpreterBuilder.create_inline_asm = create_inline_asm


def _memoized(function, key):
    results = {}

    def look_up(*arguments):
        if (known := key(*arguments)) not in results:
            results[known] = function(*arguments)
        return results[known]

    return look_up


def _speed_up_operations():
    """Gives the same values with less Python for each operation."""
    builder, general_binary_op = InterpreterBuilder, InterpreterBuilder.binary_op

    def binary_op(self, a, b, op):
        left, right = a.data, b.data
        wide = left.itemsize >= 4 and left.dtype is right.dtype  # Neither bool nor bf16.
        if wide or (op in _BITWISE and left.dtype == right.dtype == bool):
            return TensorHandle(op(left, right), a.dtype)
        return general_binary_op(self, a, b, op)

    def create_broadcast(self, x, shape):
        data = numpy.empty(shape, x.data.dtype)
        data[...] = x.data
        return TensorHandle(data, x.dtype.scalar)

    def create_splat(self, block, x):
        # A comparison's handle has its operands' type, but its result must remain a mask.
        dtype = bool if x.data.dtype == bool else interpreter._get_np_dtype(x.dtype)
        data = numpy.empty(sizes(block), dtype)
        data[...] = x.data
        return TensorHandle(data, x.dtype.scalar)

    def create_expand_dims(self, x, axis):
        return TensorHandle(x.data[(slice(None),) * axis + (None,)], x.dtype.scalar)

    def to_tensor(self, result, dtype):  # Of a reduction or a scan.
        like = result_type(self, result, dtype)
        data = numpy.array(result, ndmin=1).astype(like.handle.data.dtype)
        return op_cache.with_handle(like, TensorHandle(data, like.dtype))

    sizes = _memoized(lambda block: tuple(map(int, block.shape)), lambda block: block.name)
    result_type = _memoized(
        interpreter.ReduceScanOpInterface.to_tensor,
        lambda _, result, dtype: (numpy.shape(result), dtype.name),
    )
    builder.binary_op, builder.create_broadcast = binary_op, create_broadcast
    builder.create_splat, builder.create_expand_dims = create_splat, create_expand_dims
    interpreter.ReduceScanOpInterface.to_tensor = to_tensor
    interpreter._get_np_dtype = _memoized(interpreter._get_np_dtype, lambda dtype: dtype.name)
    interpreter._patch_attr = lambda owner, name, member, *_: setattr(
        owner, name, op_cache.cached(member)
    )
    # The interpreter computes overflow checks, and then ignores their results.
    shared = interpreter.interpreter_builder
    shared.options = replace(shared.options, sanitize_overflow=False)


def _speed_up_launches():
    """A launch would copy its tensors to the host and back, and patch and restore the language.

    These tensors are on the host already, and this process compiles nothing.
    """
    interpreter._patch_lang = _memoized(interpreter._patch_lang, lambda fn: fn.__module__)
    pointer_type = _memoized(interpreter._implicit_cvt, lambda x: x.dtype)
    scalar = functools.lru_cache(maxsize=None, typed=True)(interpreter._implicit_cvt)

    def convert(x):
        if not isinstance(x, torch.Tensor):
            return scalar(x) if isinstance(x, int) else interpreter._implicit_cvt(x)
        like, address = pointer_type(x), numpy.array([x.data_ptr()], numpy.uint64)
        return op_cache.with_handle(like, TensorHandle(address, like.type))

    @functools.cache
    def constexprs(function):
        return {
            name for name, of in inspect.get_annotations(function).items() if of is tl.constexpr
        }

    def run(kernel, *arguments, grid, warmup, **keywords):
        function, constant = kernel.rewrite(), constexprs(kernel.fn)
        interpreter._patch_lang(function)
        given = function.__code__.co_varnames[: function.__code__.co_argcount]
        positional = zip(given[: len(arguments)], arguments, strict=True)
        values = [x if name in constant else convert(x) for name, x in positional]
        named = {  # The other keywords are the compiler's options.
            name: x if name in constant else convert(x)
            for name, x in keywords.items()
            if name in given
        }
        builder, grid = interpreter.interpreter_builder, (*grid, 1, 1)[:3]
        builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*program)
            function(*values, **named)

    InterpretedFunction.run = run


def _extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize if x.numel() else 0)


def _check_bounds():
    """Each load and store must stay within one of the kernel's tensors, or an adapter's factors."""
    launch, extents = InterpretedFunction.run, []
    tables, put = weakref.WeakValueDictionary(), UpdateTable.put

    def noting_table(table, *given):
        tables[table.entries.data_ptr()] = table
        put(table, *given)

    def noting_extents(kernel, *arguments, **keywords):
        extents[:] = [_extent(x) for x in arguments if isinstance(x, torch.Tensor)]
        for table in [tables[x.start] for x in extents if x.start in tables]:
            for update in itertools.chain(*table.updates.values()):
                extents.extend(map(_extent, (update.down, update.up)))
        return launch(kernel, *arguments, **keywords)

    def check(name, pointers_at, mask_at):
        access = getattr(InterpreterBuilder, name)

        def checked(builder, *arguments):
            mask = arguments[mask_at].data.astype(bool, copy=False)
            addresses = arguments[pointers_at].data[mask]
            if addresses.size:
                low, high = addresses.item(addresses.argmin()), addresses.item(addresses.argmax())
                assert any(low in x and high in x for x in extents), f"{name} is out of bounds"
            return access(builder, *arguments)

        setattr(InterpreterBuilder, name, checked)

    InterpretedFunction.run, UpdateTable.put = noting_extents, noting_table
    check("create_masked_load", 0, 1)
    check("create_masked_store", 0, 2)
    check("create_atomic_rmw", 1, 3)
