"""Whole buckets and history sets as LLVM vectors, which compile to the host's SIMD instructions."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..layout import BUCKET_ROWS
from ..policies import AGE_SHIFT, FREQUENCY, LFU, MAX_AGE
from ..state import COUNT_BITS, HISTORY_WAYS, MAX_COUNT, MAX_REMEMBERED
from .intrinsics import I1, I16, I32, I64, call_llvm

HELD = 2**63 - 1


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(I32, lanes)(None))


def _minimum(builder: Any, vector: Any, limit: int) -> Any:
    limits = vector.type([limit] * vector.type.count)
    return builder.select(builder.icmp_signed("<", vector, limits), vector, limits)


def _to_bits(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), I64)


def _load_lanes(builder: Any, base: Any, index: Any, width: Any, lanes: int) -> tuple[Any, Any]:
    """The `width` elements from `base[index]` on, and which lanes hold one. Reads no further."""
    element = base.type.pointee
    vector = ir.VectorType(element, lanes)
    bits = builder.sub(builder.shl(I64(1), width), I64(1))
    present = builder.bitcast(builder.trunc(bits, ir.IntType(lanes)), ir.VectorType(I1, lanes))
    address = builder.bitcast(builder.gep(base, [index]), vector.as_pointer())
    name = f"llvm.masked.load.v{lanes}i{element.width}.p0"
    alignment = I32(element.width // 8)
    return call_llvm(builder, name, vector, address, alignment, present, vector(None)), present


@intrinsic
def equal_tags(_: Any, tags: Any, first_row: Any, tag: Any) -> Any:
    """Bit `i` tells whether `tags[first_row + i]` is `tag`, for a full bucket."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = ir.VectorType(I16, BUCKET_ROWS)
        address = builder.bitcast(builder.gep(args[0], [args[1]]), vector.as_pointer())
        wanted = _splat(builder, builder.trunc(args[2], I16), BUCKET_ROWS)
        return _to_bits(builder, builder.icmp_signed("==", builder.load(address, align=2), wanted))

    return types.int64(tags, types.int64, types.int64), emit


@intrinsic
def search_history(_: Any, history: Any, first: Any, width: Any, fingerprint: Any) -> Any:
    """Two masks over a history set: the entries with this fingerprint, and the empty ones."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entries, present = _load_lanes(builder, args[0], args[1], args[2], HISTORY_WAYS)
        wanted = _splat(builder, builder.trunc(args[3], I32), HISTORY_WAYS)
        prints = builder.lshr(entries, entries.type([8] * HISTORY_WAYS))
        used = builder.icmp_signed("!=", entries, entries.type(None))
        same = builder.and_(builder.icmp_signed("==", prints, wanted), used)
        masks = [_to_bits(builder, flags) for flags in (same, builder.xor(present, used))]
        return context.make_tuple(builder, signature.return_type, masks)

    return types.UniTuple(types.int64, 2)(history, *[types.int64] * 3), emit


@intrinsic(prefer_literal=True)
def weakest(
    _: Any, ranking: Any, uses: Any, first_row: Any, width: Any, step: Any, hold: Any, terms: Any
) -> Any:
    """The least `score << 32 | (MAX_AGE - age) << 5 | lane` in a bucket, or HELD if all are held.

    `terms` is (near, far). The bits of a float32 are a piecewise linear logarithm of its value,
    so the frequency score's quotient is two subtractions, exact on every back end.
    """
    if not isinstance(ranking, types.IntegerLiteral):
        return None
    wide, narrow = ir.VectorType(I64, BUCKET_ROWS), ir.VectorType(I32, BUCKET_ROWS)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def every(kind: Any, value: int) -> Any:
            return kind([value] * BUCKET_ROWS)

        def logarithm(vector: Any) -> Any:
            floats = builder.sitofp(vector, ir.VectorType(ir.FloatType(), BUCKET_ROWS))
            return builder.bitcast(floats, narrow)

        words, present = _load_lanes(builder, args[1], args[2], args[3], BUCKET_ROWS)
        stamps = builder.lshr(words, every(wide, COUNT_BITS))
        ages = builder.sub(_splat(builder, args[4], BUCKET_ROWS), stamps)
        released = builder.icmp_signed(">=", ages, _splat(builder, args[5], BUCKET_ROWS))
        ages = builder.trunc(_minimum(builder, ages, MAX_AGE), narrow)
        counts = builder.and_(builder.trunc(words, narrow), every(narrow, MAX_COUNT))
        scores = counts if ranking.literal_value == LFU else narrow(None)
        if ranking.literal_value == FREQUENCY:
            scores = logarithm(_minimum(builder, counts, MAX_REMEMBERED))
            fine_ages = builder.shl(ages, every(narrow, AGE_SHIFT))
            for index in range(2):
                term = builder.trunc(builder.extract_value(args[6], index), I32)
                factor = builder.add(fine_ages, _splat(builder, term, BUCKET_ROWS))
                scores = builder.sub(
                    scores, builder.sub(logarithm(factor), every(narrow, 127 << 23))
                )
        youth = builder.shl(builder.sub(every(narrow, MAX_AGE), ages), every(narrow, 5))
        ties = builder.zext(builder.or_(youth, narrow(list(range(BUCKET_ROWS)))), wide)
        keys = builder.or_(builder.shl(builder.sext(scores, wide), every(wide, 32)), ties)
        keys = builder.select(builder.and_(released, present), keys, every(wide, HELD))
        return call_llvm(builder, f"llvm.vector.reduce.smin.v{BUCKET_ROWS}i64", I64, keys)

    return types.int64(ranking, uses, *[types.int64] * 4, types.UniTuple(types.int64, 2)), emit
