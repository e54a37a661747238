"""A model is trained, read, saved and exported only with a store that is at its own moment."""

import copy
import pickle
from functools import partial

import pytest
import torch

import mc_modules as mc
from mc_modules import checkpoint, serving
from mc_modules.store import MemoryStore, StoreError

from ..models import Case, Spec, Trainer, draw_samples, ids_only, managed
from .support import ONE, DeletingStore, DictStore, Pair, block, large, resumed, step, with_store

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def state_of(pair):
    return copy.deepcopy(pair.sparse.state_dict())


def assert_refused(trainer, cause, folder):
    sparse, target = trainer.sparse, Trainer(large(ONE))
    before = copy.deepcopy(sparse.state_dict())
    for call in (
        partial(step, trainer, block(0)),
        partial(sparse.write_vectors, "a", block(0), torch.ones(10, 4)),
        partial(sparse.remove, "a", block(0)),
        partial(sparse.expire, "a", before=1),
        partial(checkpoint.save, folder / "saved", sparse),
        partial(serving.export, sparse, folder / "published"),
        partial(mc.resize, sparse, target.sparse),
    ):
        with pytest.raises(StoreError, match=rf"{cause}.*mc_modules\.checkpoint\.load"):
            call()
    after = sparse.state_dict()
    assert all(torch.equal(after[key], before[key]) for key in before if "uses" in key)


def test_any_state_dict_since_the_stores_last_change_resumes():
    pair = Pair(DeletingStore()).train(*range(6))
    pair.sparse.remove("a", block(0)[:1])
    states = [state_of(pair.train(*blocks)) for blocks in ((), (5,), (5,))]  # which evict nothing
    pair.sparse.close()
    for state in reversed(states):
        step(trainer := resumed(pair, state), block(5))
        trainer.sparse.close()


@pytest.mark.parametrize("is_new_module", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pair: pair.train(0), "is ahead of the model"),
        (lambda pair: pair.sparse.write_vectors("a", block(0), torch.ones(10, 4)), "is ahead"),
        (lambda pair: pair.sparse.remove("a", torch.tensor([0, 55])), "ids were removed after"),
    ],
    ids=["step", "write", "remove"],
)
def test_an_old_state_dict_is_refused(tmp_path, change, cause, is_new_module):
    pair = Pair(DeletingStore()).train(*range(6))
    state, _ = state_of(pair), change(pair)
    latest = state_of(pair)
    if is_new_module:
        pair.sparse.close()
        pair.small = resumed(pair, state)
    else:
        pair.sparse.load_state_dict(state)
    assert_refused(pair.small, cause, tmp_path)
    pair.small.sparse.load_state_dict(latest)
    step(pair.small, block(0))


def test_a_new_model_only_reads_a_used_store(any_store, tmp_path):
    pair = Pair(any_store).train(*range(6))
    pair.sparse.close()
    assert_refused(new := Trainer(pair.case), "this one is new", tmp_path)
    assert new.sparse.read_vectors("a", torch.arange(60))[1].sum() == 28


def test_a_model_that_was_reset_is_new(tmp_path):
    pair = Pair(DeletingStore()).train(*range(6))
    pair.sparse.reset_parameters()
    assert_refused(pair.small, "this one is new", tmp_path)


def test_a_store_that_never_took_a_row_suits_a_new_model():
    Pair(store := DictStore()).train(0, 1).sparse.close()
    Pair(store).train(*range(6)).assert_reads_alike()


def test_another_runs_state_dict_of_the_same_step_is_refused(tmp_path):
    pair, other = (Pair(DeletingStore()).train(*range(n, n + 6)) for n in (0, 1))
    pair.sparse.close()
    assert_refused(resumed(pair, state_of(other)), "it is another run's", tmp_path)


def test_a_trained_table_gets_a_new_store_as_the_error_says(tmp_path):
    pair = Pair(MemoryStore()).train(*range(3))
    moved = resumed(pair, options={"store": MemoryStore()})
    assert_refused(moved, "has nothing of this table", tmp_path)
    mc.resize(resumed(pair, options={}).sparse, target := managed(with_store(ONE, MemoryStore())))
    target.write_vectors("a", block(20), torch.ones(10, 4))
    pair.assert_reads_alike(target)


