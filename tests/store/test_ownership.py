"""A table's store has one writer at a time, and any number of readers."""

import copy
import os
import shutil
import signal
import threading
from contextlib import suppress
from functools import partial

import pytest
import torch

import mc_modules as mc
from benchmarks import waiting
from mc_modules import checkpoint
from mc_modules.store import StoreError, claim, io_thread
from mc_modules.store.describe import describe
from mc_modules.store.ledger import Process
from mc_modules.store.locations import store_at
from mc_modules.tables import ownership

from ..models import Case, Spec, Trainer, ids_only, managed
from ..ranks import Ranks
from .support import ONE, DeletingStore, DictStore, Pair, block, key, resumed, step, with_store

CASE = Case((Spec("a", ("x",), rows=66, partitions=2),), sequence=True, optimizer="adagrad")
kept = []  # in a rank, from one call to the next


def refusals(case, folder, in_every_way):
    """What a new module is told when it tries to write."""
    ownership.GRACE_SECONDS, grace = 0.0, ownership.GRACE_SECONDS
    trainer, said = Trainer(case), []
    calls = [
        partial(step, trainer, block(0)),
        partial(checkpoint.load, folder, trainer.sparse),
        partial(trainer.sparse.write_vectors, "a", block(0), torch.ones(10, 4)),
        partial(trainer.sparse.remove, "a", block(0)),
        partial(trainer.sparse.expire, "a", before=1),
        lambda: mc.resize(Trainer(with_store(case, None)).model, trainer.model),
    ]
    for call in calls if in_every_way else calls[:1]:
        with pytest.raises(StoreError, match=r"one writer at a time.*close\(\)") as error:
            call()
        said.append(str(error.value))
    ownership.GRACE_SECONDS = grace
    assert not trainer.sparse.steps("a") and trainer.sparse.read_vectors("a", block(0))[1].all()
    trainer.sparse.close()
    return said


def saved_and_trained_on(store, folder):
    pair = Pair(store).train(*range(6))
    checkpoint.save(folder, pair.sparse)
    pair.train(*range(6, 12)).sparse.flush()
    return pair


def test_a_second_table_of_the_same_name_is_refused_until_the_first_is_closed(any_store, tmp_path):
    pair = saved_and_trained_on(any_store, tmp_path / "saved")
    said = refusals(pair.case, tmp_path / "saved", isinstance(any_store, mc.store.MemoryStore))
    assert all("another collection of this" in each for each in said)
    pair.train(0, 1).assert_reads_alike()
    pair.sparse.close()
    step(resumed(pair), block(0))


def test_another_job_is_refused_on_every_rank_and_told_who_holds_it(ranks, location, tmp_path):
    pair = saved_and_trained_on(location, tmp_path / "saved")
    case, is_folder = with_store(CASE, location), "://" not in location
    for said in ranks(2, refusals, case, tmp_path / "saved", in_every_way=is_folder):
        assert all(f"process {os.getpid()} on {Process.current().host}" in each for each in said)
    describe(location, verify=True)
    pair.train(0, 1).assert_reads_alike()
    pair.sparse.close()
    ranks(2, hold, case, tmp_path / "saved", closes=True)


def hold(case, folder, closes=False):
    kept.append(trainer := Trainer(case))
    checkpoint.load(folder, trainer.sparse)
    for number in range(20, 28):
        step(trainer, block(number))
    kept.pop().sparse.close() if closes else trainer.sparse.flush()
    return os.getpid()


