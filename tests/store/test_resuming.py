"""A stock state dict says at once when its store is ahead of it or behind it."""

import copy
import pickle
import warnings

import pytest
import torch

from ..models import Case, Spec, Trainer, draw_samples
from .support import DictStore, Pair, block, with_store

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
AHEAD = r"is ahead of the checkpoint.*mc_modules\.checkpoint\.save"
BEHIND = r"is behind the checkpoint.*step 6.*step 9.*mc_modules\.checkpoint\.save"


def state_of(pair):
    return copy.deepcopy(pair.sparse.state_dict())


def test_a_store_that_is_in_step_says_nothing():
    pair = Pair(DictStore()).train(*range(6))
    pair.sparse.write_vectors("a", block(30), torch.ones(10, 4))
    state = state_of(pair)
    pair.train(5, 5)  # which evicts nothing
    pair.sparse.close()
    resumed = Trainer(pair.case).sparse
    resumed.load_state_dict(state)
    assert resumed.read_vectors("a", block(0))[1].all()


@pytest.mark.parametrize("is_new_module", [False, True])
@pytest.mark.parametrize("change", ["step", "edit"])
def test_a_store_that_is_ahead_warns_in_the_load(change, is_new_module):
    pair = Pair(DictStore()).train(*range(6))
    state = state_of(pair)
    if change == "step":
        pair.train(0)
    else:
        pair.sparse.write_vectors("a", block(0), torch.ones(10, 4))
    with pytest.warns(RuntimeWarning, match=AHEAD):
        (Trainer(pair.case).sparse if is_new_module else pair.sparse).load_state_dict(state)


def test_a_redis_restarted_from_an_old_snapshot_warns_in_the_load_and_in_a_flush(start_redis):
    server = start_redis()
    pair = Pair(server.url).train(*range(6))
    pair.sparse.flush()
    server.command("SAVE")
    state = state_of(pair.train(0, 1, 2))
    server.kill()
    server.start()
    with pytest.warns(RuntimeWarning, match=BEHIND):
        Trainer(pair.case).sparse.load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="has gone back in time"):
        pair.sparse.flush()


def test_a_pickle_warns_at_its_first_use(tmp_path):
    pair = Pair(tmp_path).train(*range(6))
    saved = pickle.dumps(pair.sparse)
    pair.train(0, 1).sparse.close()
    with pytest.warns(RuntimeWarning, match=AHEAD):
        pickle.loads(saved).read_vectors("a", block(0))


def resume(case, folder, steps, save=False):
    trainer = Trainer(case)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not save:
            trainer.load(folder)
        trainer.train(steps[:10])
    if save:
        trainer.save(folder)
    trainer.sparse.close()
    return [str(each.message) for each in caught if "store" in str(each.message)]


def test_sharded_only_a_second_resume_from_one_checkpoint_warns(ranks, tmp_path):
    case = with_store(Case((Spec("a", ("x",), rows=48, partitions=3),)), tmp_path / "store")
    steps, folder = draw_samples(case, 10, size=6), tmp_path / "checkpoint"
    assert ranks(2, resume, case, folder, steps, save=True) == [[], []]
    assert ranks(3, resume, case, folder, steps) == [[], [], []]
    assert all("ahead" in said for (said,) in ranks(2, resume, case, folder, steps))
