"""Finds ids in mapped files and decodes their rows, in one pass over a batch."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import float32, int32, int64, types, uint8, uint16, uint32
from numba.extending import intrinsic

from ..core.cpu import probe
from ..core.cpu.intrinsics import (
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
    stack_array,
    wrapping_multiply,
)
from ..core.cpu.launch import ARGS, Kernel, Pointer, compiled, inlined, next_task, threads_for
from .encoding import DTYPES, Encoding
from .order import Slots
from .parts import REMOVED, SPAN_BITS
from .tensor_files import address_of

# A plan is an int64 array: these fields, the changes as one part, then the base's parts.
_ENCODING, _DIM, _ROW_BYTES, _PARTITIONS, _LAST_POSITION, _FALLBACK, _PARTS, _CHANGES = range(8)
_START, _MULTIPLIER, _DIRECTORY, _IDS, _COUNT, _ROWS, _STRIDE, _READY = range(8)
_PART_FIELDS = 8
_BASE = _CHANGES + _PART_FIELDS
_PLAN, _BATCH, _SIZE, _VECTORS, _FOUND, _UNREADY = range(ARGS, ARGS + 6)
_FLOAT32, _FLOAT16 = DTYPES.index("float32"), DTYPES.index("float16")

_CHUNK = 512
_LANES = 8
# Loads in flight: how many ids ahead of its use an entry of the index, or a row, is asked for.
_AHEAD = 32
_ROWS_AHEAD = 12
_PADDED_CHUNK = _CHUNK + _AHEAD


@intrinsic
def _equal_ids(_: Any, address: Any, count: Any, id_: Any) -> Any:
    """A mask of the `count` <= _LANES int64s at `address` that equal `id_`. Reads no further."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = ir.VectorType(I64, _LANES)

        def splat(value: Any) -> Any:
            single = builder.insert_element(vector(None), value, I32(0))
            return builder.shuffle_vector(single, single, ir.VectorType(I32, _LANES)(None))

        present = builder.icmp_signed("<", vector(list(range(_LANES))), splat(args[1]))
        source = builder.inttoptr(args[0], vector.as_pointer())
        name = f"llvm.masked.load.v{_LANES}i64.p0"
        ids = call_llvm(builder, name, vector, source, I32(8), present, vector(None))
        equal = builder.and_(builder.icmp_signed("==", ids, splat(args[2])), present)
        return builder.zext(builder.bitcast(equal, ir.IntType(_LANES)), I64)

    return types.int64(types.int64, types.int64, types.int64), emit


@intrinsic
def _widen(_: Any, half: Any) -> Any:
    """The bits of a finite float16 as a float32, without relying on the processor to have F16C."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        single, bits = ir.FloatType(), builder.sext(args[0], I32)
        magnitude = builder.and_(bits, I32(0x7FFF))
        normal = builder.add(builder.shl(magnitude, I32(13)), I32(112 << 23))
        tiny = builder.fmul(builder.sitofp(magnitude, single), single(2.0**-24))
        is_tiny = builder.icmp_signed("<", magnitude, I32(0x400))
        value = builder.select(is_tiny, builder.bitcast(tiny, I32), normal)
        return builder.bitcast(builder.or_(value, builder.and_(bits, I32(-(2**31)))), single)

    return types.float32(types.uint16), emit


@intrinsic
def _float_at(_: Any, address: Any) -> Any:
    """The float32 at an address that need not be aligned."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], ir.FloatType().as_pointer()), align=1)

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
    owners, entries = stack_array(_CHUNK), stack_array(_PADDED_CHUNK)
    begins, ends = stack_array(_PADDED_CHUNK), stack_array(_PADDED_CHUNK)
    ready = 1
    for i in range(size):
        owners[i] = _part_at(parts, count, positions[i])
        part = advance(parts, owners[i])
        slot = shift_right(wrapping_multiply(positions[i] - part[_START], part[_MULTIPLIER]), 32)
        ready &= pointer(part[_READY], uint8)[slot >> SPAN_BITS]
        entries[i] = part[_DIRECTORY] + 4 * slot
        prefetch(pointer(entries[i], uint8), 0)
    if not ready:
        return 0

    for i in range(size):
        part, entry = advance(parts, owners[i]), pointer(entries[i], uint32)
        # Clamped, so that not even a file that is overwritten in use leads outside the mapping.
        begins[i], ends[i] = int64(entry[0]), min(int64(entry[1]), part[_COUNT])
        prefetch(pointer(part[_IDS], int64), begins[i])
        prefetch(pointer(part[_IDS], int64), ends[i] - 1)

    for i in range(size):
        part, at = advance(parts, owners[i]), begins[i]
        mask = _equal_ids(part[_IDS] + 8 * at, ends[i] - at, batch[i])
        while (ends[i] - at > _LANES) & (mask == 0):
            at += _LANES
            mask = _equal_ids(part[_IDS] + 8 * at, ends[i] - at, batch[i])
        rows[i] = part[_ROWS] + (at + lowest_bit(mask)) * part[_STRIDE] if mask else 0
    return 1


