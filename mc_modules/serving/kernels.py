"""Finds ids in mapped files, decodes their rows and sums their bags, for all tables at once."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import cast

import numpy as np
import torch
from llvmlite import ir
from numba import float32, int64, types, uint8, uint32
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from ..core.cpu import probe
from ..core.cpu.intrinsics import (
    I8,
    I16,
    I32,
    I64,
    advance,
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
from ..core.cpu.launch import ARGS, Kernel, Pointer, compiled, inlined, next_task, threads_for
from .encoding import DTYPES, Encoding
from .manifest import TableSpec
from .order import all_positions
from .segments import MARK_BITS, REMOVED, SPAN_BITS, DeltaIndex, Segment
from .tensor_files import address_of

# A table is an int64 array: these fields, the deltas' index as one segment, then the base's.
_ENCODING, _DIM, _ROW_BYTES, _PARTITIONS, _LAST_POSITION, _FALLBACK = range(6)
_MARKS, _SEGMENTS, _DELTAS = range(6, 9)
_START, _MULTIPLIER, _DIRECTORY, _IDS, _COUNT, _ROWS, _STRIDE, _READY = range(8)
_SEGMENT_FIELDS = 8
_BASE = _DELTAS + _SEGMENT_FIELDS
# A job: these fields, then each lookup's fault, table, first column, whether it takes means, and
# first bag (or id, if there are no offsets), and then where the last lookup's bags end.
_BATCH, _OFFSETS, _SCALES, _VECTORS, _WIDTH, _FOUND, _LOOKUPS, _FAULTS = range(ARGS, ARGS + 8)
UNCHECKED, MISSING = 1, 2  # the bits of a fault: a span is not ready; a row is out of range
_FLOAT32, _FLOAT16, _INT8 = map(DTYPES.index, ("float32", "float16", "int8"))
_F32 = ir.FloatType()
_Values = Sequence[ir.Value]
_Intrinsic = tuple[Signature, Callable[..., ir.Value]]  # its types, and what emits its code

_ID_LANES, _VALUE_LANES = 4, 8
# Each step runs over a whole chunk, and asks for the next step's memory as it goes: that keeps
# more TLB misses in flight than one loop with staggered steps does.
_CHUNK = 256
_ROWS_AT_A_TIME = 8


def _load(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


@intrinsic
def _equal_ids(_: Context, address: types.Type, count: types.Type, id_: types.Type) -> _Intrinsic:
    """Which of the first `count` of _ID_LANES int64s at `address` are `id_`. Reads no further."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: _Values) -> ir.Value:
        vector = ir.VectorType(I64, _ID_LANES)
        counts, wanted = (splat(builder, value, _ID_LANES) for value in args[1:])
        present = builder.icmp_signed("<", vector(list(range(_ID_LANES))), counts)
        source = builder.inttoptr(args[0], vector.as_pointer())
        name = f"llvm.masked.load.v{_ID_LANES}i64.p0"
        ids = call_llvm(builder, name, vector, source, I32(8), present, vector(None))
        equal = builder.and_(builder.icmp_signed("==", ids, wanted), present)
        return builder.zext(builder.bitcast(equal, ir.IntType(_ID_LANES)), I64)

    return types.int64(types.int64, types.int64, types.int64), emit


def _widened(builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    """Finite float16s as float32s. Without F16C, LLVM's cast calls a library that Numba lacks."""
    lanes = halves.type.count
    words, floats = ir.VectorType(I32, lanes), ir.VectorType(_F32, lanes)
    if "+f16c" in _target_features():
        half = ir.VectorType(ir.HalfType(), lanes)
        return builder.fpext(builder.bitcast(halves, half), floats)

    def every(value: int) -> ir.Constant:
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
    _: Context,
    encoding: types.Type,
    lanes: types.Type,
    vector: types.Type,
    row: types.Type,
    at: types.Type,
    terms: types.Type,
    adds: types.Type,
) -> _Intrinsic | None:
    """Write `vector[at : at + lanes]` from the row at the address `row`.

    `terms` are an int8 row's scale and offset, and its factor. It `adds` to a sum, or starts one.
    """
    if not all(isinstance(value, types.IntegerLiteral) for value in (encoding, lanes)):
        return None
    element, width = (_F32, I16, I8)[encoding.literal_value], lanes.literal_value

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: _Values) -> ir.Value:
        floats = ir.VectorType(_F32, width)
        source = builder.add(args[3], builder.mul(args[4], I64(4 >> encoding.literal_value)))
        values = _load(builder, source, ir.VectorType(element, width))
        scale, low, factor = (
            splat(builder, builder.extract_value(args[5], i), width) for i in range(3)
        )
        if element is I16:
            values = _widened(builder, values)
        elif element is I8:
            values = builder.fadd(builder.fmul(builder.uitofp(values, floats), scale), low)
        target = builder.bitcast(builder.gep(args[2], [args[4]]), floats.as_pointer())
        with builder.if_else(args[6]) as (adding, writing):
            with adding:  # rounded once, as in PyTorch's bags
                name, old = f"llvm.fmuladd.v{width}f32", builder.load(target, align=4)
                builder.store(call_llvm(builder, name, floats, values, factor, old), target, 4)
            with writing:
                builder.store(builder.fmul(values, factor), target, align=4)
        return context.get_dummy_value()

    three = types.UniTuple(types.float32, 3)
    return types.void(encoding, lanes, vector, int64, int64, three, types.boolean), emit


