"""Finds ids in mapped files and decodes their rows, in one pass over a batch."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from llvmlite import ir
from numba import float32, int64, types, uint8, uint32
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ...core.cpu import probe
from ...core.cpu.intrinsics import (
    I8,
    I16,
    I32,
    I64,
    advance,
    atomic_add,
    call_llvm,
    copy_bytes,
    lowest_bit,
    pointer,
    prefetch,
    shift_right,
    splat,
    stack_array,
    wrapping_multiply,
)
from ...core.cpu.launch import ARGS, Kernel, Pointer, compiled, inlined, next_task, threads_for
from ..storage.encoding import DTYPES, Encoding
from ..storage.parts import REMOVED, SPAN_BITS, Part
from ..storage.tensor_files import address_of
from .overlay import MARK_BITS, Overlay

# A plan is an int64 array: these fields, the overlay as one part, then the base's parts.
_ENCODING, _DIM, _ROW_BYTES, _PARTITIONS, _LAST_POSITION, _FALLBACK = range(6)
_MARKS, _PARTS, _CHANGES = range(6, 9)
_START, _MULTIPLIER, _DIRECTORY, _IDS, _COUNT, _ROWS, _STRIDE, _READY = range(8)
_PART_FIELDS = 8
_BASE = _CHANGES + _PART_FIELDS
_PLAN, _BATCH, _SIZE, _VECTORS, _FOUND, _UNREADY = range(ARGS, ARGS + 6)
_FLOAT32, _FLOAT16, _INT8 = map(DTYPES.index, ("float32", "float16", "int8"))
_F32 = ir.FloatType()

_ID_LANES, _VALUE_LANES = 4, 8
# Each step runs over a whole chunk, and asks for the next step's memory in a tight loop: that keeps
# more TLB misses in flight than one loop with staggered steps does.
_CHUNK = 256
_ROWS_AT_A_TIME = 8


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


@intrinsic
def _equal_ids(_: Any, address: Any, count: Any, id_: Any) -> Any:
    """Which of the first `count` of _ID_LANES int64s at `address` are `id_`. Reads no further."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = ir.VectorType(I64, _ID_LANES)
        counts, wanted = (splat(builder, value, _ID_LANES) for value in args[1:])
        present = builder.icmp_signed("<", vector(list(range(_ID_LANES))), counts)
        source = builder.inttoptr(args[0], vector.as_pointer())
        name = f"llvm.masked.load.v{_ID_LANES}i64.p0"
        ids = call_llvm(builder, name, vector, source, I32(8), present, vector(None))
        equal = builder.and_(builder.icmp_signed("==", ids, wanted), present)
        return builder.zext(builder.bitcast(equal, ir.IntType(_ID_LANES)), I64)

    return types.int64(types.int64, types.int64, types.int64), emit


def _widened(builder: Any, halves: Any) -> Any:
    """Finite float16s as float32s. Without F16C, LLVM's cast calls a library that Numba lacks."""
    lanes = halves.type.count
    words, floats = ir.VectorType(I32, lanes), ir.VectorType(_F32, lanes)
    if "+f16c" in _target_features():
        half = ir.VectorType(ir.HalfType(), lanes)
        return builder.fpext(builder.bitcast(halves, half), floats)

    def every(value: int) -> Any:
        return words([value] * lanes)

    bits = builder.sext(halves, words)
    magnitude = builder.and_(bits, every(0x7FFF))
    normal = builder.add(builder.shl(magnitude, every(13)), every(112 << 23))
    tiny = builder.fmul(builder.sitofp(magnitude, floats), floats([2.0**-24] * lanes))
    is_tiny = builder.icmp_signed("<", magnitude, every(0x400))
    value = builder.select(is_tiny, builder.bitcast(tiny, words), normal)
    return builder.bitcast(builder.or_(value, builder.and_(bits, every(-(2**31)))), floats)


def _target_features() -> list[str]:
    return cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@intrinsic(prefer_literal=True)
def _decode_lanes(
    _: Any, encoding: Any, lanes: Any, vector: Any, row: Any, at: Any, terms: Any
) -> Any:
    """Write `vector[at : at + lanes]` from the row at the address `row`."""
    if not all(isinstance(value, types.IntegerLiteral) for value in (encoding, lanes)):
        return None
    element, width = (_F32, I16, I8)[encoding.literal_value], lanes.literal_value

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        floats = ir.VectorType(_F32, width)
        source = builder.add(args[3], builder.mul(args[4], I64(4 >> encoding.literal_value)))
        values = _load(builder, source, ir.VectorType(element, width))
        if element is I16:
            values = _widened(builder, values)
        elif element is I8:
            scale, low = (splat(builder, builder.extract_value(args[5], i), width) for i in (0, 1))
            values = builder.fadd(builder.fmul(builder.uitofp(values, floats), scale), low)
        target = builder.bitcast(builder.gep(args[2], [args[4]]), floats.as_pointer())
        builder.store(values, target, align=4)
        return context.get_dummy_value()

    pair = types.UniTuple(types.float32, 2)
    return types.void(encoding, lanes, vector, types.int64, types.int64, pair), emit


