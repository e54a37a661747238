"""A save is whole or absent, a load is refused before any change, and a second save is small."""

import copy
import os
import shutil
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
import torch.distributed as dist

import mc_modules as mc
from mc_modules import checkpoint
from mc_modules.files import LocalFolder
from mc_modules.store import MemoryStore, StoreError

from ..models import Case, Spec, Trainer, collection_of, draw_samples
from ..store.support import DeletingStore, DictStore
from .support import Job, case_of, trained


def files_in(folder):
    return [path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != ".lock"]


def test_a_save_stopped_before_any_file_operation_leaves_the_old_or_the_new(tmp_path, monkeypatch):
    job, folder, left = trained(case_of(DictStore())), tmp_path / "checkpoint", [-1]
    job.save(tmp_path / "old")
    rows = {job.steps: job.rows()}
    job.train(2)
    rows[job.steps] = job.rows()

    def stopping(function):
        def call(*args, **kwargs):
            left[0] -= 1
            if left[0] == -1:
                raise SystemExit  # as good as a kill: nothing cleans up after it
            return function(*args, **kwargs)

        return call

    for name in ("create", "delete", "link_or_copy"):
        monkeypatch.setattr(LocalFolder, name, stopping(getattr(LocalFolder, name)))
    monkeypatch.setattr(os, "replace", stopping(os.replace))
    seen = set()
    for operations in count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old", folder)
        left[0] = operations
        try:
            job.save(folder)
            break
        except SystemExit:
            loaded = Job(case_of(DictStore())).load(folder)
        assert loaded.rows() == rows[loaded.steps]
        seen.add(loaded.steps)
    assert seen == {30, 32} and len(list(folder.glob("tensors-*"))) == 1


