import copy
import gc
import tempfile
from collections import Counter
from functools import partial

import pytest
import torch
import torchrec
from torch import nn
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad

import mc_modules as mc
from mc_modules import checkpoint, serving
from mc_modules.adoption import adopt, counting

from ..models import ids_only
from ..releases import recipes
from .models import (
    DIM,
    HEIGHTS,
    Batch,
    Net,
    assert_same_outputs,
    batches,
    collection,
    counts_in,
    hashed,
    modulo,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
STEPS = list(batches())
OPTIMIZERS = {
    "adagrad": partial(torch.optim.Adagrad, lr=0.1),
    "adam": partial(torch.optim.Adam, lr=0.05),
    "momentum": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
}


def trained(sequence=False, row_of=modulo):
    source = Net(sequence=sequence)
    train(source, torch.optim.SGD(source.parameters(), 0.02), (hashed(f, row_of) for f in STEPS))
    source.norm(torch.randn(4, 1))
    return source


def one_table(rows, **options):
    config = torchrec.EmbeddingBagConfig(rows, DIM, "t", feature_names=["f"])
    bags = torchrec.EmbeddingBagCollection([config])
    return mc.manage(bags, **options) if options else bags


def with_rows(sparse, table):
    return set(
        sparse.managed_collision_collection.managed_collision_modules[table]
        .id_map.items()[0]
        .tolist()
    )


def xor_fold(table, ids):
    ids ^= ids >> 17  # in place, which must do no harm
    return ids.abs() % HEIGHTS[table]


@pytest.mark.parametrize(("sequence", "row_of"), [(False, xor_fold), (True, None)])
def test_the_target_gives_the_sources_outputs(sequence, row_of):
    oracle = (lambda table, ids: row_of(table, ids.clone())) if row_of else modulo
    source, target = trained(sequence, oracle), Net(400, sequence)
    before = copy.deepcopy(source.state_dict())
    report = mc.adopt(source, target, iter(STEPS), row_of=row_of)
    assert report == {table: (len(counts_in(STEPS, table)), 0) for table in "ab"}
    assert_same_outputs(source, target, STEPS, oracle)
    torch.testing.assert_close(source.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(target.norm.state_dict(), source.norm.state_dict())
    ids, counts = zip(*counts_in(STEPS, "a").items(), strict=True)
    assert target.sparse.usage("a", torch.tensor(ids))[0].tolist() == list(counts)
    vectors, found = target.sparse.read_vectors("a", torch.tensor([12345]))
    assert not (found.any() or vectors.any())


@pytest.mark.parametrize("wrap", [lambda f: Batch(torch.ones(1), f), lambda f: (1, {"k": [f]})])
def test_a_batch_can_hold_its_features(wrap):
    source, target = trained(), Net(400)
    mc.adopt(source, torch.compile(target), map(wrap, STEPS))
    assert_same_outputs(source, target, STEPS)


@pytest.mark.parametrize(
    ("kind", "rows"), [("adagrad", 30), ("adam", 30), ("adam", 400), ("momentum", 400)]
)
def test_without_collisions_both_train_on_alike(kind, rows):
    """In 30 rows most ids are stored, and an optimizer that moves idle rows would differ."""
    steps = list(batches(size=4, vocabulary=36))
    distinct = {t: sorted(counts_in(steps, t)) for t in "ab"}

    def row_of(table, ids):
        return torch.searchsorted(torch.tensor(distinct[table]), ids)

    source, target = Net(), Net(rows, **{"store": mc.store.MemoryStore()} if rows < 400 else {})
    theirs, ours = (OPTIMIZERS[kind](model.parameters()) for model in (source, target))
    train(source, theirs, (hashed(f, row_of) for f in steps))
    mc.adopt(source, target, steps, row_of=row_of)
    more = steps[:3] if rows == 400 or kind == "adagrad" else steps[:1]
    train(source, theirs, (hashed(f, row_of) for f in more))
    train(target, ours, more)
    assert_same_outputs(source, target, more, row_of)


def test_state_goes_only_to_an_optimizer_of_its_kind():
    source, target = one_table(10), one_table(100, seed=1)
    theirs = torch.optim.Adagrad(source.parameters())
    ours = RowWiseAdagrad(target.parameters())
    source(ids_only(f=[3])).values().sum().backward()
    theirs.step()
    with pytest.warns(RuntimeWarning, match=r"\{'t': \['Adagrad'\]\} starts afresh"):
        mc.adopt(source, target, ids_only(f=[3, 13]))
    assert not ours.state[target.embedding_bags["t"].weight]["sum"].any()


def test_the_sources_optimizer_can_be_older_than_the_import():
    source, target = one_table(10), one_table(50, seed=1)
    old = object.__new__(torch.optim.Adagrad)  # as before the import gave Optimizer a __new__
    old.__init__(source.parameters(), initial_accumulator_value=9.0)
    new = torch.optim.Adagrad(target.parameters())
    mc.adopt(source, target, ids_only(f=[3]))
    assert [own["sum"].sum() for own in new.state.values()] == [9 * DIM]


def test_the_sources_optimizer_is_found_after_a_freeze_that_came_before_the_target(request):
    source = one_table(10)
    old = torch.optim.Adagrad(source.parameters(), initial_accumulator_value=9.0)  # noqa: F841
    gc.freeze()
    request.addfinalizer(lambda: (gc.unfreeze(), gc.collect(), gc.freeze()))
    target = one_table(50, seed=1)
    new = torch.optim.Adagrad(target.parameters())
    mc.adopt(source, target, ids_only(f=[3]))
    assert [own["sum"].sum() for own in new.state.values()] == [9 * DIM]


@pytest.mark.parametrize("eviction", ["frequency", "lru", "lfu", "none"])
def test_a_small_table_takes_the_most_frequent_ids_in_any_order(eviction):
    counts = {id_ * 7919 - 300: 250 + id_ for id_ in range(60)}  # beyond what "frequency" ranks
    ids = torch.tensor(list(Counter(counts).elements()))
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(len(eviction)))]
    source, target = one_table(11), one_table(21, eviction=eviction)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match="'t': 40"):
        patch.setattr(counting, "WAITING_IDS", 100)
        patch.setattr(counting, "RUN_ENTRIES", 16)
        report = mc.adopt(source, target, (ids_only(f=own) for own in ids.split(999)))
    best = torch.tensor(sorted(counts, key=counts.get)[-20:])
    assert report["t"].taken == 20 and with_rows(target, "t") == set(best.tolist())
    assert target.usage("t", best)[0].tolist() == [counts[id_] for id_ in best.tolist()]
    assert torch.equal(
        target.read_vectors("t", best)[0], source.embedding_bags["t"].weight[best % 11]
    )


