"""A new id starts as a row of the plain table would, however that was initialised."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torchrec
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mc_modules as mc
from mc_modules import checkpoint

from ..models import Case, Spec, Trainer, collection_of, ids_only, managed

IDS = torch.arange(2000)


def plain(rows=5000, dim=8, device=None, **options):
    config = torchrec.EmbeddingBagConfig(rows, dim, "a", feature_names=["x"], **options)
    return torchrec.EmbeddingBagCollection([config], device=device)


def weight_of(collection):
    return next(collection.parameters()).data


def fresh(sparse, ids=IDS):
    """The first vectors of new ids. They go in small batches, and leave again."""
    vectors = []
    for part in ids.split(max(len(weight_of(sparse)) // 4, 1)):
        vectors.append(sparse(ids_only(x=part)).values().detach())
        sparse.remove("a", part)
    return torch.cat(vectors)


def assert_alike(vectors, rows):
    levels = torch.tensor([0.03, 0.25, 0.5, 0.75, 0.97])
    ours, theirs = (own.float().flatten()[: 10**6].quantile(levels) for own in (vectors, rows))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0.12 * float(rows.float().std()))


def test_new_weights_follow_from_seed_table_and_id_within_the_range():
    def weights(name, ids, rows=5000, **options):
        sparse = managed(Case((Spec(name, ("x",), rows=rows),), options=options))
        return sparse(ids_only(x=ids)).values()

    first = weights("a", IDS)
    assert torch.equal(first, weights("a", IDS.flip(0), rows=7000).flip(0))
    assert (first != weights("b", IDS)).all()
    assert (first != weights("a", IDS, seed=1)).all()
    assert -0.5 <= first.min() < -0.49 < 0.49 < first.max() <= 0.5
    assert first.std().item() == pytest.approx(12**-0.5, rel=0.03)


def test_an_init_fn_that_ignores_the_height_gives_the_same_weights_at_any():
    normal = partial(nn.init.normal_, mean=3.0, std=0.1)
    first, second = (fresh(mc.manage(plain(rows, init_fn=normal))) for rows in (500, 50_000))
    assert torch.equal(first, second)
    assert (first.mean().item(), first.std().item()) == pytest.approx((3.0, 0.1), rel=0.03)


@pytest.mark.parametrize("rows", [700, 200_000])
@pytest.mark.parametrize(
    "init_fn",
    [
        nn.init.xavier_normal_,
        partial(nn.init.kaiming_uniform_, mode="fan_out"),
        nn.init.orthogonal_,
        lambda weight: torch.randn(weight.shape) / len(weight),
    ],
    ids=["xavier", "kaiming", "orthogonal", "returned"],
)
def test_an_init_fn_sees_the_tables_own_height(init_fn, rows):
    sparse = mc.manage(plain(rows, init_fn=lambda weight: weight.data.copy_(init_fn(weight.data))))
    assert_alike(fresh(sparse), init_fn(torch.empty(rows, 8)))


def test_a_table_too_tall_to_call_it_on_gets_its_scale_or_a_refusal(monkeypatch):
    monkeypatch.setattr("mc_modules.tables.initializer._MOST_VALUES", 0)
    tall = mc.manage(plain(400_000, init_fn=nn.init.xavier_normal_))
    assert_alike(fresh(tall), nn.init.xavier_normal_(torch.empty(400_000, 8)))
    with pytest.raises(ValueError, match=r"depends on the table's height.*std="):
        fresh(mc.manage(plain(400_000, init_fn=nn.init.orthogonal_)))
    clipped = partial(nn.init.trunc_normal_, std=0.5, a=-0.5, b=0.5)
    assert_alike(fresh(mc.manage(plain(100_000, init_fn=clipped))), clipped(torch.empty(9999, 8)))


def test_an_init_fn_that_draws_with_numpy_gives_the_same_weights_in_every_run():
    def init_fn(weight):
        weight.data.copy_(torch.from_numpy(np.random.uniform(-1, 1, weight.shape)))

    first, second = (mc.manage(plain(init_fn=init_fn)) for _ in range(2))
    wanted, state = fresh(first), np.random.get_state()[1].copy()
    assert (state == np.random.get_state()[1]).all()
    np.random.rand(1000)
    assert torch.equal(fresh(second), wanted)


def test_a_small_table_tells_a_new_scale_from_its_init_fns():
    sparse = mc.manage(plain(64, 16, init_fn=partial(nn.init.normal_, std=0.02)))
    nn.init.normal_(weight_of(sparse), std=0.01)
    assert fresh(sparse).std().item() == pytest.approx(0.01, rel=0.1)


def test_weights_that_are_initialised_after_a_dry_run_are_followed():
    (sparse := mc.manage(plain()))(ids_only(x=[-1, -2]))
    nn.init.normal_(weight_of(sparse), std=0.5)
    assert_alike(fresh(sparse), 0.5 * torch.randn(5000, 8))
    assert not sparse.eval()(ids_only(x=[-3])).values().any()


INITS = {
    "normal": partial(nn.init.normal_, mean=0.5, std=0.02),
    "uniform": partial(nn.init.uniform_, a=-3.0, b=1.0),
    "xavier": nn.init.xavier_uniform_,
    "clipped": partial(nn.init.trunc_normal_, std=0.02, a=-0.04, b=0.04),
    "zeros": nn.init.zeros_,
    "constant": partial(nn.init.constant_, val=0.3),
    "scaled": lambda weight: weight.mul_(10),
}


@pytest.mark.parametrize(
    ("name", "when"),
    [
        *((name, "after manage") for name in INITS),
        *(
            (name, when)
            for name in ("normal", "scaled")
            for when in ("before manage", "after to_empty")
        ),
    ],
)
def test_weights_that_are_initialised_after_building_are_followed(name, when):
    init = INITS[name]
    bags = plain(device=torch.device("meta" if when == "after to_empty" else "cpu"))
    if when == "before manage":
        init(weight_of(bags))
    sparse = mc.manage(bags)
    if when == "after to_empty":
        sparse.to_empty(device="cpu")
    if when != "before manage":
        init(weight_of(sparse))
    assert_alike(fresh(sparse), init(weight_of(plain())))
    assert not sparse.eval()(ids_only(x=[-1])).values().any()


@settings(max_examples=30)
@given(
    st.integers(2, 3000),
    st.integers(1, 40),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.booleans(),
)
def test_weights_that_nobody_touched_are_not_taken_for_another_way(rows, dim, dtype, custom):
    options = {"init_fn": nn.init.xavier_normal_} if custom and rows > 30 else {}
    sparse = mc.manage(plain(rows, dim, **options)).to(dtype)
    sparse(ids_only(x=[1]))
    assert sparse.table_set["a"].id_map.initial_weights == 0


def initialised(rows=5000):
    sparse = mc.manage(plain(rows))
    nn.init.normal_(weight_of(sparse), std=0.02)
    return sparse


def test_the_draw_of_the_users_weights_does_not_change_an_ids():
    assert torch.equal(fresh(initialised()), fresh(initialised()))


def test_a_resumed_job_follows_them_without_initialising_again(tmp_path):
    (sparse := initialised())(ids_only(x=[-1]))
    checkpoint.save(tmp_path, sparse)
    loaded, resized, moved = (mc.manage(plain(rows)) for rows in (5000, 20_000, 3000))
    loaded.load_state_dict(sparse.state_dict())
    checkpoint.load(tmp_path, resized)
    mc.resize(sparse, moved)
    copied, wanted = copy.deepcopy(sparse), fresh(sparse)
    for each in (loaded, resized, moved, copied):
        assert torch.equal(fresh(each), wanted)
    sparse.reset_parameters()
    assert torch.equal(fresh(sparse), fresh(mc.manage(plain())))


@pytest.mark.parametrize(
    "init",
    [
        lambda weight: weight.copy_(torch.arange(8.0)),
        lambda weight: weight[:, 0].zero_(),
        lambda weight: weight.exponential_(),
        lambda weight: weight.fill_(torch.nan),
    ],
)
def test_any_other_way_is_refused(init):
    sparse = mc.manage(plain())
    init(weight_of(sparse))
    with pytest.raises(ValueError, match=r"Table 'a'.*init_fn.*write_vectors"):
        sparse(ids_only(x=[1]))
    assert sparse.steps("a") == 0


def test_columns_that_an_init_fn_sets_apart_stay_so():
    vectors = fresh(mc.manage(plain(init_fn=lambda weight: weight.data.normal_()[:, 0].zero_())))
    assert not vectors[:, 0].any() and vectors[:, 1:].all()


def test_an_init_fn_that_copies_a_pretrained_matrix_is_refused():
    pretrained = torch.randn(5000, 8)
    with pytest.raises(ValueError, match=r"any height.*write_vectors"):
        fresh(mc.manage(plain(init_fn=lambda weight: weight.data.copy_(pretrained))))


def first_vectors(how, place):
    case = Case((Spec("a", ("x",), rows=4000, place=place),))
    bags = collection_of(case, torch.device("cpu" if how == "before" else "meta"))
    if how == "init_fn":
        bags.embedding_bag_configs()[0].init_fn = nn.init.xavier_normal_
    sparse = mc.manage(bags, num_partitions=4)
    if not torch.distributed.is_initialized() and how != "before":
        sparse.to_empty(device="cpu")
    if how == "before":
        INITS["normal"](weight_of(sparse))
    sparse = Trainer(case, sparse).sparse
    if how in ("after", "refused"):
        local = sparse.table_set["a"].weight
        INITS["normal"](local) if how == "after" else local.exponential_()
    if how == "refused":
        with pytest.raises(ValueError, match="init_fn"):
            sparse(ids_only(x=IDS))
        return None
    with torch.no_grad():
        return sparse(ids_only(x=IDS)).values()


@pytest.mark.parametrize("place", ["rows", 1])
def test_sharding_changes_none_of_it(ranks, place):
    for how in ("init_fn", "before", "after"):
        for vectors in ranks(2, first_vectors, how, place):
            assert torch.equal(vectors, first_vectors(how, place)), how
    ranks(2, first_vectors, "refused", place)


@pytest.mark.parametrize("how", ["load", "resize"])
def test_what_training_left_in_free_rows_is_no_pattern_for_new_ids(how, tmp_path):
    def build(rows):
        return mc.manage(plain(rows, weight_init_min=-0.5, weight_init_max=0.5))

    used = build(300)
    used.write_vectors("a", IDS[:250], torch.rand(250, 8) + 3)
    if how == "load":
        checkpoint.save(tmp_path, build(200))
        checkpoint.load(tmp_path, used)
    else:
        mc.resize(build(200), used)
    assert torch.equal(fresh(used, IDS[:50]), fresh(build(300), IDS[:50]))


def save_untrained(case, folder):
    checkpoint.save(folder, Trainer(case).model)


def test_a_table_that_was_sharded_from_meta_starts_alike_under_another_plan(ranks, tmp_path):
    case = Case((Spec("a", ("x",), rows=300, partitions=3),), meta=True)
    ranks(3, save_untrained, case, tmp_path)
    checkpoint.load(tmp_path, (loaded := Trainer(case)).model)
    free = weight_of(loaded.sparse)[weight_of(loaded.sparse).any(1)]
    assert len(free.unique(dim=0)) == len(free) == 297
    assert torch.equal(fresh(loaded.sparse, IDS[:50]), fresh(managed(case), IDS[:50]))
