"""What a step asks of the host, counted exactly: lines of our Python, ops, launches and syncs.

Ops and syncs are those of the code that a GPU runs. Here it runs in Triton's interpreter, and each
call that would wait for a device counts, whether or not its tensor would be on one.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torchrec
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import mc_modules as mc
import sharding

from . import step
from .measuring import report

_OURS = tuple(os.path.dirname(package.__file__) for package in (mc, sharding))  # type: ignore[type-var]
_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided"}
_READS = {"tolist", "item", "cpu", "__bool__", "__int__", "__float__", "nonzero", "unique"}


def lines_in(call: Callable[[], object]) -> int:
    """The lines of this library's Python that `call` runs."""
    count = 0

    def trace(frame: Any, event: str, _: object) -> Any:
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(_OURS) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


class _Ops(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_free = func.is_view or func.namespace == "profiler"
        self._counts["ops"] += not (is_free or func.overloadpacket.__name__ in _ALLOCATIONS)
        return func(*args, **(kwargs or {}))


class _Syncs(TorchFunctionMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._counts["syncs"] += getattr(func, "__name__", "") in _READS
        return func(*args, **(kwargs or {}))


def ops_and_syncs_in(call: Callable[[], object]) -> Counter[str]:
    """Views and allocations are no ops. A launch of a Triton kernel is one, whatever it does."""
    from triton.runtime import KernelInterface

    counts: Counter[str] = Counter()
    launcher = KernelInterface.__getitem__

    def launch(kernel: Any, grid: Any, *args: Any) -> None:
        counts["ops"] += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            launcher(kernel, grid)(*args)

    counted = mock.patch.object(KernelInterface, "__getitem__", lambda *k: partial(launch, *k))
    with counted, _Syncs(counts), _Ops(counts):
        call()
    return counts


def stepping(kind: str, count: int, **options: Any) -> Callable[[], object]:
    """Steps of small tables, in each of which every table evicts."""
    work = step.shape([step.Table(16, 4)] * count, 4)
    model = step.build(kind, work, **options)
    if "ours" in kind and "backend" not in options:
        step.fill(model, work)
    ids = (torch.arange(4) + 4 * (number * 2 + dist.get_rank()) for number in range(99))
    limit = 16 if "plain" in kind or "tables" in options else 2**62
    batches = (step.batch_of(work, [own % limit] * count, 4) for own in ids)
    pipeline = step.TrainPipelineSparseDist(model, model.fused_optimizer, step.CPU)
    progress = partial(pipeline.progress, iter(list(batches)))
    for _ in range(2 if "backend" in options else 8):
        progress()
    return progress


def lines_per_table(few: int, many: int) -> float:
    options = {"num_partitions": 2, "admission": "always", "hold_steps": 1}
    first, second = (lines_in(stepping("ours row-wise", n, **options)) for n in (few, many))
    return (second - first) / (many - few)


def gpu_counts(tables: int, mixed: bool = False) -> Counter[str]:
    """If `mixed`, some tables are unmanaged, and all pool by mean."""
    options: dict[str, Any] = {"num_partitions": 2, "backend": "triton"}
    if mixed:
        options["tables"] = [f"t{index}" for index in range(0, tables, 2)]
    pooling = torchrec.PoolingType.MEAN if mixed else torchrec.PoolingType.SUM
    with mock.patch(
        "torchrec.EmbeddingBagConfig", partial(torchrec.EmbeddingBagConfig, pooling=pooling)
    ):
        progress = stepping("ours row-wise", tables, **options)
    return ops_and_syncs_in(progress)


def plain_counts(tables: int) -> Counter[str]:
    """Of the plan that has fewer ops."""
    counts = [ops_and_syncs_in(stepping(kind, tables)) for kind in step.PLAIN]
    return min(counts, key=lambda own: own["ops"])


def measure(rank: int, _: str, meeting: str) -> None:
    step.start_rank(rank, 2, meeting)
    lines = lines_per_table(26, 200)
    plain, ours, mixed = plain_counts(26), gpu_counts(26), gpu_counts(26, mixed=True)
    if rank == 0:
        report("lines of our Python for each further table", lines, "lines", most=15)
        report("ops and launches of 26 plain tables", plain["ops"], "ops")
        report("ops and launches of ours", ours["ops"], "ops")
        report("ours / plain", ours["ops"] / plain["ops"], "x", most=2)
        report("host syncs of plain tables", plain["syncs"], "syncs")
        report("host syncs of ours", ours["syncs"], "syncs", most=12)
        report("the same with unmanaged tables and mean pooling", mixed["syncs"], "syncs", most=12)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if os.environ.get("TRITON_INTERPRET") != "1":  # which must be set before Triton is imported
        arguments = [sys.executable, "-W", "ignore", "-m", "benchmarks.host"]
        os.execve(sys.executable, arguments, os.environ | {"TRITON_INTERPRET": "1"})
    step.on_ranks(measure, "host", 2)