def test_a_store_takes_the_rest_and_all_of_it_is_saved_and_served(tmp_path):
    source, target = trained(), Net(21, store=tmp_path / "store")
    report = mc.adopt(source, target, STEPS)
    counts = counts_in(STEPS, "a")
    assert report["a"] == (len(counts), 0)
    assert min(map(counts.get, with_rows(target.sparse, "a"))) == counts.most_common(20)[-1][1]
    assert_same_outputs(source, target, STEPS)
    checkpoint.save(tmp_path / "saved", target)
    checkpoint.load(tmp_path / "saved", resumed := Net(400))
    assert_same_outputs(source, resumed, STEPS)
    serving.export(target, tmp_path / "published")
    resumed.sparse = serving.load(tmp_path / "published").module()
    assert_same_outputs(source, resumed, STEPS)
    target(ids_only(**{key: [9] for key in "xyzp"}))  # no row is held
    assert 9 in with_rows(target.sparse, "a")


@pytest.mark.parametrize("has_store", [False, True])
def test_a_second_call_loses_no_id_though_rows_move(tmp_path, has_store):
    source, first, second = one_table(997), torch.arange(1900), torch.arange(1800, 2100)
    build = partial(one_table, 2048, num_partitions=1, store=tmp_path / "s" if has_store else None)
    target = build()
    theirs, ours = (torch.optim.Adagrad(model.parameters()) for model in (source, target))
    weight = source.embedding_bags["t"].weight
    theirs.state[weight]["sum"].copy_(weight.detach().square())
    mc.adopt(source, target, ids_only(f=first))
    id_map = target.managed_collision_collection.managed_collision_modules["t"].id_map
    before = id_map.find(first)
    with pytest.warns(RuntimeWarning, match="no room") if not has_store else torch.no_grad():
        taken, left = mc.adopt(source, target, ids_only(f=second))["t"]
    assert not torch.equal(id_map.find(first), before)
    vectors, found = target.read_vectors("t", ids := torch.arange(2100))
    assert found[first].all() and (taken, left) == (found[second].sum(), (~found).sum())
    assert torch.equal(vectors[found], weight[ids[found] % 997])
    ids, rows = id_map.items()
    assert torch.equal(next(iter(ours.state.values()))["sum"][rows], weight[ids % 997].square())
    state = copy.deepcopy(target.state_dict())
    target.close()
    (resumed := build()).load_state_dict(state)
    resumed.attach_optimizer(torch.optim.Adagrad(resumed.parameters()))
    resumed(ids_only(f=[2099]))
    assert torch.equal(resumed.read_vectors("t", first)[0], vectors[first])


