"""One rank's bad argument or different call raises on all ranks, and changes nothing."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

import mc_modules as mc
from mc_modules import checkpoint, serving

from ..models import Case, Spec, Trainer, assert_same_contents, draw_samples, ids_only

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")
CASE, IDS, VECTORS = Case(), torch.arange(3), torch.ones(3, 4)


def calls_of(trainer, other, folder):
    """Every collective call, and for each the arguments that spoil it."""
    sparse, state = trainer.sparse, trainer.sparse.state_dict()
    features = ids_only(x=IDS, y=IDS, z=IDS)
    by_id = [("c", IDS), ("a", None), ("a", IDS.float()), ("a", IDS.to("meta"))]
    bad_vectors = [None, np.ones((3, 4)), VECTORS[:2], VECTORS.to("meta")]
    return {
        "forward": (lambda own: sparse(own).wait(), (features,), [(None,), (ids_only(x=IDS),)]),
        "read_vectors": (sparse.read_vectors, ("a", IDS), [*by_id, ("b", IDS)]),
        "write_vectors": (
            sparse.write_vectors,
            ("a", IDS, VECTORS),
            [("b", IDS, VECTORS), *(("a", IDS, own) for own in bad_vectors)],
        ),
        "usage": (sparse.usage, ("a", IDS), by_id),
        "remove": (sparse.remove, ("a", IDS), by_id),
        "expire": (
            lambda name, n: sparse.expire(name, before=n),
            ("a", 2),
            [("a", 1), ("a", None)],
        ),
        "steps": (sparse.steps, ("a",), [("b",), ([],)]),
        "freeze": (sparse.freeze, ("a",), [("b",), ("c",)]),
        "unfreeze": (sparse.unfreeze, ("a",), [("c",)]),
        "stats": (partial(sparse.stats, all_ranks=True), (), []),
        "load_state_dict": (
            sparse.load_state_dict,
            (state,),
            [(dict(list(state.items())[1:]),), ({},)],
        ),
        "save": (checkpoint.save, (folder / "new", sparse), [(None, sparse), (folder, sparse, 3)]),
        "load": (checkpoint.load, (folder / "old", sparse), [(folder / "none", sparse)]),
        "export": (serving.export, (sparse, folder / "new"), [(sparse, None)]),
        "resize": (mc.resize, (other.sparse, sparse), [(torch.nn.Linear(1, 1), sparse)]),
    }


def misuse_every_call(folder):
    trainer, other, said = Trainer(CASE), Trainer(CASE), {}
    checkpoint.save(folder / "old", trainer.sparse)
    trainer.train(draw_samples(CASE, 3))
    before, calls = trainer.contents(), calls_of(trainer, other, folder)

    def refused(key, ours, theirs):
        with pytest.raises(Exception) as caught:
            (theirs if dist.get_rank() == 1 else ours)()
        said[key] = str(caught.value)

    good = {name: partial(call, *arguments) for name, (call, arguments, _) in calls.items()}
    for name, (call, _, spoilt) in calls.items():
        for number, arguments in enumerate(spoilt):
            refused((name, number), good[name], partial(call, *arguments))
        for different in (own for own in calls if own != name):
            refused((name, different), good[name], good[different])
    assert_same_contents(trainer.contents(), before, tolerance=0)
    assert not (folder / "new").exists()
    trainer.train(draw_samples(CASE, 1))
    assert trainer.sparse.steps("a") == 4
    return said


def test_each_collective_call_beside_a_bad_one_or_any_other(ranks, tmp_path):
    first, _, third = ranks(3, misuse_every_call, tmp_path)
    assert first == third
    for (name, other), message in first.items():
        if isinstance(other, str):
            assert "must make the same call" in message and name in message and other in message
        else:
            assert "ank 1" in message or "must make the same call" in message


def forwards_that_differ():
    sparse, said = Trainer(CASE).sparse, []
    other = Trainer(Case((Spec("c", ("x",)),))).sparse
    features, is_odd = ids_only(x=IDS, y=IDS, z=IDS), dist.get_rank() == 1
    for call in (
        lambda: sparse.train(not is_odd)(features),
        lambda: torch.set_grad_enabled(not is_odd)(sparse.train())(features),
        lambda: (other if is_odd else sparse)(features),
        lambda: sparse.requires_grad_(not is_odd)(features),
    ):
        with pytest.raises(ValueError, match="must make the same call") as caught:
            call()
        said.append(str(caught.value))
    return said, sparse.steps("a"), other.steps("c")


def test_forwards_in_different_modes_or_of_different_collections(ranks):
    ours, theirs = ranks(2, forwards_that_differ)
    assert ours == theirs and ours[1:] == (0, 0)
