"""TorchRec's and PyTorch's tools work on a sharded model, or are refused at once by name."""

import inspect
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec.distributed.train_pipeline as pipelines
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.model_tracker import types as tracking
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import sharding
from benchmarks import waiting

from ..models import (
    CPU,
    LR,
    Batch,
    Case,
    Model,
    Spec,
    Trainer,
    assert_same_contents,
    assert_same_run,
    batches_of,
    collection_of,
    draw_samples,
    features_of,
    ids_only,
    managed,
    merged,
    plan_for,
    run,
    sharders_for,
)
from .test_pipeline import PLAIN, Siblings

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

CASE = Case((Spec("a", ("x", "y"), rows=101, partitions=5), Spec("b", ("z",), rows=50, place=1)))
STEPS = draw_samples(CASE, 6)
META = torch.device("meta")


def with_sibling(case, dense=False, **options):
    model, sharders = Siblings(case), sharders_for(case)
    plans = {"sparse": plan_for(case, model.sparse, sharders)}
    plans["plain"] = plan_for(PLAIN, model.plain, sharders)
    if dense:
        model.dense = nn.Linear(1, 1)
    return DistributedModelParallel(
        model, device=CPU, plan=ShardingPlan(plans), sharders=sharders, **options
    )


def track(**options):
    if hasattr(tracking, "DeltaTrackerConfig"):
        model = with_sibling(CASE, dense=True)  # this tracker expects a DDP wrapper
        return model, model.init_torchrec_delta_tracker(tracking.DeltaTrackerConfig(**options))
    model = with_sibling(CASE, model_tracker_config=tracking.ModelTrackerConfig(**options))
    return model, model.get_model_tracker()


def tracked_rows():
    for mode in tracking.TrackingMode:
        if mode.name != "EMBEDDING":  # which TorchRec refuses for any pooled collection
            with pytest.raises(RuntimeError, match=r"delta tracker.*\['a', 'b'\].*fqns_to_skip"):
                track(tracking_mode=mode)
    model, tracker = track(fqns_to_skip=["_embedding_module"])
    model(Batch(ids_only(**dict.fromkeys("xyzp", torch.tensor([3, 4]))), torch.tensor(1.0)))
    read = getattr(tracker, "get_unique_ids", None) or tracker.get_delta_ids
    return {name.split(".")[-1]: rows.tolist() for name, rows in read().items()}


def test_the_delta_tracker_is_refused_unless_it_skips_managed_tables(ranks):
    assert ranks(2, tracked_rows)[0] == {"plain": [3, 4]}


def train_beside_a_sibling(case, early):
    model, results = with_sibling(case), []
    steps = [[sample | {"p": [(3, 1.0)]} for sample in samples] for samples in STEPS]
    batches = [Batch(features_of(s[dist.get_rank() :: 2], "xyzp"), torch.ones(())) for s in steps]
    pipeline, source = (
        TrainPipelineSparseDist(
            model, model.fused_optimizer, CPU, free_features_storage_early=early
        ),
        iter(batches),
    )
    for _ in batches:
        results.append(pipeline.progress(source).item())
    return results, batches[-1].features.values().untyped_storage().nbytes() == 0


@pytest.mark.skipif(
    "free_features_storage_early" not in inspect.signature(TrainPipelineSparseDist).parameters,
    reason="not in this TorchRec",
)
@pytest.mark.parametrize(
    "case",
    [
        replace(CASE, weighted=True),
        replace(CASE, sequence=True),
        Case((Spec("a", ("x",), partitions=1, place=0, mean=True),)),
    ],
    ids=["weighted", "sequence", "one owner"],
)
def test_a_sibling_may_free_the_batch_early(ranks, case):
    expected = [(losses, True) for losses, _ in ranks(2, train_beside_a_sibling, case, False)]
    assert ranks(2, train_beside_a_sibling, case, True) == expected


# Some pipelines assume a GPU's streams, whatever their device.
@mock.patch.object(torch.Tensor, "record_stream", lambda *_: None)
@mock.patch.object(torch, "get_device_module", lambda *_: torch.cpu)
@mock.patch.object(torch.cpu.Stream, "device", CPU, create=True)
def train_through(name):
    trainer, source = Trainer(CASE), iter(batches_of(CASE, STEPS))
    pipeline = getattr(pipelines.train_pipelines, name)(trainer.model, trainer.optimizer, CPU)
    return [pipeline.progress(source) for _ in STEPS], trainer.contents(), None


