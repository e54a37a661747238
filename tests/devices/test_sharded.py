"""The core of the sharded tests again, on GPUs and NCCL and on a pretended GPU.

What the ranks give is compared with an unsharded module on the CPU.
"""

import pytest
import torch

from ..models import Case, assert_same_run, draw_samples, maps_alone, paired, run
from ..sharding import test_exchange as exchange
from ..sharding import test_same_results as results
from ..sharding import test_updates as updates
from ..sharding.test_same_results import MIXED, MIXED_SEQUENCES

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")


@pytest.fixture
def several(kind):
    if kind == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.mark.parametrize(
    ("world_size", "pipelined", "sequence"),
    [(1, True, False), (2, False, False), (2, True, True)],
)
def test_training_with_evictions(gpus, world_size, pipelined, sequence):
    results.test_training_with_evictions(gpus, world_size, pipelined, sequence, True)


@pytest.mark.parametrize(("optimizer", "planned"), [("sgd", True), ("adagrad", False)])
def test_other_optimizers_and_the_default_planner(gpus, optimizer, planned):
    results.test_other_optimizers_and_the_default_planner(gpus, optimizer, planned, True)


@pytest.mark.parametrize(
    "case",
    [Case(MIXED, weighted=True, pipelined=True), Case(MIXED_SEQUENCES, sequence=True)],
    ids=["weighted", "sequence"],
)
def test_awkward_tables_empty_batches_and_an_idle_rank(gpus, case):
    results.test_awkward_tables_and_batches(gpus, case, [0, 0, 0.5], True)


def test_half_precision_tables(gpus):
    results.test_half_precision_tables(gpus, False)


@pytest.mark.parametrize(
    "case", [Case(MIXED[:4], weighted=True), Case(MIXED_SEQUENCES[:4], sequence=True)]
)
def test_variable_batches(gpus, case):
    results.test_variable_batch_per_feature_equals_the_batch_written_out(gpus, case, True)


def test_long_bags_beside_short_ones(gpus):
    exchange.test_long_bags_beside_short_ones_train_as_unsharded(gpus, True, True)


@pytest.mark.parametrize("build", [paired, maps_alone])
def test_remapped_features(gpus, build):
    exchange.test_remapped_features_have_rows_of_the_whole_tables(gpus, build, True)


def test_a_bad_batch(gpus, several):
    exchange.test_a_bad_batch_raises_on_every_rank_and_the_next_step_works(gpus, True)


def test_quantised_replies(gpus, several):
    options = {"forward_precision": exchange.CommType.FP16}
    exchange.test_quantised_replies(gpus, False, options, torch.float16, 1e-2)


def test_accumulated_gradients(gpus):
    updates.test_rows_are_held_until_the_step_as_they_are_unsharded(gpus, MIXED, True)


def test_a_frozen_table(gpus):
    updates.test_a_frozen_table_stands_still_beside_one_that_learns(gpus, {})


def test_position_weights(gpus):
    updates.test_position_weights_train_when_sharded(gpus, True)


@pytest.mark.gpu
def test_a_checkpoint_goes_from_the_cpu_to_gpus_and_back(ranks, tmp_path):
    case, there, back = Case(meta=True), tmp_path / "there", tmp_path / "back"
    steps = draw_samples(case, 9)
    run(case, steps[:3], save=there)
    ranks.on("cuda", 2, run, case, steps[3:6], load=there, save=back)
    assert_same_run([run(case, steps[6:], load=back)], run(case, steps))


@pytest.mark.gpu
def test_a_step_of_adam(ranks):
    """One step only: from the second on, PyTorch's Adam also moves rows that were not read."""
    case = Case(optimizer="adam")
    steps = draw_samples(case, 1)
    assert_same_run(ranks.on("cuda", 2, run, case, steps), run(case, steps), tolerance=1e-3)
