"""What Numba lacks: raw pointers, stack arrays, prefetch, atomics and bit counts."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with `value` in every lane."""
    single = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(I32, lanes)(None))


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """An address as a pointer to `dtype`. Indexing it is 64-bit and unchecked."""
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


@intrinsic
def address_of(_: Any, base: Any) -> Any:
    """A pointer as an address."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], I64)

    return types.int64(base), emit


@intrinsic
def advance(_: Any, base: Any, count: Any) -> Any:
    """`base + count`, in elements."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return base(base, types.int64), emit


@intrinsic(prefer_literal=True)
def stack_array(_: Any, size: Any) -> Any:
    """int64[size] on the stack. The compiler knows that nothing aliases it, and so vectorises."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, I64, size=size.literal_value)

    return types.CPointer(types.int64)(size), emit


@intrinsic
def prefetch(_: Any, base: Any, index: Any) -> Any:
    """Start loading the cache line of `base[index]`. Any address is safe."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), I8.as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))
        return context.get_dummy_value()

    return types.void(base, types.int64), emit


@intrinsic
def atomic_add(_: Any, base: Any, index: Any, amount: Any) -> Any:
    """Add to the int64 `base[index]`, and return its old value."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "monotonic")

    return types.int64(base, types.int64, types.int64), emit


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """`memcpy` between two pointers."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        cgutils.raw_memcpy(builder, args[0], args[1], args[2], 1)
        return context.get_dummy_value()

    return types.void(target, source, types.int64), emit


@intrinsic
def shift_right(_: Any, value: Any, bits: Any) -> Any:
    """A logical shift of an int64. Kernels avoid uint64, which Numba mixes with int64 as float."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.lshr(*args)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def wrapping_add(_: Any, left: Any, right: Any) -> Any:
    """`left + right` modulo 2^64. Numba's own operator lets LLVM assume that it cannot overflow."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.add(*args)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def wrapping_multiply(_: Any, left: Any, right: Any) -> Any:
    """`left * right` modulo 2^64."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.mul(*args)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    """The index of the lowest set bit, or 64."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.cttz(args[0], I1(0))

    return types.int64(types.int64), emit


@intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    """The number of set bits."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit


@intrinsic
def unlikely(_: Any, condition: Any) -> Any:
    """`condition`, with a hint to keep what it guards out of the hot path."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return call_llvm(builder, "llvm.expect.i1", I1, args[0], I1(0))

    return types.boolean(types.boolean), emit
