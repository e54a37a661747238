"""The store works with the Triton back end, whose log of admissions is padded."""

import pytest
import torch

import mc_modules as mc

from ..backends.conftest import interpreter, target, triton  # noqa: F401  (fixtures)
from ..models import Case, Spec, collection_of, ids_only
from .support import DictStore


def train(backend, device, rows, store):
    bags = collection_of(Case((Spec("a", ("x",), rows),))).to(device)
    sparse = mc.manage(bags, backend=backend, hold_steps=1, store=store)
    optimizer = torch.optim.Adagrad(sparse.parameters(), 0.1)
    for ids in ([0, 1, 1, 2], [3, 4, 5, 6], [0, 1, 3, 3], [2, 5, 0, 0]):
        optimizer.zero_grad()
        sparse(ids_only(x=ids).to(device)).values().square().sum().backward()
        optimizer.step()
    return sparse.eval()(ids_only(x=range(8)).to(device)).values().cpu()


@pytest.mark.parametrize(
    "target", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_small_table_with_a_store_matches_a_large_one(target):  # noqa: F811
    torch.testing.assert_close(train(*target, 5, DictStore()), train("numba", "cpu", 99, None))
