"""Maps and weights that serve two collections work, or are refused before any harm."""

import copy
import gc
import pickle

import pytest
import torch
import torchrec

import mc_modules as mc
from mc_modules import checkpoint, serving

from ..models import ALWAYS, Case, Spec, collection_of, ids_only, managed
from ..store.support import DictStore

ONE = Case((Spec("a", ("x",), rows=40, partitions=1),), options=ALWAYS)
SEQUENCE, WIDER = Case(ONE.tables, sequence=True), Case((Spec("a", ("x",), rows=40, dim=8),))
STREAM = torch.arange(120).split(8)


def behind(maps, case, **options):
    inner = collection_of(case)
    if isinstance(maps, mc.ManagedCollisionModule):
        configs = inner.embedding_configs() if case.sequence else inner.embedding_bag_configs()
        maps = mc.ManagedCollisionCollection({"a": maps}, configs)
    kinds = mc.ManagedCollisionEmbeddingBagCollection, mc.ManagedCollisionEmbeddingCollection
    return kinds[case.sequence](inner, maps, **options)


def vectors(sparse, ids):
    output = sparse(ids_only(x=ids))
    output = output[0] if isinstance(output, tuple) else output
    return output["x"].values() if isinstance(output, dict) else output.values()


def train(parts, stream=STREAM):
    """Each step's vectors, from every part."""
    optimizer = torch.optim.SGD(torch.nn.ModuleList(parts).parameters(), lr=0.1)
    results = []
    for ids in stream:
        optimizer.zero_grad()
        outputs = [vectors(part, ids) for part in parts]
        sum(output.square().sum() for output in outputs).backward()
        optimizer.step()
        results.append([output.detach() for output in outputs])
    return results


