"""Checkpoints in format version 1 open whole. The fixture is never made again."""

import json
from pathlib import Path

import pytest
import torch

from mc_modules.core.hashing import id_hash
from mc_modules.core.layout import Layout

from ..models import Case, Spec, Trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

FOLDER = Path(__file__).parents[1] / "fixtures/checkpoint_v1"
CASE = Case((Spec("a", ("x", "y"), rows=200, partitions=2), Spec("b", ("z",), rows=30, place=1)))


def assert_holds_the_saved_vectors(sparse):
    for table, vectors in json.loads((FOLDER / "vectors.json").read_text()).items():
        read, found = sparse.read_vectors(table, torch.tensor([int(id_) for id_ in vectors]))
        assert found.all()
        assert torch.equal(read, torch.tensor(list(vectors.values())))
        assert sparse.stats(all_ranks=True)[table].occupancy == len(vectors)


def test_a_torch_save_file():
    model = Trainer(CASE).model
    model.load_state_dict(torch.load(FOLDER / "model.pt", weights_only=True))
    assert_holds_the_saved_vectors(model.sparse)


def load_folder():
    trainer = Trainer(CASE)
    trainer.load(FOLDER / "two_ranks")
    assert_holds_the_saved_vectors(trainer.sparse)
    return sum(float(e[2][-1]) for table in trainer.contents().values() for e in table.values())


def test_a_distributed_checkpoint_with_its_optimizer_state(ranks):
    assert load_folder() == pytest.approx(1.967991)
    assert sum(ranks(3, load_folder)) == pytest.approx(1.967991)


def test_the_id_hash_is_splitmix64():
    # The published generator's first outputs for the seeds 0 and 1234567.
    hashes = [value % 2**64 for value in id_hash(torch.tensor([0, 1234567])).tolist()]
    assert hashes == [0xE220A8397B1DCDAF, 6457827717110365317]


def test_large_tables_keep_their_partitions():
    assert [Layout.of(rows).num_partitions for rows in (8191, 8192, 10**9)] == [1, 2, 1024]
    assert [Layout.of(13_001).start(p) for p in range(4)] == [0, 4320, 8640, 13_001]
