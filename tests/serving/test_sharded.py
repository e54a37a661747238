from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mc_modules import serving
from mc_modules.tables.table_set import tables_of

from ..models import Trainer, batches_of
from .helpers import (
    MIXED,
    STEPS,
    answers,
    assert_equal,
    filled,
    ids_in,
    manifest_of,
    replay,
    trained,
)


def train_and_export(case, folder, steps, dtype=None, load=None, save=None):
    """Publish after every second step, and once more as a base. Returns the model's answers."""
    trainer = Trainer(case)
    if load:
        trainer.load(load)
    for start in range(0, len(steps), 2):
        trainer.train(steps[start : start + 2])
        serving.export(trainer.model, folder, dtype=dtype, delta=bool(start or load))
    if save:
        trainer.save(save)
    serving.export(trainer.sparse, f"{folder}-fresh", dtype=dtype)
    trainer.model.eval()
    with torch.no_grad():
        batch = batches_of(case, STEPS[-1:])[0]
        outputs = trainer.model(batch)[1][1]
    vectors = {name: trainer.sparse.read_vectors(name, ids_in()) for name in "ab"}
    return vectors, batch.features, outputs


@pytest.mark.parametrize(("world_size", "sequence"), [(2, False), (3, True)])
def test_ranks_write_their_own_parts(ranks, folder, world_size, sequence):
    case = replace(MIXED, sequence=sequence)
    results = ranks(world_size, train_and_export, case, folder, STEPS[:6])
    assert [len(export["files"]) for export in manifest_of(folder)["exports"]] == [world_size] * 3
    assert replay(folder) == replay(f"{folder}-fresh")
    snapshot = serving.load(folder)
    assert_equal({name: answers(snapshot)[name] for name in "ab"}, results[0][0])
    for _, features, expected in results:
        output = snapshot.module()(features)
        actual = {k: v.values() for k, v in output.items()} if sequence else output.to_dict()
        torch.testing.assert_close(actual, expected)

    serving.export(trained(case).model, f"{folder}-unsharded")
    unsharded = answers(serving.load(f"{folder}-unsharded"))
    torch.testing.assert_close(answers(snapshot), unsharded, rtol=1e-4, atol=1e-4)
    before = answers(snapshot)
    serving.compact(folder)
    assert_equal(answers(serving.load(folder)), before)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_deltas_go_on_at_other_world_sizes(ranks, folder, tmp_path):
    checkpoint = tmp_path / "checkpoint"
    ranks(3, train_and_export, MIXED, folder, STEPS[:4], "int8", save=checkpoint)
    snapshot = serving.load(folder)
    for run in (lambda *args: ranks(2, *args), lambda function, *args: function(*args)):
        run(train_and_export, MIXED, folder, STEPS[4:8], "int8", checkpoint)
        assert replay(folder) == replay(f"{folder}-fresh")
        assert snapshot.refresh()
        assert_equal(answers(snapshot), answers(serving.load(f"{folder}-fresh")))
    assert [len(export["files"]) for export in manifest_of(folder)["exports"]] == [3, 3, 2, 2, 1, 1]


def failures(folder):
    trainer, rank, messages = trained(steps=STEPS[:2]), dist.get_rank(), []

    def attempt(target=folder, **options):
        with pytest.raises((serving.SnapshotError, ValueError)) as caught:
            serving.export(trainer.model, target, **options)
        messages.append(str(caught.value))

    serving.export(trainer.model, folder, dtype="int8", delta=True)
    attempt(dtype="float16", delta=True)
    attempt(delta=rank == 0)
    apart = folder.with_name(f"apart-{rank}")
    apart.mkdir()
    attempt(apart)
    if rank == 1:
        tables_of(trainer.model)["plain"].weight[0, 0] = float("nan")
    attempt(delta=True)
    return messages


def test_a_failure_on_one_rank_is_raised_on_all(ranks, folder):
    for messages in ranks(2, failures, folder):
        causes = [
            "a delta cannot be float16",
            "delta=True, keep=None)', 'export(dtype=None, delta=False",
            "all ranks share",
            "cannot hold",
        ]
        assert all(cause in message for cause, message in zip(causes, messages, strict=True))
    assert serving.load(folder).version == 1
    assert len(list(folder.glob("*.safetensors"))) == 2


def export_with_a_replica(folder):
    return serving.export(nn.ModuleList([Trainer(MIXED).model, filled(20)[0]]), folder)


def test_an_unsharded_collection_beside_a_sharded_one_is_written_once(ranks, folder):
    assert ranks(2, export_with_a_replica, folder) == [1, 1]
    _, ids, vectors = filled(20)
    table = serving.load(folder)["t"]
    assert len(table) == 20
    assert_equal(table.lookup(ids)[0], vectors)
