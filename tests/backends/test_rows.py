"""The row kernels against stock PyTorch."""

import pytest
import torch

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
    target.kernels.init_rows(result, rows.to(target.device), ids.to(target.device), key, low, span)
    table[rows[rows >= 0]] = initial_values(ids[rows >= 0], key, low, span, width).to(dtype)
    assert torch.equal(result.cpu(), table)


@cases
def test_fill(target, shape, dtype, index):
    table, rows = table_and_rows(shape, dtype, index)
    result, value = table.to(target.device, copy=True), -0.1 if dtype in FLOATS else 200
    target.kernels.fill_rows(result, rows.to(target.device), value)
    table[rows[rows >= 0]] = value
    assert torch.equal(result.cpu(), table)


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
    target.kernels.fill_rows(table, rows, 0.0)
    target.kernels.init_rows(table, rows, rows, 0, 0.0, 1.0)
    assert values.shape == (0, 3)
    assert table.eq(1).all()
