"""Vectors that are written in chunks stay, and a step is never taken for a time."""

import pytest
import torch
import torch.distributed as dist

import mc_modules as mc

from ..models import Case, Spec, Trainer, ids_only

pytestmark = pytest.mark.filterwarnings("ignore:.*(is full|had no room)")


def in_chunks(size, options):
    """Into a table that training has filled: the ids reported written, and those there."""
    sparse, ids = (
        Trainer(Case((Spec("a", ("x",), rows=400),), options=options)).sparse,
        torch.arange(600),
    )
    with torch.no_grad():
        for part in (-1 - ids).split(50):
            part = (
                part.chunk(dist.get_world_size())[dist.get_rank()]
                if dist.is_initialized()
                else part
            )
            sparse(ids_only(x=part)).values()
    vectors = ids[:, None].expand(-1, 4).float()
    written = torch.cat(
        [sparse.write_vectors("a", part, vectors[part]) for part in ids.split(size)]
    )
    read, found = sparse.read_vectors("a", ids)
    assert torch.equal(read[found], vectors[found])
    return written, found


@pytest.mark.parametrize(
    ("size", "options"), [(20, {"eviction": "lru", "hold_steps": 1}), (100, {}), (600, {})], ids=str
)
def test_an_id_that_is_reported_written_is_there(ranks, size, options):
    written, found = in_chunks(size, options)
    assert torch.equal(written, found) and 350 < found.sum() < 400
    assert all(
        torch.equal(own, found) for pair in ranks(2, in_chunks, size, options) for own in pair
    )


@pytest.mark.parametrize("size", [1, 8])
def test_chunks_do_not_age_the_trained_ids_past_their_time_to_live(size):
    options = {"eviction": mc.TimeToLive(4)}
    sparse = Trainer(Case((Spec("a", ("x",), rows=9, partitions=1),), options=options)).sparse
    with torch.no_grad():
        sparse(ids_only(x=(trained := torch.arange(8))))
    for ids in (100 + trained).split(size):
        assert not sparse.write_vectors("a", ids, torch.ones(len(ids), 4)).any()
    assert sparse.read_vectors("a", trained)[1].all()


def test_the_warning_of_a_write_with_no_room_names_the_callers_line():
    sparse = Trainer(Case((Spec("a", ("x",), rows=9, partitions=1),))).sparse
    with pytest.warns(RuntimeWarning, match="had no room for 2 of") as said:
        sparse.write_vectors("a", torch.arange(10), torch.ones(10, 4, requires_grad=True))
    assert [own.filename for own in said] == [__file__]


def test_training_makes_written_ids_ordinary_ones():
    sparse = Trainer(Case((Spec("a", ("x",), rows=9, partitions=1),))).sparse
    for ids in torch.arange(24).split(8):
        assert sparse.write_vectors("a", ids, torch.ones(8, 4)).all()
        sparse(ids_only(x=ids[:0]))


@pytest.mark.parametrize("before", [4, 1_790_000_000, 1_790_000_000_000])
def test_expire_refuses_what_lies_beyond_the_next_step(tmp_path, before):
    id_map, ids = mc.IdMap(99), torch.arange(16)
    sparse = Trainer(
        Case((Spec("a", ("x",), 9, partitions=1),), options={"store": tmp_path, "hold_steps": 1})
    ).sparse
    for part in ids.split(8):
        id_map(part), sparse(ids_only(x=part))
    for expire in (id_map.expire, lambda before: sparse.expire("a", before=before)):
        with pytest.raises(ValueError, match=r"which is 3\. It takes a step and not a time"):
            expire(before=before)
        assert expire(before=3) == 16