@intrinsic
def _float_at(_: Context, address: types.Type) -> _Intrinsic:
    """The float32 at an address that need not be aligned."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: _Values) -> ir.Value:
        return _load(builder, args[0], _F32)

    return types.float32(types.int64), emit


@inlined
def _segment_at(segments: Pointer, count: int, position: int) -> int:
    """The offset of the last of `count` segments that starts at or before `position`."""
    at = 0
    while count > 1:
        half = count >> 1
        middle = at + half * _SEGMENT_FIELDS
        at = middle if segments[middle + _START] <= position else at
        count -= half
    return at


@compiled
def _search(
    segments: Pointer, count: int, batch: Pointer, positions: Pointer, size: int, rows: Pointer
) -> int:
    """Write the address of each id's row, or 0. Returns 0 if a span has not been checked yet."""
    owners, entries = stack_array(_CHUNK), stack_array(_CHUNK)
    begins, lengths, ready = stack_array(_CHUNK), stack_array(_CHUNK), 1
    for i in range(size):
        owners[i] = _segment_at(segments, count, positions[i])
        segment = advance(segments, owners[i])
        slot = shift_right(
            wrapping_multiply(positions[i] - segment[_START], segment[_MULTIPLIER]), 32
        )
        ready &= pointer(segment[_READY], uint8)[slot >> SPAN_BITS]
        entries[i] = segment[_DIRECTORY] + 4 * slot
        prefetch(pointer(entries[i], uint8), 0)
    if not ready:
        return 0

    for i in range(size):
        entry = pointer(entries[i], uint32)
        begins[i], lengths[i] = entry[0], entry[1]
    for i in range(size):
        segment = advance(segments, owners[i])
        # Clamped, so that not even a file that is overwritten in use leads outside its mapping.
        lengths[i] = min(lengths[i], segment[_COUNT]) - begins[i]
        entries[i] = segment[_IDS] + 8 * begins[i]
        prefetch(pointer(entries[i], int64), 0)
        prefetch(pointer(entries[i], int64), lengths[i] - 1)

    for i in range(size):
        segment, at = advance(segments, owners[i]), 0
        mask = _equal_ids(entries[i], lengths[i], batch[i])
        while lengths[i] - at > _ID_LANES and not mask:
            at += _ID_LANES
            mask = _equal_ids(entries[i] + 8 * at, lengths[i] - at, batch[i])
        row = begins[i] + at + lowest_bit(mask)
        rows[i] = (segment[_ROWS] + row * segment[_STRIDE]) & -int64(mask != 0)
        prefetch(pointer(rows[i], uint8), 0)
    return 1


@compiled
def _apply_deltas(
    table: Pointer, batch: Pointer, positions: Pointer, size: int, rows: Pointer
) -> None:
    """Let the deltas' rows and removals win. The index's marks spare most ids the search."""
    places, ids = stack_array(_CHUNK), stack_array(_CHUNK)
    marked, changes = stack_array(_CHUNK), stack_array(_CHUNK)
    marks, multiplier, count = pointer(table[_MARKS], uint8), table[_DELTAS + _MULTIPLIER], 0
    for i in range(size):
        bit = shift_right(wrapping_multiply(positions[i], multiplier), 32 - MARK_BITS)
        changes[i] = int64(marks[bit >> 3]) >> (bit & 7)
    for i in range(size):
        places[count], ids[count], marked[count] = i, batch[i], positions[i]
        count += changes[i] & 1
    _search(advance(table, _DELTAS), 1, ids, marked, count, changes)
    for i in range(count):
        if changes[i]:
            rows[places[i]] = pointer(changes[i], int64)[0]


