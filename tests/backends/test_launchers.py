"""What the Triton launchers do on the host: no waiting, and nothing the size of the table."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mc_modules as mc

from .twins import random_ids


@pytest.fixture
def gpu(triton):
    from mc_modules.core import gpu

    return gpu


class Sizes(TorchDispatchMode):
    """The size of every tensor that an op makes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.sizes += [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        return result


def operands(rows, device):
    maps = [mc.IdMap(rows, num_partitions=8, device=device)._state() for _ in range(2)]
    lengths, routes = torch.full((2, 50), 10, dtype=torch.int32), torch.tensor([[8, 0, 4]] * 2)
    others = (random_ids(1000), lengths, routes, torch.arange(1000))
    return maps, torch.zeros(rows, 8, device=device), *(t.to(device) for t in others)


def call_everything(gpu, maps, table, ids, lengths, routes, rows):
    gpu.find(maps, ids, (0, 300, 1000))
    gpu.read(maps, ids, (0, 300, 1000))
    gpu.remap(maps, ids, (0, 300, 1000), ids > 0)
    gpu.route(ids, lengths, routes)
    gpu.init_rows(table, rows, ids, 0, 0.0, 1.0)
    gpu.fill_rows(table, rows, 0.0)
    gpu.scatter_rows(table, rows, gpu.gather_rows(table, rows))


def test_launchers_read_no_device_memory_and_do_the_same_for_any_table(gpu, triton, monkeypatch):
    """Tensors on the meta device have no values, so whatever would wait for one raises."""
    from mc_modules.core.gpu import overflow

    grids, runs = [], []
    launcher = triton.runtime.KernelInterface
    monkeypatch.setattr(
        launcher, "__getitem__", lambda _, grid: lambda *_, **__: grids.append(grid)
    )
    monkeypatch.setattr(overflow.Download, "values", lambda _: None)
    for rows in (2**12, 2**33):
        arguments = operands(rows, "meta")
        with Sizes() as made:
            call_everything(gpu, *arguments)
        runs.append((grids.copy(), made.sizes))
        grids.clear()
    assert runs[0] == runs[1]
    assert len(runs[0][0]) == 13  # launches, however many maps there are
    assert max(runs[0][1]) == 8000  # the gathered rows


def test_overflow_is_reported_once_when_its_copy_has_arrived(gpu, interpreter, monkeypatch):
    from mc_modules.core.gpu import overflow

    roomy, tiny = mc.IdMap(100)._state(), mc.IdMap(2)._state()
    with monkeypatch.context() as under_way:
        under_way.setattr(overflow.Download, "values", lambda _: None)
        assert gpu.remap([roomy, tiny], random_ids(6), (0, 2, 6), None)[2] == [0, 0]
    assert gpu.remap([tiny, roomy], random_ids(0), (0, 0, 0), None)[2] == [3, 0]
    assert gpu.remap([tiny], random_ids(0), (0, 0), None)[2] == [0]


def test_cpu_tensors_need_the_interpreter_from_the_start(gpu, monkeypatch):
    for ours, its in ((False, False), (True, False)):
        monkeypatch.setattr(gpu.devices, "_OURS_INTERPRETED", ours)
        monkeypatch.setattr(gpu.devices, "_ITS_INTERPRETED", its)
        with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1 before starting Python"):
            mc.IdMap(10, backend="triton")(random_ids(3))


def test_other_devices_are_refused(gpu, interpreter):
    with pytest.raises(ValueError, match="No back end runs on mps"):
        gpu.check_device(torch.device("mps"))
    with pytest.raises(RuntimeError, match="interpreter cannot reach an id map on cuda:1"):
        gpu.check_device(torch.device("cuda:1"))
