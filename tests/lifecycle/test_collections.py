"""Listing and removing ids in embedding collections, with the options that bear on it."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
import torchrec

import mc_modules as mc
from mc_modules import serving

from ..models import Case, Spec, Trainer, ids_only, managed
from .support import case_of, read, remove, scanned, train, usage


def collection_around(module, dim=4, **options):
    config = torchrec.EmbeddingConfig(module.output_size(), dim, "a", feature_names=["x"])
    maps = mc.ManagedCollisionCollection({"a": module}, [config])
    sequences = torchrec.EmbeddingCollection([config])
    return mc.ManagedCollisionEmbeddingCollection(sequences, maps, **options)


def test_an_id_that_comes_back_is_new():
    trainer = Trainer(case_of())
    first = read(trainer.sparse, [7]).detach()
    train(trainer, [7, 7], [7])
    assert usage(trainer.sparse, 7) == [(4, 3)]
    assert remove(trainer.sparse, 7, 8, 7) == [True, False, True]
    assert not trainer.sparse.read_vectors("a", torch.tensor([7]))[1].any()
    assert torch.equal(read(trainer.sparse, [7]), first)
    assert usage(trainer.sparse, 7) == [(1, 4)]


def test_a_scan_is_in_chunks_of_copies_and_changes_nothing(monkeypatch):
    monkeypatch.setattr("mc_modules.tables.by_id._SCAN_BYTES", 8 * 4 * 4)
    sparse = managed(Case((Spec("a", ("x",), rows=200, half=True),)))
    sparse(ids_only(x=torch.arange(100)))
    state, stats = copy.deepcopy(sparse.state_dict()), sparse.stats()
    chunks = list(sparse.scan_vectors("a"))
    ids, vectors = map(torch.cat, zip(*chunks, strict=True))
    assert sorted(ids.tolist()) == list(range(100)) and all(0 < len(i) <= 8 for i, _ in chunks)
    torch.testing.assert_close(vectors, sparse.read_vectors("a", ids)[0], rtol=0, atol=0)
    for chunk in chunks:
        chunk[0].zero_(), chunk[1].zero_()
    torch.testing.assert_close(sparse.state_dict(), state, rtol=0, atol=0)
    assert sparse.stats() == stats


def test_a_scan_allows_removals_but_no_training(monkeypatch):
    monkeypatch.setattr("mc_modules.tables.by_id._SCAN_BYTES", 8 * 4 * 4)
    sparse = train(Trainer(case_of()), range(30)).sparse
    for ids, _ in sparse.scan_vectors("a"):
        sparse.remove("a", ids[ids % 2 == 1])
    assert sorted(scanned(sparse)) == list(range(0, 30, 2))
    with pytest.raises(RuntimeError, match="'a' was trained or loaded during scan_vectors"):
        for _ in sparse.scan_vectors("a"):
            read(sparse, [1])


def test_a_frozen_table_and_one_in_evaluation_can_lose_ids():
    sparse = train(Trainer(case_of()), [1, 2], [3]).sparse
    sparse.freeze("a")
    read(sparse, [2])
    assert (remove(sparse, 1), sparse.eval().expire("a", before=2)) == ([True], 1)
    assert (list(scanned(sparse)), sparse.steps("a")) == ([3], 2)


def test_ids_pass_through_the_input_hash_once():
    policy, halve = mc.LRU_EvictionPolicy(), lambda ids, _: ids // 2
    module = mc.MCHManagedCollisionModule(33, "cpu", policy, 1, input_hash_func=halve)
    sparse = collection_around(module)
    for ids in ([10], [20], [41, 40]):
        sparse(ids_only(x=ids))
    assert sorted(scanned(sparse)) == [5, 10, 20]
    assert usage(sparse, 40) == [(2, 3)]
    assert (remove(sparse, 11, 5), sparse.expire("a", before=3)) == ([True, False], 1)
    assert list(scanned(sparse)) == [20]


def test_a_removal_reaches_every_collection_that_shares_the_map():
    module = mc.ManagedCollisionModule(2)
    first, second = collection_around(module), collection_around(module, dim=6)
    first(ids_only(x=[1]))
    loss = second(ids_only(x=[1]))[0]["x"].values().sum()
    assert remove(first, 1) == [True]
    loss.backward()
    assert scanned(second) == {}
    assert not second.embeddings["a"].weight.any() and not second.embeddings["a"].weight.grad.any()


def test_a_map_in_a_collection_refuses_to_remove_by_itself():
    module = mc.ManagedCollisionModule(9)
    sparse = collection_around(module)
    sparse(ids_only(x=[1]))
    for call in (lambda m: m.remove(torch.tensor([1])), lambda m: m.expire(before=0)):
        with pytest.raises(RuntimeError, match=r"Call remove\(\) or expire\(\) on that collection"):
            call(module.id_map)
    assert list(scanned(sparse)) == [1]
    del sparse
    gc.collect()
    assert module.id_map.remove(torch.tensor([1])).all()


def test_the_next_delta_carries_a_removal(tmp_path):
    sparse = train(Trainer(case_of()), [1], [2, 3]).sparse
    serving.export(sparse, tmp_path)
    remove(sparse, 2), sparse.expire("a", before=2)
    serving.export(sparse, tmp_path, delta=True)
    assert [i for ids, _ in serving.load(tmp_path)["a"].scan_vectors() for i in ids] == [3]


def bad_calls():
    rank = dist.get_rank() if dist.is_initialized() else 1
    tables = Spec("a", ("x",)), Spec("b", ("y",), place=0), Spec("plain", ("z",), partitions=None)
    sparse, ids = Trainer(Case(tables)).sparse, torch.arange(4)
    sparse(ids_only(x=ids, y=ids, z=ids))
    calls = [
        lambda name: sparse.remove(name, ids),
        lambda name: sparse.usage(name, ids),
        lambda name: sparse.expire(name, before=2),
        sparse.steps,
        sparse.scan_vectors,
    ]
    for call in calls:
        with pytest.raises(KeyError, match="no table 'c'"):
            call("c")
        with pytest.raises(ValueError, match="'plain' is not managed"):
            call("plain")
    for call in (sparse.remove, sparse.usage):
        with pytest.raises(TypeError, match="'a': ids must be integers"):
            call("a", ids.float() if rank else ids)
    with pytest.raises(TypeError, match="`before` must be an integer"):
        sparse.expire("a", before=2.0 if rank else 2)
    with pytest.raises(ValueError, match="a step and not a time"):
        sparse.expire("a", before=1_790_000_000 if rank else 2)
    if dist.is_initialized():
        for call in (*calls[:4], lambda name: sparse.expire("a", before=1 + (name == "b"))):
            with pytest.raises(ValueError, match="Every rank must make the same call"):
                call("ab"[rank])
    assert [own.occupancy for own in sparse.stats(all_ranks=True).values()] == [4, 4]


def test_bad_calls_raise_and_remove_nothing():
    bad_calls()


def test_a_bad_call_on_one_rank_raises_on_all(ranks):
    ranks(2, bad_calls)
