"""After a load, everything is as it was at the save, whatever the store, the size or the ranks."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torchrec.distributed.sharding_plan import table_wise
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from mc_modules import checkpoint
from mc_modules.store import StoreError
from mc_modules.tables.optimizers import nested_optimizers

from ..models import (
    Case,
    Spec,
    Trainer,
    collection_of,
    draw_samples,
    ids_only,
    managed,
    merged,
    shard,
)
from ..s3 import use_s3
from ..store.support import DeletingStore, DictStore
from . import towers
from .support import Job, case_of, trained

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "whole_checkpoint_v1"
MOMENTUM = partial(torch.optim.SGD, momentum=0.9)


def test_a_pass_of_nans_is_undone_in_the_table_and_the_store(location, tmp_path):
    job = trained(case_of(location))
    job.save(tmp_path / "good")
    saved, losses = job.rows(), job.train(10)
    job.train(30, scale=float("nan"))
    store = job.sparse.table_set["a"].store
    store.delete(torch.tensor(list(saved)[-20:]))
    assert job.load(tmp_path / "good").rows() == saved
    assert job.train(10) == losses


def test_a_copy_resumes_bit_for_bit_in_a_new_model_with_another_store(tmp_path, small_files):
    job = trained(case_of(tmp_path / "store"), kind=MOMENTUM)
    job.save(tmp_path / "first")
    losses = job.train(15)
    shutil.move(tmp_path / "first", tmp_path / "moved")
    resumed = Job(case_of(DictStore()), MOMENTUM).load(tmp_path / "moved")
    assert resumed.train(15) == losses
    assert resumed.rows() == job.rows() and resumed.dense() == job.dense()


@pytest.mark.parametrize("kind", [DictStore, DeletingStore])
def test_later_ids_are_gone_from_a_store_of_ones_own(tmp_path, kind):
    job = trained(case_of(kind()), 12)
    job.save(tmp_path)
    saved = job.vectors()
    job.train(30)
    assert len(job.vectors()) > len(saved) > 90
    assert job.load(tmp_path).vectors() == saved and job.rows().keys() == saved.keys()


def test_a_checkpoint_of_an_untrained_model_resets_a_trained_one(tmp_path):
    job = Job(case_of(DictStore()), torch.optim.Adam)
    job.save(tmp_path)
    losses = job.train(20)
    assert not job.load(tmp_path).vectors() and job.train(20) == losses


@pytest.mark.parametrize(("rows", "partitions", "has_store"), [(900, 7, False), (40, 2, True)])
def test_another_size_keeps_every_id(tmp_path, small_files, rows, partitions, has_store):
    job = trained(case_of(DictStore()), kind=torch.optim.Adam)
    job.save(tmp_path)
    other = Job(case_of(DictStore() if has_store else None, rows, partitions), torch.optim.Adam)
    assert other.load(tmp_path).rows() == job.rows() and other.dense() == job.dense()
    other.train(3)


def test_a_smaller_table_without_a_store_keeps_the_best_and_says_how_many_it_left(tmp_path):
    job = Job(Case(case_of(rows=400, partitions=1).tables, options={"eviction": "lfu"}))
    job.train(40)
    job.save(tmp_path)
    small = Job(Case(case_of(rows=33, partitions=1).tables, options={"eviction": "lfu"}))
    everyone = job.rows()
    with pytest.warns(RuntimeWarning, match=f"'a': {len(everyone) - 32}"):
        kept = small.load(tmp_path).rows()
    assert len(kept) == 32 and kept.items() <= everyone.items()
    counts = {id_: uses % 2**24 for id_, (uses, _) in everyone.items()}
    assert min(counts[i] for i in kept) >= max(counts[i] for i in counts.keys() - kept.keys())


def test_without_a_store_or_an_optimizer_the_table_loads_for_evaluation(tmp_path):
    job = trained(case_of(DictStore()))
    job.sparse.write_vectors("a", torch.arange(300), torch.randn(300, 4))
    job.save(tmp_path)
    plain = Job(case_of())
    del plain.optimizer
    with pytest.warns(RuntimeWarning, match="'a': 207"):
        assert checkpoint.load(tmp_path, plain.model) == {"steps": 30}
    assert len(plain.vectors()) == 93 and plain.vectors().items() <= job.vectors().items()


def go_on(case, save=None, load=None, steps=0, s3=None):
    if s3:
        use_s3(s3)
    torch.manual_seed(dist.get_rank())
    job = Job(case, torch.optim.Adam)
    if load:
        job.load(load)
    else:
        torch.manual_seed(dist.get_rank())
        job.train(20)
    kernels = [getattr(o, "_emb_module", None) for o in nested_optimizers(job.optimizer)]
    if save:
        for kernel in filter(None, kernels):
            kernel.iter.fill_(77)  # as Adam would, which FBGEMM has on a GPU only
        job.save(save)
    counts = [int(kernel.iter) for kernel in filter(None, kernels)]
    before = job.rows(), job.dense()
    losses, buffers = job.train(steps), job.model.module.dense[2].running_mean.tolist()
    job.sparse.close()
    return {"a": before[0]}, before[1], counts, losses, buffers


def test_sharded_it_resumes_bit_for_bit_and_on_any_ranks_plan_and_size(
    ranks, tmp_path, start_redis
):
    folder, url = tmp_path / "checkpoint", start_redis().url
    first = ranks(2, go_on, case_of(tmp_path / "store"), save=folder, steps=8)
    assert ranks(2, go_on, case_of(tmp_path / "store"), load=folder, steps=8) == first
    assert first[0][2] == [77] and first[0][4] != first[1][4]
    for size, case in [
        (3, case_of(url)),
        (2, case_of(None, rows=999, partitions=5, place=1)),
    ]:
        results = ranks(size, go_on, case, load=folder, steps=1)
        assert merged([r[0] for r in results]) == merged([r[0] for r in first])
        assert all(result[1] == first[0][1] for result in results)
    alone = Job(case_of(DictStore(), rows=50, partitions=1))
    with pytest.warns(RuntimeWarning, match="Adagrad state of ..dense.* has Adam state"):
        checkpoint.load(folder, alone.model)
    assert alone.rows() == merged([r[0] for r in first])["a"]


def test_ranks_save_to_s3_and_load_from_it(ranks, tmp_path, s3_url, s3_settings):
    first = ranks(2, go_on, case_of(tmp_path / "one"), save=s3_url, steps=2, s3=s3_settings)
    assert ranks(2, go_on, case_of(tmp_path / "two"), load=s3_url, steps=2, s3=s3_settings) == first


class Mixed(torch.nn.Module):
    """Managed tables with a store, a plain one among them, and a plain collection beside them."""

    def __init__(self, case):
        super().__init__()
        self.sparse = managed(case)
        self.plain = collection_of(Case((Spec("s", ("p",), rows=50),)))

    def forward(self, features):
        return self.sparse(features).values().sum(1) + self.plain(features).values().sum(1)


def train_mixed(store, folder, resumes):
    tables = Spec("a", ("x",), 48, partitions=2), Spec("b", ("p",), 50, partitions=None)
    case = Case(tables, options={"store": store}, planned=False)
    model, losses = shard(case, Mixed(case)), []
    for number in range(checkpoint.load(folder, model) if resumes else 0, 12):
        if number == 8 and not resumes:
            checkpoint.save(folder, model, extra=number)
        ids = (torch.arange(5) + 5 * dist.get_rank() + 10 * number) % 70
        (loss := model(ids_only(x=ids, p=ids % 50)).square().mean()).backward()
        losses.append(loss.item())
    model.module.sparse.close()
    return losses[-4:]


def test_plain_tables_and_plain_collections_resume_with_their_fused_state(ranks, tmp_path):
    first = ranks(2, train_mixed, tmp_path / "one", tmp_path / "saved", False)
    assert ranks(2, train_mixed, tmp_path / "two", tmp_path / "saved", True) == first


def save_by_dcp(case, folder):
    trainer = Trainer(case)
    trainer.train(draw_samples(case, 6))
    trainer.save(folder)
    return trainer.contents()


def test_a_dcp_folder_of_ranks_loads_into_another_size(ranks, tmp_path):
    saved = merged(ranks(2, save_by_dcp, case_of(rows=200, optimizer="rowwise"), tmp_path))["a"]
    trainer = Trainer(case_of(rows=800, optimizer="rowwise"))
    assert checkpoint.load(tmp_path, trainer.model, trainer.optimizer) is None
    loaded = trainer.contents()["a"]
    assert len(saved) > 20 and loaded.keys() == saved.keys()
    assert all(loaded[i][1] == e[1] and torch.equal(loaded[i][2], e[2]) for i, e in saved.items())


@pytest.mark.parametrize("by_name", [False, True])
def test_a_dcp_folder_restores_an_optimizer_and_refuses_a_store_ahead(tmp_path, by_name):
    job = trained(case_of(store := DictStore()), kind=torch.optim.Adam)
    states = job.model.state_dict(), job.optimizer.state_dict()
    states = get_state_dict(job.model, job.optimizer) if by_name else states
    dcp.save({"app": {"net": states[0], "optim": states[1]}}, checkpoint_id=tmp_path, no_dist=True)
    job.sparse.close()
    resumed = Job(case_of(store), torch.optim.Adam)
    checkpoint.load(tmp_path, resumed.model, resumed.optimizer)
    torch.testing.assert_close(
        *(j.optimizer.state_dict()["state"] for j in (job, resumed)), rtol=0, atol=0
    )
    assert resumed.optimizer.param_groups[0]["lr"] == job.optimizer.param_groups[0]["lr"] < 0.04
    resumed.train(5)
    checkpoint.load(tmp_path, resumed.model)
    smaller = Job(case_of(store, 50, 1), torch.optim.Adam)
    for call in (lambda: resumed.train(1), lambda: smaller.load(tmp_path)):
        with pytest.raises(StoreError, match="is ahead of the model"):
            call()
        resumed.sparse.close()


def test_the_fixture_of_format_version_1_loads():
    job = Job(case_of(DictStore(), rows=24, partitions=2), torch.optim.Adam).load(FIXTURE)
    assert job.steps == 9 and job.sparse.stats()["a"].occupancy == 22
    assert job.vectors() == {id_: [id_, 0.5, -id_, 1] for id_ in range(300)}
    states = job.optimizer.state[job.model.dense[1].bias]
    assert states["step"] == 9 and states["exp_avg"].any()
    job.train(1)


def go_on_from(fixture):
    net = towers.Tower(48, plain=True, seed=1, store=DictStore(), admission="always")
    net.dense.append(torch.nn.BatchNorm1d(6))
    model = towers.spread(net, towers.ROW_WISE, table_wise(1, compute_kernel="fused"))
    stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=99, value=0.3)]
    optimizer = WarmupOptimizer(towers.combined(model), stages)
    with towers.findings() as said:
        checkpoint.load(fixture, model, optimizer)
    return said, towers.train(model, optimizer, range(30, 40), decay=1, size=6).tolist()


@pytest.mark.parametrize("name", ["whole_checkpoint_v1_ranks", "whole_checkpoint_v2"])
def test_a_fixture_of_two_ranks_goes_on_as_the_job_that_saved_it_did(ranks, name):
    said, losses = ranks(2, go_on_from, fixture := FIXTURE.parent / name)[0]
    assert not said
    assert losses == pytest.approx(json.loads((fixture / "losses.json").read_text()), rel=1e-4)


def test_a_dcp_folder_loads_into_a_smaller_table_with_its_store(tmp_path):
    job = trained(case_of(store := DictStore()))
    dcp.save(job.model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    vectors, smaller = job.vectors(), Job(case_of(store, 50, 1))
    job.sparse.close()
    (other := Job(case_of(DictStore()))).steps = 1
    other.train(30)
    other.sparse.close()
    with pytest.raises(StoreError, match="another run's"):
        checkpoint.load(tmp_path, Job(case_of(other.case.options["store"], 50, 1)).model)
    with pytest.warns(RuntimeWarning, match="starts afresh, since the checkpoint has none"):
        checkpoint.load(tmp_path, smaller.model)
    assert smaller.vectors() == vectors
    smaller.train(1)
