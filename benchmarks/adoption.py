"""`adopt` on logs of growing length: its speed, and the memory that it takes beyond the models."""

import threading
import time
import warnings
from collections.abc import Iterator

import torch
import torchrec

import mc_modules as mc

from . import waiting
from .measuring import report
from .serving import kilobytes

ROWS, DIM, BATCH = 2_000_000, 32, 65_536


def bags() -> torchrec.EmbeddingBagCollection:
    config = torchrec.EmbeddingBagConfig(ROWS, DIM, "table", feature_names=["feature"])
    return torchrec.EmbeddingBagCollection([config])


def log(length: int) -> Iterator[torchrec.KeyedJaggedTensor]:
    """Log-uniform over 2^40 ids, so that the distinct ones grow with the length."""
    lengths = torch.ones(BATCH, dtype=torch.int32)
    for _ in range(length // BATCH):
        ids = (2.0 ** (40 * torch.rand(BATCH, dtype=torch.float64))).long()
        yield torchrec.KeyedJaggedTensor(["feature"], ids, lengths=lengths)


def measure(source: torch.nn.Module, length: int) -> None:
    target = mc.manage(bags())
    for buffer in target.buffers():
        buffer.data.add_(0)  # so that the map's pages count before the call
    peak, done = [before := kilobytes("status", "VmRSS")], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            peak.append(kilobytes("status", "VmRSS"))

    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    try:
        taken, left = mc.adopt(source, target, log(length))["table"]
    finally:
        done.set()
        waiting.join(watcher)
    print(f"{length:,} ids, of which {taken + left:,} are distinct and {taken:,} are taken")
    report("time, with that of drawing the ids", time.perf_counter() - start, "s")
    report("memory beyond the models", (max(peak) - before) / 1000, "MB")


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    mc.adopt(source := bags(), mc.manage(bags()), log(BATCH))  # loads the kernels
    for length in (1 << 22, 1 << 24, 1 << 27):
        measure(source, length)


if __name__ == "__main__":
    main()
