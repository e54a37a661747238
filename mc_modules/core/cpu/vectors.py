"""Whole buckets and history sets as LLVM vectors, which compile to the host's SIMD instructions.

Lanes are 32 bits at most and loads are whole: AVX2 is slow at masks and at 64-bit comparisons.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..layout import BUCKET_ROWS
from ..policies import AGE_SHIFT, FREQUENCY, LRU, MAX_AGE
from ..state import COUNT_BITS, HISTORY_WAYS, MAX_COUNT, MAX_REMEMBERED
from .intrinsics import I8, I16, I32, I64, call_llvm, splat

INT32_MAX = 2**31 - 1
MANTISSA_BITS = 23
FLOAT_ONE = 127 << MANTISSA_BITS
# The order in which one AVX2 shuffle takes the low halves of eight int64.
_SHUFFLED = [8 * (i // 8) + (0, 1, 4, 5, 2, 3, 6, 7)[i % 8] for i in range(2 * BUCKET_ROWS)]


def _to_bits(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), I64)


def _load(builder: Any, base: Any, index: Any, vector: Any, skipped_bytes: int = 0) -> Any:
    address = builder.bitcast(builder.gep(base, [index]), I8.as_pointer())
    address = builder.gep(address, [I64(skipped_bytes)])
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)


@intrinsic
def equal_tags(_: Any, tags: Any, first_row: Any, tag: Any) -> Any:
    """Bit `i` tells whether `tags[first_row + i]` is `tag`, for a full bucket."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bucket = _load(builder, args[0], args[1], ir.VectorType(I16, BUCKET_ROWS))
        wanted = splat(builder, builder.trunc(args[2], I16), BUCKET_ROWS)
        return _to_bits(builder, builder.icmp_signed("==", bucket, wanted))

    return types.int64(tags, types.int64, types.int64), emit


@intrinsic
def search_history(_: Any, history: Any, first: Any, fingerprint: Any) -> Any:
    """Two masks over a full history set: the entries with this fingerprint, and the empty ones."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entries = _load(builder, args[0], args[1], ir.VectorType(I32, HISTORY_WAYS))
        wanted = splat(builder, builder.trunc(args[2], I32), HISTORY_WAYS)
        prints = builder.lshr(entries, entries.type([8] * HISTORY_WAYS))
        empty = _to_bits(builder, builder.icmp_signed("==", entries, entries.type(None)))
        same = _to_bits(builder, builder.icmp_signed("==", prints, wanted))
        masks = [builder.and_(same, builder.not_(empty)), empty]
        return context.make_tuple(builder, signature.return_type, masks)

    return types.UniTuple(types.int64, 2)(history, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def weakest_lane(_: Any, ranking: Any, uses: Any, buckets: Any, terms: Any) -> Any:
    """`victims.weakest_row` for two full buckets and a step under INT32_MAX: 0 to 63, or -1.

    `terms` is (step, hold, near, far), each an int32.
    """
    if not isinstance(ranking, types.IntegerLiteral):
        return None
    lanes = 2 * BUCKET_ROWS
    vector = ir.VectorType(I32, lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def every(value: int) -> Any:
            return vector([value] * lanes)

        def at_most(values: Any, limit: int) -> Any:
            return call_llvm(builder, f"llvm.smin.v{lanes}i32", vector, values, every(limit))

        def least(values: Any, kind: str) -> Any:
            return call_llvm(builder, f"llvm.vector.reduce.{kind}.v{lanes}i32", I32, values)

        def logarithm(values: Any) -> Any:
            floats = builder.sitofp(values, ir.VectorType(ir.FloatType(), lanes))
            return builder.bitcast(floats, vector)

        def field(first_bit: int) -> Any:
            """32 bits of each row's uses. It reads past the bucket, but a row always follows."""
            starts = (builder.extract_value(args[2], index) for index in range(2))
            halves = [_load(builder, args[1], start, vector, first_bit // 8) for start in starts]
            return builder.shuffle_vector(*halves, vector([2 * lane for lane in _SHUFFLED]))

        step, hold, near, far = (
            splat(builder, builder.trunc(builder.extract_value(args[3], index), I32), lanes)
            for index in range(4)
        )
        ages = builder.sub(step, field(COUNT_BITS))
        losers = builder.icmp_signed("<", ages, hold)
        ages = at_most(ages, MAX_AGE)
        nobody = None
        if ranking.literal_value != LRU:
            scores = builder.and_(field(0), every(MAX_COUNT))
            if ranking.literal_value == FREQUENCY:
                fine_ages = builder.shl(ages, every(AGE_SHIFT))
                scores = logarithm(at_most(scores, MAX_REMEMBERED))
                for term in (near, far):
                    scores = builder.sub(scores, logarithm(builder.add(fine_ages, term)))
            # Frequency scores are all under -1 and over -2^32, so they keep their order unsigned.
            scores = builder.or_(scores, builder.sext(losers, vector))
            lowest = least(scores, "umin")
            nobody = builder.icmp_signed("==", lowest, I32(-1))
            losers = builder.icmp_signed("!=", scores, splat(builder, lowest, lanes))
        keys = builder.or_(builder.shl(ages, every(6)), vector([63 - i for i in _SHUFFLED]))
        oldest = least(builder.select(losers, every(0), keys), "umax")
        nobody = nobody or builder.icmp_signed("==", oldest, I32(0))
        lane = builder.zext(builder.and_(builder.not_(oldest), I32(63)), I64)
        return builder.select(nobody, I64(-1), lane)

    pair, four = (types.UniTuple(types.int64, size) for size in (2, 4))
    return types.int64(ranking, uses, pair, four), emit
