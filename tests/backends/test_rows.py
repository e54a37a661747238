"""The row kernels against stock PyTorch."""

import pytest
import torch

from mc_modules.core.backends import Pool, RowReset, Uniform
from mc_modules.core.hashing import GOLDEN, mix, signed

from .twins import EXTREMES, random_ids

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
CASES = [
    ((700,), torch.float32, torch.int64),
    ((700, 1), torch.float64, torch.int32),
    ((90, 37), torch.bfloat16, torch.int32),
    ((90, 64), torch.float16, torch.int64),
    ((9, 3, 5), torch.int64, torch.int64),
    ((7, 4099), torch.uint8, torch.int32),
]
cases = pytest.mark.parametrize(("shape", "dtype", "index"), CASES, ids=str)


def table_and_rows(shape, dtype, index):
    """A table, and about half of its rows with padding between and after them."""
    generator = torch.Generator().manual_seed(0)
    table = (torch.rand(shape, generator=generator) * 100).to(dtype)
    rows = torch.randperm(shape[0], generator=generator)
    rows[1::4] = rows[shape[0] * 2 // 3 :] = -1
    return table, rows.to(index)


def initial_values(ids, key, low, span, width):
    bits = mix(mix(ids ^ key)[:, None] + torch.arange(width) * signed(GOLDEN))
    return (low + span * ((bits >> 40) & 0xFFFFFF).double() / 2**24).float()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("width", "key"), [(37, 2**31 + 1), (128, -(2**63))])
def test_init_follows_the_formula_to_the_bit(target, dtype, width, key):
    table, rows = table_and_rows((90, width), dtype, torch.int64)
    ids = torch.cat([torch.tensor(EXTREMES), random_ids(83)])
    low, span = torch.tensor([-0.1, 0.3]).tolist()
    result = torch.nn.Parameter(table.to(target.device, copy=True))
    source = Uniform(key, low, span)
    reset = RowReset(result, rows.to(target.device), source, ids.to(target.device))
    target.kernels.reset_rows([reset])
    table[rows[rows >= 0]] = initial_values(ids[rows >= 0], key, low, span, width).to(dtype)
    assert torch.equal(result.cpu(), table)


def test_one_call_resets_tensors_of_any_shapes_from_constants_and_pools(target):
    resets, wanted, device = [], [], target.device
    for shape, dtype, _ in CASES:
        table, rows = table_and_rows(shape, dtype, torch.int64)
        ids, pool = random_ids(len(rows)), table[:4] + 1
        value, picked = -0.1 if dtype in FLOATS else 200, pool[mix(ids ^ -7) % 4][rows >= 0]
        for source, values in ((value, value), (Pool(-7, pool.to(device)), picked)):
            result = table.to(device, copy=True)
            resets.append(RowReset(result, rows[:0].to(device), 1))
            resets.append(RowReset(result, rows.to(device), source, ids.to(device)))
            wanted.append(table.clone())
            wanted[-1][rows[rows >= 0]] = values
    target.kernels.reset_rows(resets)
    results = [reset.tensor.cpu() for reset in resets[::2]]
    torch.testing.assert_close(results, wanted, rtol=0, atol=0)


@cases
def test_gather(target, shape, dtype, index):
    table, rows = table_and_rows(shape, dtype, index)
    rows = rows.repeat(2)
    result = target.kernels.gather_rows(table.to(target.device), rows.to(target.device))
    wanted = table[rows]
    wanted[rows < 0] = 0
    assert torch.equal(result.cpu(), wanted)


@cases
def test_scatter(target, shape, dtype, index):
    table, rows = table_and_rows(shape, dtype, index)
    result, values = table.to(target.device, copy=True), table.flip(0) + 1
    target.kernels.scatter_rows(result, rows.to(target.device), values.to(target.device))
    table[rows[rows >= 0]] = values[rows >= 0]
    assert torch.equal(result.cpu(), table)


def test_no_rows_change_nothing(target):
    table, rows = torch.ones(4, 3, device=target.device), random_ids(0).to(target.device)
    values = target.kernels.gather_rows(table, rows)
    target.kernels.scatter_rows(table, rows, values)
    target.kernels.reset_rows([RowReset(table, rows, Uniform(0, 0.0, 1.0), rows)])
    target.kernels.reset_rows([])
    assert values.shape == (0, 3)
    assert table.eq(1).all()
