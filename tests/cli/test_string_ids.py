import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mc_modules as mc


def test_values_are_those_of_xxh64_for_good():
    ids = mc.hash_ids(["", "a", "abc", "sku-17850", "Café"])
    assert ids.dtype == torch.int64
    assert ids.numpy().view(np.uint64).tolist() == [
        0xEF46DB3751D8E999,
        0xD24EC4F1A98C6E5B,
        0x44BC2CF5AD770999,
        0x30DEB4CD15F3BD35,
        0xFA41F5E216918D8D,
    ]


@settings(max_examples=20)
@given(st.lists(st.text("ab é\0昂✅")))
def test_an_id_follows_from_its_utf8_bytes_alone(strings):
    ids = mc.hash_ids(iter(strings)).tolist()
    assert ids == [mc.hash_ids([string.encode()]).item() for string in strings]
    assert len(set(ids)) == len(set(strings))


def test_numpy_strings_are_taken():
    assert torch.equal(mc.hash_ids(np.array(["a", "bc"])), mc.hash_ids(["a", "bc"]))


@pytest.mark.parametrize("wrong", ["abc", b"abc", [1], ["a", None], [float("nan")], [["a"]]])
def test_anything_but_a_list_of_strings_is_refused(wrong):
    with pytest.raises(TypeError, match="hash_ids takes"):
        mc.hash_ids(wrong)