def test_a_second_call_leaves_ids_their_usage_in_rows_and_in_the_store():
    source, target, ids = (
        one_table(11),
        one_table(21, store=mc.store.MemoryStore()),
        torch.arange(60),
    )
    mc.adopt(source, target, ids_only(f=ids[:50].repeat(3)))
    mc.adopt(source, target, ids_only(f=ids))
    assert target.usage("t", ids)[0].tolist() == [3] * 50 + [1] * 10


def test_a_copy_of_the_source_is_a_target_whose_new_ids_start_small():
    source = one_table(4000)
    nn.init.normal_(source.embedding_bags["t"].weight, std=3)  # as training has left it
    target = mc.manage(copy.deepcopy(source))
    with torch.no_grad():
        target(ids_only(f=[5, 6]))  # a dry run, whose ids do not stay
    mc.adopt(source, target, ids_only(f=[1, 4001]))
    assert with_rows(target, "t") == {1, 4001}
    assert target(ids_only(f=range(10, 100))).values().abs().max() < 0.02


def test_two_towers_go_by_their_paths_and_a_bare_collection_by_its_tables():
    source = nn.ModuleDict({"user": one_table(11), "item": one_table(13)})
    target = nn.ModuleDict({"user": one_table(50, seed=1), "item": one_table(50, seed=1)})
    batch = ids_only(f=[100, -5])
    assert mc.adopt(source, target, [batch]) == {"user.t": (2, 0), "item.t": (2, 0)}
    mc.adopt(source.item, alone := nn.Sequential(one_table(50, seed=1)), [batch])
    for ours, theirs in (
        (target.user, source.user),
        (target.item, source.item),
        (alone, source.item),
    ):
        weight = theirs.embedding_bags["t"].weight
        assert torch.equal(ours(batch).values(), weight[batch.values() % len(weight)])
    with pytest.raises(ValueError, match="in the source several times"):
        mc.adopt(source, alone, [batch])


def test_a_table_that_the_source_manages_already_moves_whole():
    source = mc.manage(collection({"a": 300, "b": 53}), tables=["a"])
    source.write_vectors("a", ids := torch.arange(100) << 40, vectors := torch.randn(100, DIM))
    target = mc.manage(collection({"a": 200, "b": 200}))
    assert mc.adopt(source, target, ids_only(z=[54])) == {"a": (100, 0), "b": (1, 0)}
    assert torch.equal(target.read_vectors("a", ids)[0], vectors)
    assert torch.equal(
        target.read_vectors("b", ids[:1] + 54)[0][0], source.embedding_bags["b"].weight[1]
    )


def test_the_old_hash_takes_raw_ids_where_the_target_has_an_input_hash_func():
    source, target = torchrec.EmbeddingBagCollection(recipes.configs()), recipes.mch().eval()
    mc.adopt(source, target, features := ids_only(x=[5, -9], y=[7, 5], z=[1, 100]))
    expected = source(ids_only(x=[5, 39], y=[7, 5], z=[1, 20]))
    assert torch.equal(target(features)[0].values(), expected.values())


def test_collections_that_share_a_map_each_get_their_vectors():
    config, module = collection({"a": 99}).embedding_bag_configs(), mc.ManagedCollisionModule(99)
    maps = partial(mc.ManagedCollisionCollection, {"a": module}, config)
    target = nn.ModuleList(
        mc.ManagedCollisionEmbeddingBagCollection(collection({"a": 99}), maps()) for _ in "12"
    )
    source = nn.ModuleList([collection({"a": 7}), collection({"a": 9})])
    for features in (ids_only(x=[10], y=[20]), ids_only(x=[30], y=[10])):
        mc.adopt(source, target, features)
    for ours, theirs in zip(target, source, strict=True):
        ids, weight = torch.tensor([10, 20, 30]), theirs.embedding_bags["a"].weight
        assert torch.equal(ours.read_vectors("a", ids)[0], weight[ids % len(weight)])
    with pytest.raises(ValueError, match="outside the target"):
        mc.adopt(source[0], target[0], features)