@pytest.mark.parametrize(
    "name", ["TrainPipelineBase", "TrainPipelineSparseDistLite", "TrainPipelineFusedSparseDist"]
)
def test_other_pipelines_train_alike(ranks, name):
    if not hasattr(pipelines.train_pipelines, name):
        pytest.skip("not in this TorchRec")
    assert_same_run(ranks(2, train_through, name), run(CASE, STEPS))


def test_the_semi_synchronous_pipeline_gives_the_same_maps(ranks):
    contents = merged([own for _, own, _ in ranks(2, train_through, "TrainPipelineSemiSync")])
    expected = run(CASE, STEPS)[1]  # vectors differ, since they are read a step early
    assert {i: e[:2] for i, e in contents["a"].items()} == {
        i: e[:2] for i, e in expected["a"].items()
    }


def evaluate_through_a_pipeline():
    trainer, batches = Trainer(CASE), batches_of(CASE, STEPS)
    trainer.train(STEPS[:3])
    with torch.no_grad():
        expected = [trainer.model.eval()(batch)[1] for batch in batches]
        pipeline = pipelines.EvalPipelineSparseDist(trainer.model, trainer.optimizer, CPU)
        source = iter(batches)
        torch.testing.assert_close([pipeline.progress(source) for _ in batches], expected)


def test_the_evaluation_pipeline_gives_the_same_outputs(ranks):
    ranks(2, evaluate_through_a_pipeline)


def outline(model):
    return {key: (value.size(), value.dtype) for key, value in model.state_dict().items()}


def outlines_on_meta(case):
    model, sharders = Model(managed(case, META)), sharders_for(case)
    plan = ShardingPlan({"sparse": plan_for(case, model.sparse, sharders)})
    model = DistributedModelParallel(
        model, device=META, plan=plan, sharders=sharders, init_data_parallel=False
    )
    for table in model.module.sparse.table_set.tables.values():
        assert table.id_map.ids.is_meta and table.weight.is_meta
    with pytest.raises(RuntimeError, match="meta device"):
        model(batches_of(case, STEPS)[0])
    return outline(model), outline(Trainer(case).model)


@pytest.mark.parametrize("sequence", [False, True])
def test_sharding_onto_the_meta_device_gives_the_state_dicts_shapes(ranks, sequence):
    for on_meta, real in ranks(2, outlines_on_meta, replace(CASE, sequence=sequence)):
        assert on_meta == real


def whole_state(offload):
    trainer, fresh = Trainer(CASE), Trainer(CASE)
    trainer.train(STEPS)
    options = StateDictOptions(full_state_dict=True, cpu_offload=offload)
    state = get_model_state_dict(trainer.model.module, options=options)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=offload)
    set_model_state_dict(fresh.model.module, dict(state), options=options)
    vectors = (
        {i: e[2][:4].tolist() for i, e in t.contents()["a"].items()} for t in (trainer, fresh)
    )
    assert next(vectors) == next(vectors)
    return state


@pytest.mark.parametrize(("world_size", "offload"), [(2, False), (3, True)])
def test_a_full_state_dict_is_the_unsharded_models(ranks, world_size, offload):
    reference = Trainer(CASE)
    reference.train(STEPS)
    for state in ranks(world_size, whole_state, offload)[: 1 if offload else None]:
        torch.testing.assert_close(state, dict(reference.model.state_dict()), rtol=1e-4, atol=1e-4)