@inlined
def _prefetch_row(address: int, size: int) -> None:
    for line in range(address & -64, address + min(size, 512), 64):
        prefetch(pointer(line, uint8), 0)


@compiled
def _decode(plan: Pointer, rows: Pointer, size: int, vectors: Pointer) -> None:
    encoding, dim, row_bytes = plan[_ENCODING], plan[_DIM], plan[_ROW_BYTES]
    for i in range(min(_ROWS_AHEAD, size)):
        _prefetch_row(rows[i], row_bytes)
    for i in range(size):
        if i + _ROWS_AHEAD < size:
            _prefetch_row(rows[i + _ROWS_AHEAD], row_bytes)
        vector = advance(vectors, i * dim)
        if encoding == _FLOAT32:
            copy_bytes(vector, pointer(rows[i], float32), row_bytes)
        elif encoding == _FLOAT16:
            halves = pointer(rows[i], uint16)
            for j in range(dim):
                vector[j] = _widen(halves[j])
        else:
            steps = pointer(rows[i], uint8)
            scale, low = _float_at(rows[i] + dim), _float_at(rows[i] + dim + 4)
            for j in range(dim):
                vector[j] = float32(int32(steps[j])) * scale + low


@compiled
def _look_up_chunk(
    plan: Pointer, batch: Pointer, size: int, vectors: Pointer, found: Pointer
) -> int:
    positions, rows, changes = stack_array(_CHUNK), stack_array(_CHUNK), stack_array(_CHUNK)
    partitions = plan[_PARTITIONS]
    for i in range(size):
        hashed = shift_right(probe.id_hash(batch[i]), 32)
        positions[i] = hashed if partitions else min(max(batch[i], 0), plan[_LAST_POSITION])
    if not _search(advance(plan, _BASE), plan[_PARTS], batch, positions, size, rows):
        return 0
    if plan[_CHANGES + _COUNT]:
        _search(advance(plan, _CHANGES), 1, batch, positions, size, changes)
        for i in range(size):
            if changes[i]:
                rows[i] = pointer(changes[i], int64)[0]
    for i in range(size):
        fallback = plan[_FALLBACK] + probe.scale(positions[i], partitions) * plan[_ROW_BYTES]
        found[i] = rows[i] != REMOVED
        rows[i] = rows[i] if rows[i] != REMOVED else fallback
    _decode(plan, rows, size, vectors)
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


def part_fields(
    slots: Slots, directory: np.ndarray, ids: np.ndarray, rows: np.ndarray, ready: np.ndarray
) -> list[int]:
    """A part as the kernel sees it. The caller keeps the arrays alive."""
    index = [address_of(directory), address_of(ids), len(ids)]
    values = [address_of(rows), rows.strides[0], address_of(ready)]
    return [slots.start, slots.multiplier, *index, *values]


def make_plan(
    encoding: Encoding,
    partitions: int,
    positions: range,
    fallback: np.ndarray,
    changes: list[int],
    base: list[list[int]],
) -> np.ndarray:
    """A table as the kernel sees it. The rows of `changes` are addresses of rows, or REMOVED."""
    fields = [DTYPES.index(encoding.dtype), encoding.dim, encoding.row_bytes, partitions]
    fields += [positions[-1], address_of(fallback), len(base), *changes]
    return np.array(fields + [field for part in base for field in part], np.int64)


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
