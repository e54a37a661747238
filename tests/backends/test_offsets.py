"""Tables, outputs and maps of more than 2^31 elements. Pages that nothing touches cost nothing."""

import ctypes
import mmap
import tempfile
import types

import pytest
import torch

import mc_modules as mc
from mc_modules.core.backends import RowReset, Uniform
from mc_modules.core.hashing import partition_of
from mc_modules.core.layout import Layout, local_starts
from mc_modules.core.state import ROW_TENSORS

from .test_rows import initial_values
from .twins import look_up, random_ids, remap

LIMIT, WIDTH = 2**31, 2048
# Rows that end just under the limit, start on it, and lie past it.
EDGE = LIMIT // WIDTH
ROWS = [EDGE - 1, EDGE, EDGE + 7]


def untouched(shape, dtype, device):
    """Zeros. On the CPU, an offset that wraps to a negative one lands in padding of our own."""
    size = torch.Size(shape).numel()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < size * dtype.itemsize + 2**30:
            pytest.skip("needs more GPU memory")
        return torch.zeros(shape, dtype=dtype, device=device)
    with tempfile.TemporaryFile() as sparse:  # a mapped file needs no memory set aside for it
        sparse.truncate((LIMIT + size) * dtype.itemsize)
        pages = mmap.mmap(sparse.fileno(), 0)
    pages.madvise(mmap.MADV_RANDOM)
    return torch.frombuffer(pages, dtype=dtype)[LIMIT:].view(shape)


def fold(tensor):
    """Back most of the first 2 GiB with the same few pages, so that writing it all is cheap."""
    piece, map_fixed, libc = 2**22, 0x10, ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_size_t
    access = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE | map_fixed
    with open(libc.memfd_create(b"pages", 0), "wb") as pages:  # not every Python has it in os
        pages.write(bytes(piece))
        for at in range(tensor.data_ptr(), tensor.data_ptr() + LIMIT - piece, piece):
            where = ctypes.c_size_t(at), ctypes.c_size_t(piece)
            assert libc.mmap(*where, *access, pages.fileno(), ctypes.c_long(0)) == at


def patterns(device):
    return (torch.arange(3 * WIDTH, device=device) % 251 + 1).to(torch.uint8).view(3, WIDTH)


def table_case(target, dtype=torch.uint8):
    rows = torch.tensor(ROWS, dtype=torch.int32, device=target.device)
    return untouched((EDGE + 8, WIDTH), dtype, target.device), rows, patterns(target.device)


def gather_from_a_large_table(target, request):
    table, rows, values = table_case(target)
    table[ROWS] = values
    return target.kernels.gather_rows(table, rows), values


def scatter_to_a_large_table(target, request):
    table, rows, values = table_case(target)
    target.kernels.scatter_rows(table, rows, values)
    return table[ROWS], values


def fill_a_large_table(target, request):
    table, rows, values = table_case(target, torch.float32)
    target.kernels.reset_rows([RowReset(table, rows.long(), 7)])
    return table[ROWS], torch.full_like(values, 7)


def init_a_large_table(target, request):
    table, rows, _ = table_case(target, torch.float32)
    target.kernels.reset_rows([RowReset(table, rows.long(), Uniform(1, 1.0, 1.0), rows.long())])
    return table[ROWS].cpu(), initial_values(torch.tensor(ROWS), 1, 1.0, 1.0, WIDTH)


def long_row_list(target, request):
    """Rows 0 to 2 at the places ROWS. The interpreter is slow, and runs the last programs only."""
    if target.is_interpreted:
        request.getfixturevalue("interpreter").schedule = lambda count: range(count - 16, count)
    rows = torch.full((EDGE + 8,), -1, dtype=torch.int32)
    rows[ROWS] = torch.arange(3, dtype=torch.int32)
    return rows.to(target.device)


def gather_a_large_output(target, request):
    rows, table = long_row_list(target, request), patterns(target.device)
    output = untouched((len(rows), WIDTH), table.dtype, target.device)
    if target.backend == "numba":
        fold(output)
    table.new_empty = lambda shape: output.view(shape)
    assert target.kernels.gather_rows(table, rows).data_ptr() == output.data_ptr()
    return output[ROWS], table


def scatter_a_large_input(target, request):
    values, _, wanted = table_case(target)
    values[ROWS] = wanted
    table = torch.zeros_like(wanted)
    target.kernels.scatter_rows(table, long_row_list(target, request), values)
    return table, wanted


cases = pytest.mark.parametrize(
    "case",
    [
        gather_from_a_large_table,
        scatter_to_a_large_table,
        fill_a_large_table,
        init_a_large_table,
        gather_a_large_output,
        scatter_a_large_input,
    ],
)


def rows_right(result, wanted):
    return (result == wanted).all(1).tolist()


@cases
def test_rows_on_both_sides_of_the_limit(target, request, case):
    assert rows_right(*case(target, request)) == [True, True, True]


def narrow_triton(monkeypatch):
    import triton.language as tl

    from mc_modules.core.gpu import rows

    monkeypatch.setattr(rows, "widen", lambda index: index.to(tl.int32))


def narrow_numba(monkeypatch):
    """The row kernels' own code, with its offsets cut to 32 bits."""
    from numba import int32, int64

    from mc_modules.core.cpu import launch, rows

    narrow = launch.inlined(lambda base, i, size, word: base + int64(int32(i * size)) * word)
    for name in ("_reset_kernel", "_copy_kernel"):
        original, names = getattr(rows, name)._function, {"_address": narrow}
        # Another name, and so another entry in Numba's cache.
        narrowed = types.FunctionType(original.__code__, vars(rows) | names, f"narrowed{name}")
        monkeypatch.setattr(rows, name, launch.Kernel(narrowed))


@cases
@pytest.mark.parametrize("target", ["numba", "interpreter"], indirect=True)
def test_32_bit_offsets_fail_those_tests_past_the_limit(target, request, monkeypatch, case):
    (narrow_numba if target.backend == "numba" else narrow_triton)(monkeypatch)
    assert rows_right(*case(target, request)) == [True, False, False]


def test_a_map_admits_and_finds_ids_on_both_sides_of_the_limit(target):
    layout, device = Layout(LIMIT + 2**29, 5), target.device
    small = mc.IdMap(100, num_partitions=5, **target.options)
    state = small.state()._replace(
        starts=local_starts(layout, range(5), device),
        **{name: untouched([layout.num_rows], kind, device) for name, kind in ROW_TENSORS.items()},
    )
    ids = random_ids(60).to(device)
    rows, *_ = remap(target.kernels, [state], ids, (0, 60))
    again, *_ = remap(target.kernels, [state], ids, (0, 60))
    assert torch.equal(rows // 2**29, partition_of(ids, 5))
    assert rows.min() < LIMIT <= rows.max()
    assert torch.equal(state.ids[rows], ids)
    assert state.uses[rows].tolist() == [2 << 24 | 2] * 60
    assert torch.equal(again, rows)
    assert torch.equal(look_up(target.kernels, [state], ids, (0, 60))[0], rows)
