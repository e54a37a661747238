"""What the Triton launchers do on the host: no waiting, and nothing the size of the table."""

import sys
import warnings
from contextlib import contextmanager
from unittest import mock
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mc_modules as mc
from mc_modules.core.backends import Pool, RowReset, Uniform
from mc_modules.core.stack import map_ids

from .twins import look_up, random_ids, remap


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
    maps = [mc.IdMap(rows, num_partitions=8, device=device).state() for _ in range(2)]
    others = (random_ids(1000), torch.arange(1000))
    return maps, torch.zeros(rows, 8, device=device), *(t.to(device) for t in others)


def call_everything(gpu, maps, table, ids, rows):
    look_up(gpu, maps, ids, (0, 300, 1000))
    with mock.patch.object(sys.modules[gpu.remap.__module__], "Download"):
        remap(gpu, maps, ids, (0, 300, 1000), ids.sign().int())
    sources = Uniform(0, 0.0, 1.0), Pool(0, table[:4]), 0.0
    gpu.reset_rows([RowReset(table, rows, source, ids) for source in sources])
    gpu.scatter_rows(table, rows, gpu.gather_rows(table, rows))


def test_launchers_read_no_device_memory_and_do_the_same_for_any_table(gpu, triton, monkeypatch):
    """Tensors on the meta device have no values, so whatever would wait for one raises."""
    grids, runs = [], []
    launcher = triton.runtime.KernelInterface
    monkeypatch.setattr(
        launcher, "__getitem__", lambda _, grid: lambda *_, **__: grids.append(grid)
    )
    gpu.reset_rows([RowReset(torch.zeros(1), random_ids(0), 0.0)])  # caches the constant's bits
    for rows in (2**12, 2**33):
        arguments = operands(rows, "meta")
        with Sizes() as made:
            call_everything(gpu, *arguments)
        runs.append((grids.copy(), made.sizes))
        grids.clear()
    assert runs[0] == runs[1]
    assert len(runs[0][0]) == 11  # launches, however many maps there are
    assert max(runs[0][1]) == 8000  # the gathered rows


def test_every_launch_makes_its_tensors_device_current(gpu, triton, monkeypatch):
    current, launched_on = [None], []

    @contextmanager
    def launching_on(device):
        current.append(device.type)
        yield
        current.pop()

    for name in ("find", "remap", "rows"):
        monkeypatch.setattr(sys.modules[f"{gpu.__name__}.{name}"], "launching_on", launching_on)
    launch = Mock(side_effect=lambda *_, **__: launched_on.append(current[-1]))
    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", lambda *_: launch)
    call_everything(gpu, *operands(2**12, "meta"))
    assert launched_on == ["meta"] * 11


def test_nothing_is_uploaded_while_a_cuda_graph_is_captured(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        gpu.devices.upload([1], torch.device("cuda:0"))


def test_overflow_warns_once_when_its_copy_has_arrived(gpu, interpreter, monkeypatch):
    roomy, tiny = (mc.IdMap(rows, admission="always", backend="triton") for rows in (100, 2))
    tiny.label = "Tiny"
    with monkeypatch.context() as under_way, warnings.catch_warnings():
        warnings.simplefilter("error")
        under_way.setattr(gpu.devices, "arrived", lambda _: False)
        map_ids([roomy, tiny], random_ids(6), (0, 2, 6))
    with pytest.warns(RuntimeWarning, match="Tiny is full") as said:
        for _ in range(2):
            map_ids([roomy, tiny], random_ids(0), (0, 0, 0))
    assert len(said) == 1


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