def test_a_load_in_place_is_noticed(tmp_path):
    pair = Pair(DeletingStore()).train(*range(6))
    state, _ = state_of(pair), pair.train(0, 1)
    for key, tensor in pair.sparse.state_dict().items():  # as dcp.load does
        tensor.copy_(state[key])
    assert_refused(pair.small, "is ahead of the model", tmp_path)


def test_a_map_that_is_overwritten_with_its_own_values_trains_on():
    pair = Pair(DictStore()).train(*range(6))
    for buffer in pair.sparse.buffers():
        buffer.copy_(buffer.clone())
    pair.train(0, 1).assert_reads_alike()


def test_a_redis_that_went_back_is_refused_until_a_checkpoint_is_loaded(
    start_redis, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "mc_modules.tables.ownership.HEARTBEAT_SECONDS", 0
    )  # it cannot note its end
    server = start_redis()
    pair = Pair(server.url).train(*range(6))
    pair.sparse.flush()
    server.command("SAVE")
    checkpoint.save(tmp_path / "good", pair.train(0, 1, 2).sparse)
    state = state_of(pair)
    server.kill()
    server.start()
    pair.sparse.remove("a", block(2))  # these have rows, so nothing is read
    for call in (partial(pair.train, 4), pair.sparse.flush, pair.sparse.close):
        with pytest.raises(StoreError, match="has gone back in time"):
            call()
    with pytest.raises(StoreError, match="has gone back in time"):
        checkpoint.save(tmp_path / "good", pair.sparse)
    pair.sparse.table_set["a"].store.release()
    with pytest.raises(StoreError, match="is behind the model"):
        step(later := resumed(pair, state), block(0))
    checkpoint.load(tmp_path / "good", later.sparse)
    pair.small = later
    pair.train(3, 4).assert_reads_alike(later.sparse)


def test_a_reader_of_another_moment_is_refused(tmp_path):
    pair = Pair(tmp_path).train(*range(6))
    saved, twin = pickle.loads(pickle.dumps(pair.sparse)).eval(), copy.deepcopy(pair.sparse)
    pair.train(0, 1).sparse.flush()
    for call in (
        partial(saved.read_vectors, "a", block(0)),
        partial(saved, ids_only(x=block(0))),
        lambda: list(saved.scan_vectors("a")),
    ):
        with pytest.raises(StoreError, match="is ahead of the model"):
            call()
    pair.train(2, 3)
    for ours, theirs in zip(
        twin.state_dict(keep_vars=True).values(),
        pair.sparse.state_dict(keep_vars=True).values(),
        strict=True,
    ):
        ours.detach().copy_(theirs)  # as AveragedModel follows its source
    pair.train(3).assert_reads_alike(twin, blocks=3)


def test_a_readers_export_is_refused_if_the_owner_goes_on_meanwhile(tmp_path, monkeypatch):
    pair = Pair(DictStore()).train(*range(6))
    twin, spool_of = copy.deepcopy(pair.sparse), serving.writing.sources.spool_of
    serving.export(twin, tmp_path)

    def spool_after_a_write(*args):
        pair.sparse.write_vectors("a", block(0), torch.ones(10, 4))
        return spool_of(*args)

    monkeypatch.setattr(serving.writing.sources, "spool_of", spool_after_a_write)
    with pytest.raises(StoreError, match="is ahead of the model"):
        serving.export(twin, tmp_path)
    assert serving.load(tmp_path).version == 1


def resume(case, folder, steps, save=False):
    trainer = Trainer(case)
    try:
        if not save:
            trainer.load(folder)
        trainer.train(steps)
        if save:
            trainer.save(folder)
    except StoreError as error:
        return str(error)
    finally:
        trainer.sparse.close()


def test_sharded_a_state_dict_resumes_once_on_any_number_of_ranks(ranks, tmp_path):
    case = with_store(Case((Spec("a", ("x",), rows=48, partitions=3),)), tmp_path / "store")
    steps, folder = draw_samples(case, 10, size=6), tmp_path / "checkpoint"
    assert ranks(2, resume, case, folder, steps, save=True) == [None] * 2
    assert ranks(3, resume, case, folder, steps) == [None] * 3
    assert all("is ahead of the model" in said for said in ranks(2, resume, case, folder, steps))