@intrinsic
def _float_at(_: Any, address: Any) -> Any:
    """The float32 at an address that need not be aligned."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _load(builder, args[0], _F32)

    return types.float32(types.int64), emit


@inlined
def _part_at(parts: Pointer, count: int, position: int) -> int:
    """The offset of the last of `count` parts that starts at or before `position`."""
    at = 0
    while count > 1:
        half = count >> 1
        middle = at + half * _PART_FIELDS
        at = middle if parts[middle + _START] <= position else at
        count -= half
    return at


@compiled
def _search(
    parts: Pointer, count: int, batch: Pointer, positions: Pointer, size: int, rows: Pointer
) -> int:
    """Write the address of each id's row, or 0. Returns 0 if a span has not been checked yet."""
    owners, entries = stack_array(_CHUNK), stack_array(_CHUNK)
    begins, lengths, ready = stack_array(_CHUNK), stack_array(_CHUNK), 1
    for i in range(size):
        owners[i] = _part_at(parts, count, positions[i])
        part = advance(parts, owners[i])
        slot = shift_right(wrapping_multiply(positions[i] - part[_START], part[_MULTIPLIER]), 32)
        ready &= pointer(part[_READY], uint8)[slot >> SPAN_BITS]
        entries[i] = part[_DIRECTORY] + 4 * slot
    if not ready:
        return 0

    for i in range(size):
        entry = pointer(entries[i], uint32)
        begins[i], lengths[i] = entry[0], entry[1]
    for i in range(size):
        part = advance(parts, owners[i])
        # Clamped, so that not even a file that is overwritten in use leads outside its mapping.
        lengths[i] = min(lengths[i], part[_COUNT]) - begins[i]
        entries[i] = part[_IDS] + 8 * begins[i]
    for i in range(size):
        prefetch(pointer(entries[i], int64), 0)
        prefetch(pointer(entries[i], int64), lengths[i] - 1)

    for i in range(size):
        part, at = advance(parts, owners[i]), 0
        mask = _equal_ids(entries[i], lengths[i], batch[i])
        while lengths[i] - at > _ID_LANES and not mask:
            at += _ID_LANES
            mask = _equal_ids(entries[i] + 8 * at, lengths[i] - at, batch[i])
        row = begins[i] + at + lowest_bit(mask)
        rows[i] = (part[_ROWS] + row * part[_STRIDE]) & -int64(mask != 0)
    return 1


@compiled
def _apply_changes(
    plan: Pointer, batch: Pointer, positions: Pointer, size: int, rows: Pointer
) -> None:
    """Let the deltas' rows and removals win. The overlay's marks spare most ids the search."""
    places, ids = stack_array(_CHUNK), stack_array(_CHUNK)
    marked, changes = stack_array(_CHUNK), stack_array(_CHUNK)
    marks, multiplier, count = pointer(plan[_MARKS], uint8), plan[_CHANGES + _MULTIPLIER], 0
    for i in range(size):
        bit = shift_right(wrapping_multiply(positions[i], multiplier), 32 - MARK_BITS)
        changes[i] = int64(marks[bit >> 3]) >> (bit & 7)
    for i in range(size):
        places[count], ids[count], marked[count] = i, batch[i], positions[i]
        count += changes[i] & 1
    _search(advance(plan, _CHANGES), 1, ids, marked, count, changes)
    for i in range(count):
        if changes[i]:
            rows[places[i]] = pointer(changes[i], int64)[0]


@inlined
def _decode(encoding: int, row: int, dim: int, vector: Pointer) -> None:
    whole, terms = dim & -_VALUE_LANES, (float32(0), float32(0))
    if encoding == _FLOAT32:
        for at in range(0, whole, _VALUE_LANES):
            _decode_lanes(_FLOAT32, _VALUE_LANES, vector, row, at, terms)
        for at in range(whole, dim):
            _decode_lanes(_FLOAT32, 1, vector, row, at, terms)
    elif encoding == _FLOAT16:
        for at in range(0, whole, _VALUE_LANES):
            _decode_lanes(_FLOAT16, _VALUE_LANES, vector, row, at, terms)
        for at in range(whole, dim):
            _decode_lanes(_FLOAT16, 1, vector, row, at, terms)
    else:
        terms = _float_at(row + dim), _float_at(row + dim + 4)
        for at in range(0, whole, _VALUE_LANES):
            _decode_lanes(_INT8, _VALUE_LANES, vector, row, at, terms)
        for at in range(whole, dim):
            _decode_lanes(_INT8, 1, vector, row, at, terms)


