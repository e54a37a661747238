"""What Numba lacks: raw pointers, stack arrays, prefetch, atomics, bit counts and vectors.

LLVM's vectors compile to the host's SIMD instructions. Their lanes are 32 bits at most and their
loads are whole: AVX2 is slow at masks and at 64-bit comparisons.
"""

from collections.abc import Callable
from functools import wraps

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import boolean, int64, types, void
from numba.core import cgutils
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
POINTER = types.voidptr  # among an instruction's parameters, a pointer to any type

Emitter = Callable[..., Value | None]
Definition = tuple[Signature, Emitter]  # what an intrinsic makes of the types of its arguments


def instruction(result: types.Type, *parameters: types.Type) -> Callable[[Emitter], Callable]:
    """Decorates `emit(builder, *values)`, so that kernels can call it with those values."""

    def decorate(emit: Emitter) -> Callable:
        @wraps(emit)
        def define(_: Context, *given: types.Type) -> Definition:
            pairs = zip(parameters, given, strict=True)
            signature = result(*(own if wanted is POINTER else wanted for wanted, own in pairs))
            return signature, lambda _context, builder, _signature, values: emit(builder, *values)

        return intrinsic(define)

    return decorate


def call_llvm(builder: IRBuilder, name: str, result: ir.Type, *args: Value) -> Value:
    """Emit a call of the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def splat(builder: IRBuilder, value: Value, lanes: int) -> Value:
    """Emit a vector with `value` in every lane."""
    single = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(I32, lanes)(None))


def load_vector(
    builder: IRBuilder, base: Value, index: Value, vector: ir.VectorType, skipped_bytes: int = 0
) -> Value:
    """Emit an unaligned load from `base[index]` on."""
    address = builder.bitcast(builder.gep(base, [index]), I8.as_pointer())
    address = builder.gep(address, [I64(skipped_bytes)])
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)


def equal_lanes(builder: IRBuilder, vector: Value, value: Value) -> Value:
    """Emit an int64 whose bit `i` tells whether lane `i` is the int64 `value`, cut to its width."""
    lanes = vector.type.count
    wanted = splat(builder, builder.trunc(value, vector.type.element), lanes)
    flags = builder.icmp_signed("==", vector, wanted)
    return builder.zext(builder.bitcast(flags, ir.IntType(lanes)), I64)


@intrinsic
def pointer(_: Context, address: types.Type, dtype: types.NumberClass) -> Definition:
    """An address as a pointer to `dtype`. Indexing it is 64-bit and unchecked."""
    result = types.CPointer(dtype.dtype)
    return result(int64, dtype), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(result)
    )


@intrinsic
def advance(_: Context, base: types.CPointer, count: types.Type) -> Definition:
    """`base + count`, in elements."""
    return base(base, int64), lambda _c, builder, _s, values: builder.gep(values[0], values[1:])


@intrinsic(prefer_literal=True)
def stack_array(_: Context, size: types.Type) -> Definition | None:
    """int64[size] on the stack. The compiler knows that nothing aliases it, and so vectorises."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    signature, length = types.CPointer(int64)(size), size.literal_value
    return signature, lambda _context, builder, *_: cgutils.alloca_once(builder, I64, size=length)


@instruction(int64, POINTER)
def address_of(builder: IRBuilder, base: Value) -> Value:
    """A pointer as an address."""
    return builder.ptrtoint(base, I64)


@instruction(void, POINTER, int64)
def prefetch(builder: IRBuilder, base: Value, index: Value) -> None:
    """Start loading the cache line of `base[index]`. No address can fault."""
    address = builder.bitcast(builder.gep(base, [index]), I8.as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@instruction(int64, POINTER, int64, int64)
def atomic_add(builder: IRBuilder, base: Value, index: Value, amount: Value) -> Value:
    """Add to the int64 `base[index]`, and return its old value."""
    return builder.atomic_rmw("add", builder.gep(base, [index]), amount, "monotonic")


@instruction(void, POINTER, POINTER, int64)
def copy_bytes(builder: IRBuilder, target: Value, source: Value, size: Value) -> None:
    """`memcpy`."""
    cgutils.raw_memcpy(builder, target, source, size, 1)


@instruction(int64, int64, int64)
def shift_right(builder: IRBuilder, value: Value, bits: Value) -> Value:
    """A logical shift of an int64. Kernels avoid uint64, which Numba mixes with int64 as float."""
    return builder.lshr(value, bits)


@instruction(int64, int64, int64)
def wrapping_add(builder: IRBuilder, left: Value, right: Value) -> Value:
    """`left + right` modulo 2^64. Numba's own operator lets LLVM assume that it cannot overflow."""
    return builder.add(left, right)


@instruction(int64, int64, int64)
def wrapping_multiply(builder: IRBuilder, left: Value, right: Value) -> Value:
    """`left * right` modulo 2^64."""
    return builder.mul(left, right)


@instruction(int64, int64)
def lowest_bit(builder: IRBuilder, mask: Value) -> Value:
    """The index of the lowest set bit, or 64."""
    return builder.cttz(mask, I1(0))


@instruction(int64, int64)
def count_bits(builder: IRBuilder, mask: Value) -> Value:
    """The number of set bits."""
    return builder.ctpop(mask)


@instruction(boolean, boolean)
def unlikely(builder: IRBuilder, condition: Value) -> Value:
    """`condition`, with a hint to keep what it guards out of the hot path."""
    return call_llvm(builder, "llvm.expect.i1", I1, condition, I1(0))