@inlined
def _decode(encoding: int, row: int, dim: int, vector: Pointer, factor: float, adds: bool) -> None:
    whole, terms = dim & -_VALUE_LANES, (float32(0), float32(0), factor)
    if encoding == _FLOAT32:
        for at in range(0, whole, _VALUE_LANES):
            _decode_lanes(_FLOAT32, _VALUE_LANES, vector, row, at, terms, adds)
        for at in range(whole, dim):
            _decode_lanes(_FLOAT32, 1, vector, row, at, terms, adds)
    elif encoding == _FLOAT16:
        for at in range(0, whole, _VALUE_LANES):
            _decode_lanes(_FLOAT16, _VALUE_LANES, vector, row, at, terms, adds)
        for at in range(whole, dim):
            _decode_lanes(_FLOAT16, 1, vector, row, at, terms, adds)
    else:
        terms = _float_at(row + dim), _float_at(row + dim + 4), factor
        for at in range(0, whole, _VALUE_LANES):
            _decode_lanes(_INT8, _VALUE_LANES, vector, row, at, terms, adds)
        for at in range(whole, dim):
            _decode_lanes(_INT8, 1, vector, row, at, terms, adds)


@compiled
def _read_chunk(job: Pointer, table: Pointer, first: int, size: int, places: Pointer) -> int:
    """Write the vectors of `size` ids, from the `first`, at their `places`, or add at `~place`.

    Returns a fault, or 0.
    """
    positions, rows = stack_array(_CHUNK), stack_array(_CHUNK)
    batch, vectors = advance(pointer(job[_BATCH], int64), first), pointer(job[_VECTORS], float32)
    encoding, dim, row_bytes = table[_ENCODING], table[_DIM], table[_ROW_BYTES]
    partitions, missing = table[_PARTITIONS], False
    for i in range(size):
        hashed = shift_right(probe.id_hash(batch[i]), 32)
        positions[i] = hashed if partitions else min(max(batch[i], 0), table[_LAST_POSITION])
    if not _search(advance(table, _BASE), table[_SEGMENTS], batch, positions, size, rows):
        return UNCHECKED
    if table[_DELTAS + _COUNT]:
        _apply_deltas(table, batch, positions, size, rows)
    if job[_FOUND]:
        found = advance(pointer(job[_FOUND], uint8), first)
        for i in range(size):
            found[i] = rows[i] != REMOVED
    for i in range(size):
        fallback = table[_FALLBACK] + probe.scale(positions[i], partitions) * row_bytes
        missing |= rows[i] == REMOVED
        rows[i] = rows[i] if rows[i] != REMOVED else fallback
    if missing and not partitions:
        return MISSING

    scales = job[_SCALES]
    for start in range(0, size + _ROWS_AT_A_TIME, _ROWS_AT_A_TIME):
        for i in range(start, min(start + _ROWS_AT_A_TIME, size)):
            for line in range(0, min(row_bytes, 512), 64):
                prefetch(pointer(rows[i], uint8), line)
            prefetch(pointer(rows[i], uint8), row_bytes - 1)
        for i in range(max(start - _ROWS_AT_A_TIME, 0), min(start, size)):
            factor = pointer(scales, float32)[first + i] if scales else float32(1)
            vector = advance(vectors, max(places[i], ~places[i]))
            _decode(encoding, rows[i], dim, vector, factor, places[i] < 0)
    return 0


@compiled
def _sum_bags(job: Pointer, table: Pointer, start: int, stop: int, origin: int, means: int) -> int:
    """The sum of bag `b` goes `origin + b * width` floats into the vectors. Returns the faults."""
    places, offsets = stack_array(_CHUNK), pointer(job[_OFFSETS], int64)
    vectors, width, dim = pointer(job[_VECTORS], float32), job[_WIDTH], table[_DIM]
    for bag in range(start, stop):
        if offsets[bag] == offsets[bag + 1]:
            for at in range(dim):
                vectors[origin + bag * width + at] = 0
    bag, faults = start, 0
    for first in range(offsets[start], offsets[stop], _CHUNK):
        size = min(_CHUNK, offsets[stop] - first)
        for i in range(size):
            while offsets[bag + 1] <= first + i:
                bag += 1
            places[i] = (origin + bag * width) ^ -int64(offsets[bag] < first + i)
        faults |= _read_chunk(job, table, first, size, places)
    for bag in range(start, stop if means else start):
        vector, count = advance(vectors, origin + bag * width), offsets[bag + 1] - offsets[bag]
        for at in range(dim):
            vector[at] /= float32(max(count, 1))
    return faults