@pytest.mark.parametrize("shared", ["module", "collection"])
@pytest.mark.parametrize("copied", [None, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_one_map_refreshes_the_rows_of_every_table_behind_it(shared, copied):
    module = mc.ManagedCollisionModule(40, **ALWAYS)
    first = behind(module, ONE)
    parts = [
        first,
        behind(module if shared == "module" else first.managed_collision_collection, WIDER),
    ]
    parts = copied(parts) if copied else parts
    alone = [behind(mc.ManagedCollisionModule(1000), case_of(1000, dim)) for dim in (4, 8)]
    torch.testing.assert_close(train(parts), train(alone), rtol=0, atol=0)
    assert parts[1].stats()["a"].evictions > 60


def case_of(rows, dim):
    return Case((Spec("a", ("x",), rows=rows, dim=dim),))


def tied(rows=40, store=None):
    module, spec = mc.ManagedCollisionModule(rows, **ALWAYS), case_of(rows, 4).tables
    pooled, sequence = behind(module, Case(spec)), behind(module, Case(spec, True), store=store)
    sequence.embeddings["a"].weight = pooled.embedding_bags["a"].weight
    return [pooled, sequence]


def test_one_map_and_one_weight_are_read_both_pooled_and_as_a_sequence():
    for pooled, sequence in train(tied()):
        assert torch.equal(pooled, sequence)
    torch.testing.assert_close(train(tied()), train(tied(1000)), rtol=0, atol=0)


def test_the_store_of_either_collection_keeps_what_both_evict():
    torch.testing.assert_close(
        train(tied(store=DictStore()), STREAM * 2), train(tied(1000), STREAM * 2), rtol=0, atol=0
    )


def test_either_collection_reads_saves_and_exports_the_stored_ids(tmp_path):
    train(parts := tied(store=DictStore()), STREAM)
    other, ids = parts[0].eval(), torch.cat(list(STREAM)).unique()
    wanted = parts[1].read_vectors("a", ids)
    assert wanted[1].all() and len(ids) > 40
    serving.export(other, tmp_path / "published")
    checkpoint.save(tmp_path / "saved", other)
    checkpoint.load(tmp_path / "saved", loaded := tied(1000)[0])
    mc.resize(other, resized := tied(1000)[0])
    for reader in (other, loaded, resized):
        torch.testing.assert_close(reader.read_vectors("a", ids), wanted)
    torch.testing.assert_close(serving.load(tmp_path / "published")["a"].lookup(ids), wanted)
    compiled = torch.compile(other, backend="eager")(ids_only(x=ids))[0]
    assert torch.equal(compiled.values(), wanted[0])
    other.write_vectors("a", torch.arange(-100, 0), torch.ones(100, 4))
    assert parts[1].read_vectors("a", torch.arange(-100, 0))[0].eq(1).all()


def test_a_shared_table_keeps_its_store_in_a_copy_and_when_the_other_collection_goes(tmp_path):
    train(parts := tied(store=tmp_path), STREAM)
    ids = torch.cat(list(STREAM)).unique()
    for copied in (copy.deepcopy(parts[0]), *pickle.loads(pickle.dumps(parts))):
        assert copied.read_vectors("a", ids)[1].all()
    del parts[1]
    gc.collect()
    train(parts, STREAM[:2])
    assert parts[0].read_vectors("a", ids)[1].all()
    train(parts := tied(store=DictStore()), STREAM)
    parts[1].close()
    with pytest.raises(mc.store.StoreError, match="was closed"):
        train(parts[:1])


def test_two_stores_behind_one_map_are_refused():
    module = mc.ManagedCollisionModule(40, **ALWAYS)
    parts = [behind(module, case, store=DictStore()) for case in (ONE, WIDER)]
    with pytest.raises(RuntimeError, match="both have a store"):
        train(parts)
    assert not module.stats().occupancy


def managed_twice():
    inner = collection_of(ONE)
    first = mc.manage(inner, **ALWAYS)
    train([first])
    return first, mc.manage(inner, num_partitions=3)


def tied_behind_two_maps():
    first, second = managed(ONE), managed(SEQUENCE)
    train([first])
    second.embeddings["a"].weight = first.embedding_bags["a"].weight
    return first, second


@pytest.mark.parametrize("build", [managed_twice, tied_behind_two_maps])
@pytest.mark.parametrize(
    "use",
    [
        lambda sparse: sparse(ids_only(x=[1])),
        lambda sparse: sparse.write_vectors("a", torch.tensor([1]), torch.ones(1, 4)),
        lambda sparse: sparse.load_state_dict(sparse.state_dict()),
        lambda sparse: sparse.reset_parameters(),
        lambda sparse: mc.resize(managed(ONE), sparse),
    ],
)
def test_a_weight_behind_a_second_map_is_refused_and_left_as_it_was(build, use):
    first, second = build()
    with pytest.raises(RuntimeError, match="already hold the ids of another map"):
        use(second)
    untouched = managed(ONE)
    train([untouched])
    torch.testing.assert_close(first.state_dict(), untouched.state_dict(), rtol=0, atol=0)


def test_a_view_that_shares_a_models_tensors_reads_it():
    model, view = managed(ONE), managed(ONE).eval()
    train([model])
    expected = model.read_vectors("a", STREAM[-1])[0]
    called = torch.func.functional_call(view, model.state_dict(), (ids_only(x=STREAM[-1]),))
    assert torch.equal(called.values(), expected)
    view.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(vectors(view, STREAM[-1]), expected)


def test_two_tables_of_one_collection_with_one_weight_are_refused():
    sparse = managed(Case((Spec("a", ("x",)), Spec("b", ("y",)))))
    sparse.embedding_bags["b"].weight = sparse.embedding_bags["a"].weight
    with pytest.raises(RuntimeError, match="They are tied"):
        sparse(ids_only(x=[1], y=[2]))
    assert not any(stats.occupancy for stats in sparse.stats().values())


def test_weights_can_be_managed_again_once_their_collection_is_dropped():
    inner = collection_of(ONE)
    sparse = mc.manage(inner, **ALWAYS)
    old_graph = vectors(sparse, [1, 2])
    sparse = mc.manage(inner, **ALWAYS)
    torch.testing.assert_close(train([sparse]), train([managed(ONE)]))
    assert old_graph.requires_grad


def test_a_map_is_replaced_only_outside_a_collection():
    module = mc.ManagedCollisionModule(40, **ALWAYS)
    module.id_map = replacement = mc.IdMap(40)
    module({"x": torchrec.JaggedTensor(torch.arange(3), lengths=torch.tensor([3]))})
    assert replacement.stats().occupancy == 3
    sparse = behind(module, ONE)
    with pytest.raises(RuntimeError, match="cannot be replaced"):
        module.id_map = mc.IdMap(40)
    assert sparse.stats()["a"].occupancy == 3


def test_calling_the_maps_of_a_collection_refreshes_its_rows():
    sparse = managed(ONE)
    for ids in STREAM:
        sparse.managed_collision_collection(ids_only(x=ids))
    assert torch.equal(sparse.read_vectors("a", ids)[0], vectors(managed(ONE), ids))
    assert sparse.managed_collision_collection.evict() == {"a": None}