def test_damage_to_any_file_is_refused_before_anything_changes(tmp_path):
    job = trained(case_of(DictStore()))
    job.save(tmp_path)
    job.train(5)
    before = job.rows(), job.dense()
    for path in files_in(tmp_path):
        whole = path.read_bytes()
        flipped = bytearray(whole)
        flipped[len(whole) // 2] ^= 4
        for data in (flipped, whole[:-1], None):
            path.unlink() if data is None else path.write_bytes(data)
            with pytest.raises((mc.CheckpointError, FileNotFoundError), match=path.name):
                job.load(tmp_path)
        path.write_bytes(whole)
    assert (job.rows(), job.dense()) == before


def test_a_checkpoint_of_another_model_is_refused_before_anything_changes(tmp_path):
    trained(case_of(DictStore())).save(tmp_path)
    wider, longer = (trained(case_of(DictStore()), 12) for _ in range(2))
    wider.model.dense[1].bias.data = torch.zeros(9)
    longer.model.dense.append(torch.nn.Linear(3, 3))
    for job, message in [(wider, r"is \[3\] in.*strict=False"), (longer, "lacks 'dense.3.weight")]:
        before = job.rows()
        with pytest.raises(mc.CheckpointError, match=message):
            job.load(tmp_path)
        assert job.rows() == before
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        job.load(tmp_path / "absent")
    with pytest.raises(TypeError, match="extra cannot be pickled"):
        checkpoint.save(tmp_path, job.model, extra=lambda: 0)


def hashing(function):
    module = mc.MCHManagedCollisionModule(
        96, None, mc.LFU_EvictionPolicy(), 1, input_hash_func=function
    )
    bags = collection_of(case_of())
    maps = mc.ManagedCollisionCollection({"a": module}, bags.embedding_bag_configs())
    return mc.ManagedCollisionEmbeddingBagCollection(bags, maps)


def test_ids_move_only_between_equal_input_hashes(tmp_path):
    source, ids = hashing(lambda ids, size: ids * 31), torch.arange(20)
    source.write_vectors("a", ids, torch.ones(20, 4))
    checkpoint.save(tmp_path, source)
    for move in (lambda t: mc.resize(source, t), lambda t: checkpoint.load(tmp_path, t)):
        for function in (None, lambda ids, size: ids * 31 % size):
            with pytest.raises(ValueError, match="differ in their input_hash_func"):
                move(hashing(function))
        move(target := hashing(lambda ids, size: 31 * ids))
        assert target.read_vectors("a", ids)[1].all()


def test_a_half_restored_store_refuses_to_train_until_the_load_is_repeated(tmp_path, small_files):
    class Failing(DeletingStore):
        writes_left = -1

        def write(self, table, values):
            self.writes_left -= 1
            if self.writes_left == 0:
                raise OSError("killed")
            super().write(table, values)

    job = trained(case_of(store := Failing()))
    job.save(tmp_path)
    saved = job.rows()
    store.writes_left = 2
    with pytest.raises(StoreError, match="killed"):
        job.load(tmp_path)
    for each in (job, Job(case_of(store))):
        for call in (each.vectors, partial(each.train, 1)):
            with pytest.raises(StoreError, match="half restored"):
                call()
        job.sparse.close()
    assert each.load(tmp_path).rows() == saved
    each.train(1)


def row_files(folder):
    return {path.stat().st_ino: path.stat().st_size for path in folder.glob("rows/*")}


@pytest.mark.parametrize("after_load", [False, True])
def test_a_second_save_shares_the_firsts_rows_and_outlives_it(tmp_path, small_files, after_load):
    job = trained(case_of(tmp_path / "store"))
    job.save(tmp_path / "first")
    if after_load:
        job = Job(case_of(tmp_path / "other")).load(tmp_path / "first")
    job.train(1)
    job.save(tmp_path / "second")
    first, second = row_files(tmp_path / "first"), row_files(tmp_path / "second")
    assert first.items() < second.items() and sum(second.values()) < 1.1 * sum(first.values())
    shutil.rmtree(tmp_path / "first")
    for _ in range(12):  # until the changes outweigh what is shared
        assert Job(case_of(DictStore())).load(tmp_path / "second").rows() == job.rows()
        job.train(6)
        job.save(tmp_path / "second")
        if len(row_files(tmp_path / "second")) < len(second):
            break
        second = row_files(tmp_path / "second")
    else:
        pytest.fail("the files only ever grew")


def test_on_s3_the_server_copies_what_has_not_changed(s3_url):
    job = trained(case_of(DictStore()))
    job.save(f"{s3_url}/first")
    job.train(1)
    job.sparse.table_set["a"].store.records = None  # which a whole save would call
    job.save(f"{s3_url}/second")
    del job.sparse.table_set["a"].store.records
    mc.files.folder_at(s3_url).delete("first")
    assert Job(case_of(DictStore())).load(f"{s3_url}/second").rows() == job.rows()


def test_no_save_after_a_removal_holds_the_removed_row(tmp_path):
    job = trained(case_of(DeletingStore()))
    store, mark = job.sparse.table_set["a"].store, torch.full((1, 4), 1234.5)
    job.sparse.write_vectors("a", torch.tensor([999]), mark)
    for is_there in (True, False):
        job.save(tmp_path)
        assert any(mark.numpy().tobytes() in p.read_bytes() for p in files_in(tmp_path)) == is_there
        store.delete(torch.tensor([999]))


@pytest.mark.parametrize("between", ["resize", "resize back", "state dict", "write", "load"])
def test_a_second_save_holds_what_the_model_holds_whatever_came_between(tmp_path, between):
    job = trained(case_of(tmp_path / "store"))
    job.save(tmp_path / "first")
    if between == "resize":
        mc.resize(trained(case_of(DictStore(), 60, 2), 9).sparse, job.sparse)
    elif between == "resize back":
        (other := Job(case_of(tmp_path / "store", 60, 2))).steps = job.steps
        mc.resize(job.sparse, other.sparse)
        other.train(2)
        mc.resize(other.sparse, job.sparse)
    elif between == "state dict":  # whose stored ids had rows, and so were left out, in a save
        job.sparse.remove("a", torch.tensor(list(job.sparse.table_set["a"].id_map.items()[0])))
        state = copy.deepcopy(job.model.state_dict())
        job.train(1)
        job.save(tmp_path / "first")
        job.model.load_state_dict(state)
        job.sparse.write_vectors("a", torch.tensor([7]), torch.ones(1, 4))
    elif between == "write":
        job.sparse.write_vectors("a", torch.arange(290, 310), torch.ones(20, 4))
    else:
        (job := Job(case_of(DictStore(), 60, 2))).load(tmp_path / "first")
    job.save(tmp_path / "second")
    assert (
        Job(replace(job.case, options={"store": MemoryStore()})).load(tmp_path / "second").rows()
        == job.rows()
    )


def save_with_a_broken_rank(folder):
    job = trained(case_of(store := DictStore()), 10)
    job.save(folder)
    job.train(3)
    store.broken.update(["read"] * dist.get_rank())
    with pytest.raises(StoreError, match="cable is out"):
        job.save(folder)
    store.broken.clear()
    with pytest.raises(OSError, match="all ranks share"):
        job.save(folder / str(dist.get_rank()))
    return job.load(folder).steps


def test_a_failure_on_one_rank_raises_on_all_and_keeps_the_last_checkpoint(ranks, tmp_path):
    assert ranks(2, save_with_a_broken_rank, tmp_path) == [10, 10]


def load_mixed_up_maps():
    trainer = Trainer(case := Case((Spec("a", ("x",)),)))
    trainer.train(draw_samples(case, 3))
    before, messages = trainer.contents(), []
    is_last = dist.get_rank() if dist.is_initialized() else 1
    for name, column in [("clock", 0), ("clock", 1), ("ids", ...)]:
        state = trainer.model.state_dict()
        key = next(key for key in state if key.endswith(f".{name}"))
        live = state[key].local_tensor() if dist.is_initialized() else state[key]
        edited = live[len(live) // 2 * (not dist.is_initialized()) :, column]
        edited += is_last
        with pytest.raises(mc.CheckpointError) as error:
            trainer.model.load_state_dict(state)
        edited -= is_last
        messages.append(str(error.value))
    torch.testing.assert_close(trainer.contents(), before)
    return messages


def test_a_state_dict_that_contradicts_itself_is_refused_on_every_rank(ranks):
    for messages in (load_mixed_up_maps(), *ranks(2, load_mixed_up_maps)):
        for message, cause in zip(messages, ["steps 3 to 4", "counts other", "tags"], strict=True):
            assert cause in message
