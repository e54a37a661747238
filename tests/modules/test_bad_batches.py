"""A batch that disagrees with itself is refused before any state changes."""

import copy
from itertools import accumulate

import pytest
import torch
import torchrec
from hypothesis import given, settings
from hypothesis import strategies as st

from ..models import Case, Spec, ids_only, managed, maps_alone

TABLES = (Spec("a", ("x", "y")), Spec("b", ("z",), mean=True))
KEYS = ["z", "extra", "x", "y"]


@st.composite
def valid_arguments(draw):
    """All that a KeyedJaggedTensor can be told, consistently."""
    variable = draw(st.booleans())
    bags = [draw(st.integers(2, 4)) for _ in KEYS] if variable else [draw(st.integers(2, 4))] * 4
    lengths = [[draw(st.integers(1, 3)) for _ in range(count)] for count in bags]
    sizes, flat = [sum(own) for own in lengths], torch.tensor(sum(lengths, []))  # noqa: RUF017
    arguments = {
        "values": torch.arange(sum(sizes)),
        "weights": torch.ones(sum(sizes)),
        "lengths": flat,
        "offsets": torch.tensor([0, *accumulate(flat.tolist())]),
        "length_per_key": sizes,
        "offset_per_key": [0, *accumulate(sizes)],
    }
    if not variable:
        return arguments | {"stride": bags[0]}
    inverse = torch.tensor([[draw(st.integers(0, count - 1)) for _ in range(5)] for count in bags])
    strides = [[count] for count in bags]
    return arguments | {"stride_per_key_per_rank": strides, "inverse_indices": (KEYS, inverse)}


def broken(draw, name, value):
    change = draw(st.sampled_from([-1, 1, -1000, 1000]))
    if name == "stride":
        return value + change
    if name == "stride_per_key_per_rank":
        return [[value[0][0] + change], *value[1:]]
    if name == "inverse_indices":
        wrong = value[1].clone()
        wrong[draw(st.sampled_from([0, 2, 3])), 1] = draw(st.sampled_from([-1, 4, 2**40]))
        return KEYS, draw(st.sampled_from([wrong, value[1][1:], value[1].view(-1)]))
    way = "cut" if name in ("values", "weights") else draw(st.sampled_from(["cut", "add", "move"]))
    if way == "cut":
        return value[:-1]
    value, at = copy.deepcopy(value), draw(st.integers(0, len(value) - 1))
    value[at] += change
    if way == "move":  # the total stays
        value[at - 1] -= change
    return value


@settings(max_examples=150)
@given(st.sampled_from([managed, maps_alone]), valid_arguments(), st.data())
def test_any_one_broken_field_is_refused(build, arguments, data):
    sparse = build(Case(TABLES, weighted=True))
    names = [name for name in arguments if name != "weights" or build is managed]
    name = data.draw(st.sampled_from(names))
    bad = arguments | {name: broken(data.draw, name, arguments[name])}
    with pytest.raises(ValueError, match="Table 'a'"):
        sparse(torchrec.KeyedJaggedTensor(KEYS, **bad))
    assert not any(stats.lookups or stats.occupancy for stats in sparse.stats().values())
    sparse(torchrec.KeyedJaggedTensor(KEYS, **arguments))
    assert sparse.stats()["b"].lookups == arguments["length_per_key"][0]


def test_lengths_edited_after_their_sums_were_cached():
    sparse, features = managed(Case(TABLES)), ids_only(x=[1, 2], y=[3, 4], z=[5, 6])
    features.length_per_key()
    features.lengths().copy_(torch.tensor([2, 1, 0, 1, 1, 1]))
    with pytest.raises(ValueError, match=r"length_per_key.*rather than edit one"):
        sparse(features)


@pytest.mark.parametrize("row", [-1, 9])
def test_a_plain_tables_bad_row_is_refused_before_other_tables_admit(row):
    sparse = managed(Case((TABLES[0], Spec("p", ("z",), rows=9, partitions=None))))
    with pytest.raises(ValueError, match="Table 'p' is not managed, so it takes rows under 9"):
        sparse(ids_only(x=[1], y=[2], z=[row]))
    assert not sparse.stats()["a"].occupancy
