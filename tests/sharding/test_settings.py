"""A setting means the same under every plan, or sharding refuses it."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.model_tracker import types as tracking

import mc_modules as mc

from ..models import (
    Case,
    Spec,
    Trainer,
    assert_same_run,
    collection_of,
    draw_samples,
    ids_only,
    managed,
    run,
)
from .test_around import CASE, with_sibling


def counting(**options):
    return {
        "weight_decay": 0.5,
        "weight_decay_mode": fbgemm.WeightDecayMode.COUNTER,
        "counter_based_regularization": fbgemm.CounterBasedRegularizationDefinition(
            fbgemm.CounterWeightDecayMode.DECOUPLE, counter_halflife=3, **options
        ),
    }


def refused_options():
    modes, ratio = fbgemm.LearningRateMode, fbgemm.TailIdThreshold(0.5, is_ratio=True)
    writeback = fbgemm.UserEnabledConfigDefinition(use_writeback_bwd_prehook=True)
    for fused, cause in [
        ({"extra_optimizer_config": writeback}, "use_writeback_bwd_prehook"),
        ({"optimizer": EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD}, "ENSEMBLE"),
        ({"optimizer": EmbOptimType.NONE}, "NONE"),
        (counting(learning_rate_mode=modes.TAIL_ID_LR_INCREASE), "largest count"),
        (counting(learning_rate_mode=modes.COUNTER_SGD, tail_id_threshold=ratio), "largest count"),
    ]:
        with pytest.raises(ValueError, match=f"Table 'a'.*{cause}"):
            Trainer(Case(fused=fused))


def test_fused_options_that_would_mean_something_else_are_refused(ranks):
    ranks(1, refused_options)


def refused_settings():
    case = Case((Spec("a", ("x",)), Spec("b", ("z",), partitions=None)), sequence=True)
    for table, name in [("a", "padding_idx"), ("b", "padding_idx"), ("a", "scale_grad_by_freq")]:
        sparse = managed(case)
        setattr(sparse.embeddings[table], name, 1)
        with pytest.raises(ValueError, match=f"Table '{table}'.*{name}"):
            Trainer(case, sparse)
    config = torchrec.EmbeddingConfig(96, 4, "a", torchrec.DataType.INT8)
    with pytest.raises(ValueError, match=r"Table 'a'.*data_type=INT8"):
        Trainer(
            replace(case, tables=case.tables[:1]), mc.manage(torchrec.EmbeddingCollection([config]))
        )
    config = torchrec.EmbeddingBagConfig(96, 4, "a", num_embeddings_post_pruning=10)
    with pytest.raises(ValueError, match=r"Table 'a'.*num_embeddings_post_pruning"):
        Trainer(Case(case.tables[:1]), mc.manage(torchrec.EmbeddingBagCollection([config])))


def test_maps_on_meta_are_sharded_with_weights_that_are_not(ranks):
    steps = draw_samples(Case(), 4)
    assert_same_run(ranks(2, train_with_meta_maps, Case(), steps), run(Case(), steps))


def train_with_meta_maps(case, steps):
    trainer = Trainer(case, mc.manage(collection_of(case), num_partitions=4, device="meta"))
    return trainer.train(steps), trainer.contents(), None


def test_settings_that_sharding_would_drop_are_refused(ranks):
    ranks(1, refused_settings)


def train_with_fields(case, steps):
    bags = collection_of(case)
    for config in bags.embedding_bag_configs():
        vars(config).update(total_num_buckets=7, need_pos=True)
        vars(config).update(input_dim=3, stash_weights=True)
    trainer = Trainer(case, mc.manage(bags, num_partitions=4))
    return trainer.train(steps), trainer.contents(), None


@pytest.mark.filterwarnings("ignore:.*is full")
def test_the_other_fields_of_a_config_change_nothing(ranks):
    steps = draw_samples(Case(), 4)
    assert_same_run(ranks(2, train_with_fields, Case(), steps), run(Case(), steps))


def weighted_mean(place):
    case = Case((Spec("a", ("x",), place=place, mean=True),), weighted=True)
    sparse, ids = Trainer(case).sparse, torch.tensor([10, 20, 30])
    sparse.write_vectors("a", ids, ids[:, None].expand(3, 4).float())
    weights, lengths = torch.tensor([1.0, 3.0, 0.5]), torch.tensor([2, 0, 1])
    output = sparse(torchrec.KeyedJaggedTensor(["x"], ids, weights, lengths))
    return (output.wait() if dist.is_initialized() else output)["x"][:, 0].tolist()


def test_a_weighted_mean_divides_by_the_bags_length_under_every_plan(ranks):
    means = [weighted_mean(0), *ranks(2, weighted_mean, 0), *ranks(2, weighted_mean, "rows")]
    assert means == [[(10 + 3 * 20) / 2, 0, 0.5 * 30]] * 5


def trained_after(others):
    """A newcomer's vector and state after three steps, in a table that `others` had filled."""
    options = {"hold_steps": 1, "admission": "always"}
    case = Case((Spec("a", ("x",), rows=5, partitions=1),), options=options, fused=counting())
    trainer = Trainer(case)
    for ids in [others] * 6 + [[99]] * 3:
        trainer.sparse(ids_only(x=ids)).wait().values().sum().backward()
    return trainer.contents()["a"][99][2], trainer.sparse.stats()["a"].evictions


def test_a_new_id_does_not_inherit_the_counts_of_weight_decay(ranks):
    [(reused, evictions)], [(fresh, none)] = (ranks(1, trained_after, x) for x in (range(4), [0]))
    assert (evictions, none) == (1, 0)
    torch.testing.assert_close(reused, fresh)


def track_raw_ids():
    def build(*skipped):
        configs = tracking.ModelTrackerConfigs(tracking.RawIdTrackerConfig(fqns_to_skip=skipped))
        return with_sibling(CASE, model_tracker_configs=configs)

    with pytest.raises(RuntimeError, match=r"raw id tracker.*\['a', 'b'\].*fqns_to_skip"):
        build()
    return [
        len(t.tracked_modules) for s in ("a", "sparse") for t in build(s).model_trackers.values()
    ]


@pytest.mark.skipif(not hasattr(tracking, "RawIdTrackerConfig"), reason="not in this TorchRec")
def test_the_raw_id_tracker_is_refused_unless_it_skips_managed_tables(ranks):
    assert ranks(1, track_raw_ids) == [[0, 0]]