def broken_loader():
    yield STEPS[0]
    raise OSError("the log is cut short")


def with_head(width):
    source = trained()
    source.head = nn.Linear(DIM, width)
    return source


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"source": collection({"a": 9, "p": 20})}, "Table 'b': the source has no"),
        ({"source": collection(HEIGHTS | {"p": 21})}, "'p' is not managed in the target"),
        ({"source": with_head(2)}, r"'head.weight' has the shape \[2, 8\]"),
        ({"source": {}}, "takes two models"),
        ({"batches": []}, "which no batch has: there were none"),
        ({"batches": [ids_only(x=[1], z=[2])]}, r"needs the features \['y'\]"),
        ({"batches": [{"x": torch.ones(3)}]}, "holds no KeyedJaggedTensor"),
        ({"batches": broken_loader()}, "cut short"),
        ({"row_of": lambda table, ids: ids % 54}, "the source has 37 rows"),
        ({"row_of": lambda table, ids: ids[:1] * 0}, "one row for each id"),
        ({"row_of": lambda table, ids: ids.double() % 5}, "must be integers"),
        (
            {
                "batches": [STEPS[0], ids_only(z=[777])],
                "row_of": lambda table, ids: (ids == 777).long() * -1,
            },
            "gives the id 777 the row -1",
        ),
    ],
)
def test_a_refusal_changes_nothing_and_leaves_no_files(tmp_path, monkeypatch, change, cause):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    target = Net(400)
    before = copy.deepcopy(target.state_dict())
    with pytest.raises((ValueError, TypeError, KeyError, OSError), match=cause):
        mc.adopt(**{"source": Net(), "target": target, "batches": STEPS} | change)
    torch.testing.assert_close(target.state_dict(), before, rtol=0, atol=0)
    assert not list(tmp_path.iterdir())


def test_a_target_that_manages_the_source_itself_is_refused():
    with pytest.raises(ValueError, match=r"share its weights.*deepcopy"):
        mc.adopt(source := one_table(50), mc.manage(source), ids_only(f=[1]))


def test_only_a_long_run_shows_progress(monkeypatch, capsys):
    mc.adopt(trained(), Net(400), STEPS)
    assert "adopt" not in capsys.readouterr().err
    monkeypatch.setattr(adopt, "PROGRESS_SECONDS", 1e-9)
    mc.adopt(trained(), Net(400), STEPS)
    shown = capsys.readouterr().err
    assert "counting ids: 6 batches" in shown and "moving ids: 100%" in shown


def test_an_unsharded_fused_source_gives_its_state():
    configs = one_table(10).embedding_bag_configs()
    source = FusedEmbeddingBagCollection(configs, torch.optim.Adagrad, {"lr": 0.1})
    (2 * source(ids_only(f=[3])).values()).sum().backward()
    ours = torch.optim.Adagrad((target := one_table(50, seed=1)).parameters())
    mc.adopt(source, target, features := ids_only(f=[13]))
    assert torch.equal(target(features).values(), source(ids_only(f=[3])).values())
    assert next(iter(ours.state.values()))["sum"].sum() == 4 * DIM


def test_torchrecs_own_managed_tables_are_sent_to_convert():
    bags, cpu = one_table(10), torch.device("cpu")
    module = mc_modules.MCHManagedCollisionModule(10, cpu, mc_modules.LFU_EvictionPolicy(), 1)
    maps = mc_modules.ManagedCollisionCollection({"t": module}, bags.embedding_bag_configs())
    source = nn.Sequential(mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(bags, maps))
    with pytest.raises(ValueError, match=r"mc_modules\.convert"):
        mc.adopt(source, one_table(50, seed=1), ids_only(f=[13]))


def test_what_is_left_behind_is_said_before_the_batches_are_read():
    source, target = trained(), Net(400)
    target.gate, _optimizer = nn.Linear(1, 1), torch.optim.Adagrad(source.head.parameters())
    with pytest.raises(
        RuntimeWarning, match=r"'head.weight': \['Adagrad'\].*named \['gate.weight'"
    ):
        mc.adopt(source, target, iter(lambda: 1 / 0, None))