@compiled
def _look_up_chunk(
    plan: Pointer, batch: Pointer, size: int, vectors: Pointer, found: Pointer
) -> int:
    """Returns 0 if a span has not been checked yet."""
    positions, rows = stack_array(_CHUNK), stack_array(_CHUNK)
    encoding, dim, row_bytes = plan[_ENCODING], plan[_DIM], plan[_ROW_BYTES]
    partitions = plan[_PARTITIONS]
    for i in range(size):
        hashed = shift_right(probe.id_hash(batch[i]), 32)
        positions[i] = hashed if partitions else min(max(batch[i], 0), plan[_LAST_POSITION])
    if not _search(advance(plan, _BASE), plan[_PARTS], batch, positions, size, rows):
        return 0
    if plan[_CHANGES + _COUNT]:
        _apply_changes(plan, batch, positions, size, rows)
    for i in range(size):
        fallback = plan[_FALLBACK] + probe.scale(positions[i], partitions) * row_bytes
        found[i] = rows[i] != REMOVED
        rows[i] = rows[i] if rows[i] != REMOVED else fallback

    for start in range(0, size + _ROWS_AT_A_TIME, _ROWS_AT_A_TIME):
        for i in range(start, min(start + _ROWS_AT_A_TIME, size)):
            for line in range(0, min(row_bytes, 512), 64):
                prefetch(pointer(rows[i], uint8), line)
            prefetch(pointer(rows[i], uint8), row_bytes - 1)
        for i in range(max(start - _ROWS_AT_A_TIME, 0), min(start, size)):
            _decode(encoding, rows[i], dim, advance(vectors, i * dim))
    return 1


@Kernel
def _look_up_kernel(job: Pointer) -> None:
    plan = pointer(job[_PLAN], int64)
    while True:
        task = next_task(job)
        if task < 0:
            return
        at = task * _CHUNK
        batch = advance(pointer(job[_BATCH], int64), at)
        vectors = advance(pointer(job[_VECTORS], float32), at * plan[_DIM])
        found = advance(pointer(job[_FOUND], uint8), at)
        if not _look_up_chunk(plan, batch, min(_CHUNK, job[_SIZE] - at), vectors, found):
            atomic_add(job, _UNREADY, 1)


@Kernel
def _copy_kernel(job: Pointer) -> None:
    addresses, count = pointer(job[ARGS], int64), job[ARGS + 1]
    rows, row_bytes = pointer(job[ARGS + 2], uint8), job[ARGS + 3]
    for i in range(count):
        copy_bytes(advance(rows, i * row_bytes), pointer(addresses[i], uint8), row_bytes)


def make_plan(
    encoding: Encoding,
    partitions: int,
    positions: range,
    fallback: np.ndarray,
    changes: Overlay,
    base: Sequence[Part],
) -> np.ndarray:
    """A table as the kernel sees it. The caller keeps the arguments alive."""
    fields = [DTYPES.index(encoding.dtype), encoding.dim, encoding.row_bytes, partitions]
    fields += [positions[-1], address_of(fallback), address_of(changes.marks), len(base)]
    fields += _part_fields(changes, changes.addresses)
    for part in base:
        fields += _part_fields(part, cast(np.ndarray, part.vectors))
    return np.array(fields, np.int64)


def _part_fields(part: Part | Overlay, rows: np.ndarray) -> list[int]:
    index = [address_of(part.directory), address_of(part.ids), len(part.ids)]
    values = [address_of(rows), rows.strides[0], address_of(part.ready)]
    return [part.slots.start, part.slots.multiplier, *index, *values]


def look_up(plan: int, ids: torch.Tensor, vectors: torch.Tensor, found: torch.Tensor) -> bool:
    """Fill `vectors` and `found`, unless the ids lead to a span that has not been checked."""
    size = ids.numel()
    args = (plan, ids.data_ptr(), size, vectors.data_ptr(), found.data_ptr(), 0)
    return not _look_up_kernel(args, -(-size // _CHUNK), threads_for(4 * size))[_UNREADY]


def copy_rows(addresses: np.ndarray, row_bytes: int) -> np.ndarray:
    """uint8[n, row_bytes]: the stored rows at these addresses."""
    addresses = np.ascontiguousarray(addresses)
    rows = np.empty((len(addresses), row_bytes), np.uint8)
    _copy_kernel((address_of(addresses), len(rows), address_of(rows), row_bytes))
    return rows
