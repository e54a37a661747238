"""Removing, expiring and listing ids, beside a plain copy of the table's rows."""

import ctypes
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torchrec

import mc_modules as mc
from mc_modules.cli.arguments import Parser

from .footprint import resident
from .measuring import report
from .workloads import ids_of

DIM, BATCH, TURNS = 64, 1 << 16, 3


def build(rows, store=None):
    config = torchrec.EmbeddingBagConfig(rows, DIM, "t", feature_names=["t"])
    sparse = mc.manage(torchrec.EmbeddingBagCollection([config]), store=store, eviction="lru")
    sparse.attach_optimizer(torchrec.optim.RowWiseAdagrad(sparse.parameters(), lr=0.1))
    return sparse


@torch.no_grad()
def admit(sparse, ids):
    for batch in ids.split(BATCH):
        sparse(torchrec.KeyedJaggedTensor(["t"], batch, lengths=torch.tensor([len(batch)])))


def measured(call):
    """The seconds that `call` takes, and the megabytes by which it raises the peak memory."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse memory that was freed before it
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    call()
    return time.perf_counter() - start, (resident("VmHWM") - before) / 1e6


def scan(sparse):
    return sum(len(ids) for ids, _ in sparse.scan_vectors("t"))


def removals(rows, sparse, ids):
    for size in (1 << 4, 1 << 10, 1 << 16, 1 << 20):
        times = []
        for _ in range(TURNS):
            some = ids[torch.randperm(len(ids))[:size]]
            start = time.perf_counter()
            sparse.remove("t", some)
            times.append(time.perf_counter() - start)
            admit(sparse, some)
        seconds, what = statistics.median(times), f"remove {len(some):,} ids of {rows:,} rows"
        if size < BATCH:
            report(what, 1e3 * seconds, "ms")
        else:
            report(what, len(some) / seconds / 1e6, "M/s", least=2)


def whole_table(sparse, ids):
    weight = sparse.embedding_bags["t"].weight.detach()
    spare, runs = weight.clone(), {}

    def expire(share):
        kept = ids[int(share * len(ids)) :]
        before = sparse.steps("t") + 1
        admit(sparse, kept)
        figures = measured(lambda: sparse.expire("t", before=before))
        assert abs(sparse.stats()["t"].occupancy - len(kept)) < len(ids) / 1000
        admit(sparse, ids[: len(ids) - len(kept)])
        return figures

    contestants = {
        "clone": lambda: measured(weight.clone),
        "copy": lambda: measured(lambda: spare.copy_(weight)),
        "scan_vectors": lambda: measured(lambda: scan(sparse)),
        "expire 3% of the ids": lambda: expire(0.03),
        "expire half of the ids": lambda: expire(0.5),
        "expire every id": lambda: expire(1),
    }
    for _ in range(TURNS):
        for name, contestant in contestants.items():
            runs.setdefault(name, []).append(contestant())
    seconds = {name: statistics.median(s for s, _ in each) for name, each in runs.items()}
    report("a plain copy of the rows, with clone()", 1e3 * seconds["clone"], "ms")
    report("the same into memory that is already mapped", 1e3 * seconds["copy"], "ms")
    for name in list(contestants)[2:]:
        report(name, 1e3 * seconds[name], "ms")
        report("  over the plain copy", seconds[name] / seconds["clone"], "x", most=3)
        report("  over the copy into mapped memory", seconds[name] / seconds["copy"], "x")
        report("  memory beyond the table", max(mb for _, mb in runs[name]), "MB", most=100)


def with_lmdb(rows, stored):
    with tempfile.TemporaryDirectory() as folder:
        sparse, ids = build(rows, folder), ids_of(torch.arange(rows + stored))
        admit(sparse, ids)
        sparse.flush()

        def flushed(call):
            return measured(lambda: (call(), sparse.flush()))[0]

        seconds = measured(lambda: scan(sparse))[0]
        report(f"with {stored:,} ids in LMDB: scan_vectors", seconds, "s")
        for name, part in (
            ("stored ids", ids[:stored]),
            ("ids that have a row", ids[-rows // 2 :]),
        ):
            some = part[torch.randperm(len(part))[: stored // 4]]
            rate = len(some) / flushed(lambda some=some: sparse.remove("t", some))
            report(f"  remove {len(some):,} {name}, and flush", rate / 1e6, "M/s", least=0.1)
        seconds = flushed(lambda: sparse.expire("t", before=stored // BATCH // 2))
        report("  expire about half of the stored ids, and flush", seconds, "s")
        sparse.close()


def main():
    parser = Parser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1 << 22)
    rows = parser.parse_args().rows
    torch.manual_seed(0)
    for size in (rows // 16, rows):
        sparse, ids = build(size), ids_of(torch.arange(size * 9 // 10))
        admit(sparse, ids)
        removals(size, sparse, ids)
    whole_table(sparse, ids)
    del sparse
    with_lmdb(rows, rows // 4)


if __name__ == "__main__":
    main()
