"""An embedding collection trains to the same weights on every back end."""

import pytest
import torch

import mc_modules as mc

from .twins import skewed_batches

torchrec = pytest.importorskip("torchrec")
pytestmark = pytest.mark.filterwarnings("ignore:.*is full")


def train(backend, device):
    torch.manual_seed(0)
    configs = [
        torchrec.EmbeddingBagConfig(rows, dim, name=name, feature_names=[name], init_fn=init_fn)
        for name, rows, dim, init_fn in (
            ("user", 12, 4, None),
            ("item", 70, 6, torch.nn.init.normal_),
        )
    ]
    bags = torchrec.EmbeddingBagCollection(configs).to(device)
    sparse = mc.manage(bags, backend=backend, hold_steps=1)
    optimizer = torch.optim.SGD(sparse.parameters(), lr=0.125, momentum=0.5)
    for ids in skewed_batches(60, 16, 4):
        lengths = torch.full((8,), 2, dtype=torch.int32)
        features = torchrec.KeyedJaggedTensor(["user", "item"], ids, lengths=lengths).to(device)
        optimizer.zero_grad()
        # Gradients are small whole numbers, whose sums are exact in any order.
        pooled = sparse(features).values()
        (pooled * torch.arange(pooled.numel(), device=device).view_as(pooled)).sum().backward()
        optimizer.step()
    maps = [module for module in sparse.modules() if isinstance(module, mc.IdMap)]
    assert sum(id_map.stats().evictions for id_map in maps) > 0
    return sparse.state_dict()


@pytest.mark.parametrize(
    "target", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_weights_and_maps_match_numbas(target):
    result, wanted = train(*target), train("numba", torch.device("cpu"))
    torch.testing.assert_close(result, wanted, rtol=0, atol=0, check_device=False)


def test_one_launch_refreshes_the_rows_of_all_tables(interpreter):
    names, launches = [f"table_{number}" for number in range(4)], []
    configs = [
        torchrec.EmbeddingBagConfig(9, 2 + i, name, feature_names=[name], init_fn=init_fn)
        for i, (name, init_fn) in enumerate(
            zip(names, [None, torch.nn.init.normal_] * 2, strict=True)
        )
    ]
    sparse = mc.manage(torchrec.EmbeddingBagCollection(configs), backend="triton")
    optimizer = torch.optim.Adagrad(sparse.parameters())  # noqa: F841 (it is found)
    for parameter in sparse.parameters():
        parameter.grad = torch.ones_like(parameter)
    interpreter.on_launch = launches.append
    lengths = torch.ones(4, dtype=torch.int32)
    sparse(torchrec.KeyedJaggedTensor(names, torch.arange(4), lengths=lengths))
    assert launches[6:] == ["_reset_kernel"]  # after the six of the remap
    assert [int(p.grad.eq(0).all(1).sum()) for p in sparse.parameters()] == [1] * 4