def save_while_training(folder):
    trainer, group = Trainer(CASE), dist.new_group(backend="gloo")
    trainer.train(STEPS[:3])
    state = {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
    saving = dcp.async_save(state, storage_writer=dcp.FileSystemWriter(folder), process_group=group)
    trainer.train(STEPS[3:])
    saving.result(waiting.SECONDS)
    resumed = Trainer(CASE)
    resumed.load(folder)
    return resumed.contents()


def test_async_save_on_a_group_of_its_own_saves_the_step_at_which_it_was_called(ranks, tmp_path):
    saved = merged(ranks(2, save_while_training, str(tmp_path)))
    assert_same_contents(saved, run(CASE, STEPS[:3])[1])


def train_with_processors(as_collection, pipelined=False):
    case, sharded = replace(CASE, weighted=True), dist.is_initialized()
    device = META if sharded else CPU
    processors = {name: PositionWeightedModule(3, device) for name in "xyz"}
    if as_collection:
        processors = PositionWeightedModuleCollection(dict.fromkeys("xyz", 3), device)
    model = Model(FeatureProcessedEmbeddingBagCollection(managed(case, device), processors))
    if sharded:
        sharders = sharding.default_sharders({"learning_rate": LR})
        model = DistributedModelParallel(model, device=CPU, sharders=sharders)
    dense = [p for name, p in model.named_parameters() if "position_weight" in name]
    optimizer = torch.optim.SGD(dense if sharded else model.parameters(), LR)
    batches = [Batch(only_xyz(b.features), b.scale) for b in batches_of(case, STEPS)]
    kind = TrainPipelineSparseDist if pipelined else pipelines.TrainPipelineBase
    pipeline, source = kind(model, optimizer, CPU), iter(batches)
    return [pipeline.progress(source)[0] for _ in batches], torch.cat(dense).detach()


def only_xyz(features):
    return features.permute([features.keys().index(key) for key in "xyz"])


@pytest.mark.parametrize(
    ("as_collection", "pipelined"), [(True, False), (True, True), (False, True)]
)
def test_feature_processors_around_a_collection_train_as_unsharded(ranks, as_collection, pipelined):
    losses, weights = train_with_processors(as_collection)
    first, second = ranks(2, train_with_processors, as_collection, pipelined)
    assert (weights != 1).all()
    torch.testing.assert_close(
        (torch.stack(first[0]) + torch.stack(second[0])) / 2, torch.stack(losses)
    )
    torch.testing.assert_close([first[1], second[1]], [weights, weights])


def plain_with_processors():
    bags = collection_of(replace(PLAIN, weighted=True), META)
    model = FeatureProcessedEmbeddingBagCollection(bags, PositionWeightedModuleCollection({"p": 3}))
    model = DistributedModelParallel(nn.Sequential(model), sharders=sharding.default_sharders())
    return type(model.module[0]).__name__


def test_feature_processors_around_a_plain_collection_are_left_to_torchrec(ranks):
    assert ranks(1, plain_with_processors) == ["ShardedFeatureProcessedEmbeddingBagCollection"]


def clipped_step(sequence):
    """How far one step moves an id's vector that 6 samples a rank give gradients of 1 and 0.01."""
    case = Case((Spec("a", ("x",)),), sequence=sequence)
    params = {"learning_rate": 1.0, "gradient_clipping": True, "max_gradient": 0.1}
    sparse, sharders = managed(case), sharding.default_sharders(params)
    plan = ShardingPlan({"": plan_for(case, sparse, sharders)})
    sparse = DistributedModelParallel(sparse, device=CPU, plan=plan, sharders=sharders).module
    output = sparse(ids_only(x=[7] * 6)).wait()
    before = sparse.read_vectors("a", torch.tensor([7]))[0]
    vectors = (output["x"] if sequence else output).values()
    (vectors * torch.tensor([1, -1, 0.01, 0])).sum().backward()
    return before - sparse.read_vectors("a", torch.tensor([7]))[0]


@pytest.mark.parametrize("sequence", [False, True])
def test_gradient_clipping_limits_each_samples_gradient(ranks, sequence):
    for moved in ranks(2, clipped_step, sequence):
        torch.testing.assert_close(moved, 12 * torch.tensor([[0.1, -0.1, 0.01 / 2, 0]]))


def other_calls():
    model = Trainer(CASE).model
    assert model.sparse_grad_parameter_names() == []
    nccl = getattr(torch._C._distributed_c10d, "ProcessGroupNCCL", type("NotBuilt", (), {}))
    with (
        mock.patch.object(torch._C._distributed_c10d, "ProcessGroupNCCL", nccl, create=True),
        pytest.raises(TypeError, match="sharded collection cannot be copied"),
    ):
        model.copy(CPU)
    with pytest.raises(AssertionError, match="reshard is not implemented"):
        model.reshard({"sparse": (0.0, {})}, sharded_module_fqn="sparse")
    for option in ("enable_raw_embedding_streaming", "use_writeback_bwd_prehook"):
        with pytest.raises(ValueError, match=f"Table 'a'.*{option}"):
            sharders = sharding.default_sharders({option: True})
            DistributedModelParallel(Model(managed(CASE)), device=CPU, sharders=sharders)


def test_copying_resharding_and_some_fused_params_are_refused(ranks):
    ranks(2, other_calls)
