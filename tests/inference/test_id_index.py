import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mc_modules.core.hashing import id_hash, partition_of
from mc_modules.inference import id_index
from mc_modules.inference.id_index import NO_ROW, IdIndex, TableIds

ANY_ID = st.integers(-(2**63), 2**63 - 1) | st.integers(-40, 40)
HASHES_TO_ZERO = 2**64 - 0x9E3779B97F4A7C15


def tensor(values):
    return torch.tensor(values, dtype=torch.int64)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(ANY_ID, unique=True, max_size=60), min_size=1, max_size=3), st.lists(ANY_ID)
)
def test_it_finds_what_a_dict_does(tables, others):
    index = IdIndex(
        [TableIds(id_hash(tensor(own)), len(own), 3) for own in tables], range(len(tables))
    )
    asked = tensor([*(id_ for own in tables for id_ in own), *others, HASHES_TO_ZERO])
    expected = [
        {id_: row for row, id_ in enumerate(own)}.get(id_, len(own) + partition)
        for own in tables
        for id_, partition in zip(asked.tolist(), partition_of(asked, 3).tolist(), strict=True)
    ]
    assert index(asked.repeat(len(tables)), tensor([len(asked)] * len(tables))).tolist() == expected


def test_each_of_many_ids_has_its_row_in_24_bytes():
    ids = torch.arange(50_000) << 20
    index = IdIndex([TableIds(id_hash(ids), len(ids), 1)], [0])
    assert torch.equal(index(ids, tensor([len(ids)])), torch.arange(len(ids)))
    assert (index(ids + 1, tensor([len(ids)])) == len(ids)).all()
    assert sum(own.nbytes for own in index.buffers()) < 24.1 * len(ids)


def test_an_unmanaged_table_takes_its_rows_and_no_others():
    index = IdIndex([TableIds(tensor([]), 5, 0)], [0])
    assert index(tensor([0, 4, 5, -1]), tensor([4])).tolist() == [0, 4, NO_ROW, NO_ROW]


def test_an_id_in_two_rows_is_refused(monkeypatch):
    monkeypatch.setattr(id_index, "_MOST_PILOTS", 100)
    with pytest.raises(RuntimeError, match="two rows"):
        IdIndex([TableIds(tensor([7, 7]), 2, 1)], [0])