@Kernel
def _look_up_kernel(job: Pointer) -> None:
    """A task is a chunk of one lookup's bags, or of its ids."""
    lookups, width, places = job[_LOOKUPS], job[_WIDTH], stack_array(_CHUNK)
    tables, columns = advance(job, _FAULTS + lookups), advance(job, _FAULTS + 2 * lookups)
    means, edges = advance(job, _FAULTS + 3 * lookups), advance(job, _FAULTS + 4 * lookups)
    lookup = before = 0  # a thread's tasks ascend, and the lookups up to this one have so many
    while True:
        task = next_task(job)
        if task < 0:
            return
        while edges[lookup] + (task - before) * _CHUNK >= edges[lookup + 1]:
            before += (edges[lookup + 1] - edges[lookup] + _CHUNK - 1) // _CHUNK
            lookup += 1
        table, start = pointer(tables[lookup], int64), edges[lookup] + (task - before) * _CHUNK
        stop = min(start + _CHUNK, edges[lookup + 1])
        if job[_OFFSETS]:
            origin = columns[lookup] - edges[lookup] * width
            faults = _sum_bags(job, table, start, stop, origin, means[lookup])
        else:
            for i in range(stop - start):
                places[i] = (start + i) * width
            faults = _read_chunk(job, table, start, stop - start, places)
        if faults:  # of two threads' faults, a later call reports the one that is lost
            job[_FAULTS + lookup] = faults


@Kernel
def _copy_kernel(job: Pointer) -> None:
    addresses, count = pointer(job[ARGS], int64), job[ARGS + 1]
    rows, row_bytes = pointer(job[ARGS + 2], uint8), job[ARGS + 3]
    for i in range(count):
        copy_bytes(advance(rows, i * row_bytes), pointer(addresses[i], uint8), row_bytes)


class TableView:
    """A table as the kernel sees it, at `address`. Hold it for as long as the kernel runs."""

    def __init__(
        self,
        spec: TableSpec,
        encoding: Encoding,
        base: Sequence[Segment],
        deltas: DeltaIndex,
        fallback: np.ndarray,
    ) -> None:
        fields = [DTYPES.index(encoding.dtype), spec.dim, encoding.row_bytes, spec.num_partitions]
        fields += [all_positions(spec)[-1], address_of(fallback), address_of(deltas.marks)]
        fields += [len(base), *_segment_fields(deltas, deltas.addresses)]
        for segment in base:
            fields += _segment_fields(segment, cast(np.ndarray, segment.vectors))
        self.deltas, self._fallback, self._array = deltas, fallback, np.array(fields, np.int64)
        self.address = address_of(self._array)


def _segment_fields(segment: Segment | DeltaIndex, rows: np.ndarray) -> list[int]:
    index = [address_of(segment.directory), address_of(segment.ids), len(segment.ids)]
    values = [address_of(rows), rows.strides[0], address_of(segment.ready)]
    return [segment.slots.start, segment.slots.multiplier, *index, *values]


def look_up(
    table: int, ids: torch.Tensor, dim: int, vectors: torch.Tensor, found: torch.Tensor
) -> int:
    """Fill `vectors` and `found` from the table at this address, unless it returns a fault."""
    size, batch, rows, flags = ids.numel(), ids.data_ptr(), vectors.data_ptr(), found.data_ptr()
    args = (batch, 0, 0, rows, dim, flags, 1, 0, table, 0, 0, 0, size)
    return _look_up_kernel(args, -(-size // _CHUNK), threads_for(4 * size))[_FAULTS]


def look_up_all(
    lookups: Sequence[int],
    sizes: Sequence[int],
    ids: torch.Tensor,
    vectors: torch.Tensor,
    offsets: torch.Tensor | None,
    scales: torch.Tensor | None,
) -> Sequence[int]:
    """Fill `vectors` for several lookups. Returns each one's faults, which leave it unfilled.

    Args:
        lookups: Their tables' addresses, then their first columns, and whether each takes means.
        sizes: Each lookup's number of bags; or of ids, without `offsets`.
        vectors: A line for each id; with `offsets`, each lookup's sums side by side.
    """
    count, tensors = len(sizes), (ids, offsets, scales, vectors)
    args = [0 if own is None else own.data_ptr() for own in tensors]
    args += [vectors.shape[-1], 0, count, *[0] * count, *lookups, *accumulate(sizes, initial=0)]
    tasks = -sum([-size // _CHUNK for size in sizes])
    return _look_up_kernel(args, tasks, threads_for(4 * ids.numel()))[_FAULTS : _FAULTS + count]


def copy_rows(addresses: np.ndarray, row_bytes: int) -> np.ndarray:
    """uint8[n, row_bytes]: the stored rows at these addresses."""
    addresses = np.ascontiguousarray(addresses)
    rows = np.empty((len(addresses), row_bytes), np.uint8)
    _copy_kernel((address_of(addresses), len(rows), address_of(rows), row_bytes))
    return rows
