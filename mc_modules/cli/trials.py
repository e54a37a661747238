"""For `doctor`: runs our kernels and one of FBGEMM's on a device, and checks their results."""

from collections.abc import Iterator

import torch

from ..core.backends import BackendName, Pool, RowReset, Uniform, backend_for
from ..core.id_map import IdMap
from .console import CommandError

_Results = Iterator[tuple[str, torch.Tensor]]


def try_numba(device: str) -> str:
    """Run the CPU's kernels, which the GPU's are compared with."""
    results = dict(_results("numba", torch.device(device), 1))
    owned, rows = results["items"]
    if len(owned.unique()) != len(owned) or not torch.equal(results["find"], rows):
        raise CommandError("the kernels do not find ids in the rows that they gave them")
    return "the id map and the row kernels work on the CPU"


def try_triton(device: str) -> str:
    """Give Triton's kernels and Numba's the same work. On the CPU this needs the interpreter."""
    scale = 1 if device == "cpu" else 128  # a GPU gets enough ids for its programs to race
    ours = _results("triton", torch.device(device), scale)
    wanted = _results("numba", torch.device("cpu"), scale)
    for (name, result), (_, expected) in zip(ours, wanted, strict=True):
        if not torch.equal(result.cpu(), expected):
            raise CommandError(f"'{name}' gave other results than on the CPU")
    return "our kernels give the CPU's results"


def try_fbgemm(device: str) -> str:
    """One step of SGD on FBGEMM's table, beside the same step in plain PyTorch."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    where = torch.device(device)
    place = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    if where.type == "cuda":
        torch.cuda.set_device(where)
        place = (fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
    table = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(16, 8, *place)], learning_rate=0.5, device=where
    )
    weights = table.split_embedding_weights()[0]
    plain = torch.nn.EmbeddingBag.from_pretrained(
        weights.cpu().clone(), freeze=False, mode="sum", include_last_offset=True
    )
    rows, offsets = torch.tensor([3, 15, 3, 0]), torch.tensor([0, 3, 4])
    pooled, expected = table(rows.to(where), offsets.to(where)), plain(rows, offsets)
    for each in (pooled, expected):
        each.square().sum().backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    for result, wanted in ((pooled, expected), (weights, plain.weight)):
        if not torch.allclose(result.cpu(), wanted, atol=1e-6):
            raise CommandError("its table gave other results than PyTorch's")
    return "a table trains" + " on the CPU" * (where.type == "cpu")


def _results(backend: BackendName, device: torch.device, scale: int) -> _Results:
    """What each kernel returns on seeded inputs, with a name for it."""
    random = torch.Generator().manual_seed(0)
    pool = torch.randint(-(2**63), 2**63 - 1, (200 * scale,), generator=random)
    draws = torch.rand(4, 32 * scale, generator=random)
    batches = pool[(draws**2 * len(pool)).long()].to(device)
    for eviction in ("frequency", "lru"):
        # The table fills in the third batch, and has to evict.
        id_map = IdMap(
            64 * scale,
            num_partitions=2 * scale,
            hold_steps=1,
            backend=backend,
            device=device,
            eviction=eviction,
        )
        for batch in batches:
            yield "remap", id_map(batch)
        yield "read", id_map.eval()(batches[0])
        yield from id_map.state_dict().items()
    ids, rows = id_map.items()
    yield "items", torch.stack([ids, rows])
    yield "find", id_map.find(ids)
    yield from _row_results(backend, ids, rows, id_map.num_rows)


def _row_results(
    backend: BackendName, ids: torch.Tensor, rows: torch.Tensor, size: int
) -> _Results:
    kernels, device = backend_for(backend, ids.device), ids.device
    table = torch.zeros(size, 8, device=device)
    pool = Pool(1, torch.arange(32.0, device=device).view(4, 8))
    sources: list[float | Uniform | Pool] = [Uniform(1, -0.5, 1.0), pool, 1.0]
    parts = zip(rows.tensor_split(3), sources, ids.tensor_split(3), strict=True)
    kernels.reset_rows([RowReset(table, *part) for part in parts])
    yield "reset_rows", table
    yield "gather_rows", (vectors := kernels.gather_rows(table, rows))
    kernels.scatter_rows(table, rows.flip(0), vectors)
    yield "scatter_rows", table
