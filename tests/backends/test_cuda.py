"""What only a GPU can show: real concurrency, streams, several devices and host syncs."""

import pytest
import torch

import mc_modules as mc

from .test_launchers import call_everything, operands
from .twins import Twins, skewed_batches

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")
# The interpreter would take hours over these, but Numba keeps the tests themselves working.
at_scale = pytest.mark.parametrize(
    "target", ["numba", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@at_scale
@pytest.mark.parametrize("admission", ["always", mc.AfterSightings(2)], ids=str)
def test_large_batches_with_much_repeated_ids_match(target, admission):
    twins = Twins(target).add(2**15, 8, admission=admission).add(30_001, 7, eviction="lfu")
    for step, batch in enumerate(skewed_batches(300_000, 40_000, 8)):
        twins.step(torch.cat([batch, torch.full((20_000,), step // 2 + 5)]), batch[:20_000])
    assert min(twins.stats(0).evictions, twins.stats(1).evictions) > 1000


@pytest.mark.gpu
def test_nothing_synchronises_with_the_host(triton):
    from mc_modules.core import gpu

    arguments = operands(2**16, "cuda")
    call_everything(gpu, *arguments)  # compiles and loads the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        call_everything(gpu, *arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert arguments[0][0].clock[:, 0].tolist() == [2] * 8


@pytest.mark.gpu
def test_capture_in_a_cuda_graph_is_refused(triton):
    id_map, ids = mc.IdMap(100, device="cuda"), torch.arange(9, device="cuda")
    rows = id_map(ids)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ids.add_(0)  # PyTorch warns of an empty graph
        with pytest.raises(RuntimeError, match="cannot be captured"):
            id_map(ids)
    assert torch.equal(id_map(ids), rows)
    assert id_map.stats().lookups == 18


@pytest.mark.gpu
def test_maps_on_every_device_and_on_streams_of_their_own_agree(triton):
    reference, batches = mc.IdMap(2**15), skewed_batches(100_000, 10_000, 6)
    wanted = torch.stack([reference(batch) for batch in batches])
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] * 2
    lanes = [
        (mc.IdMap(2**15, device=device), torch.stack(batches).to(device), torch.cuda.Stream(device))
        for device in devices
    ]
    for device in devices:
        torch.cuda.synchronize(device)
    results = [[] for _ in lanes]
    for step in range(len(batches)):
        for (id_map, ids, stream), rows in zip(lanes, results, strict=True):
            with torch.cuda.stream(stream), torch.cuda.device(0):
                rows.append(id_map(ids[step]))
    for (_, _, stream), rows in zip(lanes, results, strict=True):
        stream.synchronize()
        assert torch.equal(torch.stack(rows).cpu(), wanted)