def test_a_restart_takes_over_once_every_rank_is_dead(start_redis, tmp_path, monkeypatch):
    pair = Pair(DictStore()).train(*range(6))
    checkpoint.save(saved := tmp_path / "saved", pair.sparse)
    locations, job = (tmp_path / "store", start_redis().url), Ranks()
    restarted = [Trainer(with_store(pair.case, location)).sparse for location in locations]
    try:
        for location in locations:
            first, second = job(2, hold, with_store(CASE, location), saved)
        os.kill(first, signal.SIGKILL)
        os.kill(second, signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(ownership, "GRACE_SECONDS", 0.1)
            for sparse in restarted:
                with pytest.raises(StoreError, match="held by another job"):
                    checkpoint.load(saved, sparse)
        os.kill(second, signal.SIGKILL)
        for sparse in restarted:
            checkpoint.load(saved, sparse)
    finally:
        job.close()
    for sparse in restarted:
        pair.assert_reads_alike(sparse, blocks=30)


@pytest.fixture
def far_away(monkeypatch):
    """A function that gives an object's rows to a process on another machine."""
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(io_thread, "_POLL_SECONDS", 0.01)

    def move(store):
        monkeypatch.setattr(Process, "current", lambda: Process("elsewhere", 1, "its own", "0"))
        return copy.copy(store)

    return move


def test_a_holder_on_another_machine_is_known_by_its_beats(far_away, tmp_path, monkeypatch):
    pair = saved_and_trained_on(store := DeletingStore(), tmp_path)
    other = Trainer(with_store(ONE, far_away(store))).sparse
    with pytest.raises(StoreError, match="held by another job"):
        checkpoint.load(tmp_path, other)
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 1e9)
    monkeypatch.setattr(ownership, "LEASE_SECONDS", 0.2)
    io_thread.call(int)
    checkpoint.load(tmp_path, other)
    rows = store.rows()
    pair.train(11).sparse.remove("a", block(11))  # it was only asleep, and may not write again
    for call in (pair.sparse.flush, partial(pair.train, 0)):
        with pytest.raises(StoreError, match="has been taken over by another job"):
            call()
    assert store.rows() == rows


def test_two_objects_for_the_same_rows_are_one_store_and_a_copy_is_not(tmp_path, monkeypatch):
    for module in (claim, ownership):
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.2)
    pair = saved_and_trained_on(store := DictStore(), tmp_path)
    with pytest.raises(StoreError, match="held by another collection of this process"):
        checkpoint.load(tmp_path, Trainer(with_store(ONE, copy.copy(store))).sparse)
    (other := DictStore()).tables = copy.deepcopy(store.tables)
    step(resumed(pair, options={"store": other}), block(0))
    pair.train(0, 1).assert_reads_alike()


def load_replicas(location, folder):
    model = torch.nn.parallel.DistributedDataParallel(managed(with_store(ONE, location)))
    with pytest.raises(StoreError, match="copies on other ranks"):
        checkpoint.load(folder, model)


def test_unsharded_copies_on_several_ranks_are_refused_before_a_load(ranks, location, tmp_path):
    (pair := saved_and_trained_on(location, tmp_path / "saved")).sparse.close()
    ranks(2, load_replicas, location, tmp_path / "saved")
    step(resumed(pair), block(0))


def test_of_two_jobs_that_claim_at_once_one_is_refused(start_redis):
    url, meeting, results = start_redis().url, threading.Barrier(2), []

    def train(host):
        sparse = Trainer(with_store(ONE, url.replace("127.0.0.1", host))).sparse
        meeting.wait(waiting.SECONDS)
        with suppress(StoreError):
            sparse(ids_only(x=block(0)))
            results.append(sparse)

    threads = [threading.Thread(target=train, args=(h,)) for h in ("127.0.0.1", "localhost")]
    for thread in threads:
        thread.start()
    for thread in threads:
        waiting.join(thread)
    assert len(results) == 1


def test_a_refusal_for_one_table_changes_no_other(tmp_path):
    both = Case((*ONE.tables, Spec("b", ("y",))), sequence=True, optimizer="adagrad")
    stores = {"a": DictStore(), "b": DictStore()}
    first = Trainer(with_store(both, stores)).sparse
    checkpoint.save(tmp_path, first)
    first.write_vectors("a", block(0), torch.ones(10, 4))
    first.close()
    holder = Trainer(with_store(both, {"b": stores["b"]})).sparse
    holder.write_vectors("b", block(0), torch.ones(10, 4))
    before = copy.deepcopy(stores["a"].tables)
    with pytest.raises(StoreError, match=r"Table 'b'.* is held"):
        checkpoint.load(tmp_path, second := Trainer(with_store(both, stores)).sparse)
    assert stores["a"].tables == before and not second.table_set["a"].store.is_holder


def test_a_copy_of_a_live_folder_is_nobodys(tmp_path):
    pair = Pair(tmp_path / "store").train(*range(6))
    state = pair.sparse.state_dict()
    copied = shutil.copytree(tmp_path / "store", tmp_path / "copy")
    step(resumed(pair, state, options={"store": copied}), block(0))
    assert store_at(copied).read("a", [key(0)]) != [None]
