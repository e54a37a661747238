"""Throughput of the id map on a GPU, beside a sorted-array remap and a bare random gather.

Needs torch and Triton only. Run `python benchmarks/gpu.py` or `python -m benchmarks.gpu`.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mc_modules.cli.arguments import Parser

if not __package__:  # run as a script, perhaps from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch
import triton

from mc_modules.core.hashing import mix
from mc_modules.core.id_map import IdMap

# Billions of ids a second that an H100 should reach at the default sizes.
LOOKUP_TARGET, TRAINING_TARGET = 4.0, 1.5
Remap = Callable[[torch.Tensor], torch.Tensor]
Case = tuple[str, Remap, list[torch.Tensor], float | None]


class Workload:
    """Batches of ids: `mix(i)` is the i-th distinct one, and the map starts with the first few."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.device, self.size = torch.device(options.device), options.ids
        self.calls = options.warmup + options.calls
        self.known = max(int(options.rows * options.load), 1)
        self._issued = 0
        self._generator = torch.Generator(self.device).manual_seed(0)

    def new_ids(self, count: int) -> torch.Tensor:
        self._issued += count
        return mix(torch.arange(self._issued - count, self._issued, device=self.device))

    def indices(self, skewed: bool = False) -> torch.Tensor:
        """Into the known ids: uniform, or skewed as by Zipf's law with exponent 1."""
        draws = torch.rand(
            self.size, dtype=torch.float64, device=self.device, generator=self._generator
        )
        return (self.known**draws - 1 if skewed else self.known * draws).long()

    def batches(self, new_share: float = 0.0, skewed: bool = False) -> list[torch.Tensor]:
        """A different batch for each call, so that no call finds the last one's rows in cache."""
        batches = []
        for _ in range(self.calls):
            ids = mix(self.indices(skewed))
            order = torch.randperm(self.size, device=self.device, generator=self._generator)
            places = order[: round(self.size * new_share)]
            ids[places] = self.new_ids(len(places))
            batches.append(ids)
        return batches

    def feed(self, id_map: IdMap, count: int) -> None:
        for done in range(0, count, self.size):
            id_map(self.new_ids(min(self.size, count - done)))


def sorted_array_remap(known: torch.Tensor) -> Remap:
    """Rows by binary search among the sorted ids, as TorchRec's MCH module finds them."""
    ids, rows = known.sort()

    def remap(batch: torch.Tensor) -> torch.Tensor:
        at = torch.searchsorted(ids, batch).clamp_(max=len(ids) - 1)
        return torch.where(ids[at] == batch, rows[at], -1)

    return remap


def check_lookups(id_map: IdMap, ids: torch.Tensor) -> None:
    """A fast wrong answer is no result."""
    rows = id_map.find(ids)
    found = rows >= 0
    if not torch.equal(id_map.ids[rows[found]], ids[found]) or found.float().mean() < 0.9:
        raise RuntimeError("The map does not find the ids it was given. Run tests/backends.")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    """Each case's name, function, batches and target. The map is ready when a case is yielded."""
    work = Workload(options)
    id_map = IdMap(options.rows, admission="always", backend="triton", device=work.device)
    work.feed(id_map, work.known)
    check_lookups(id_map, mix(work.indices()))
    loaded = {name: tensor.clone() for name, tensor in id_map.state_dict().items()}

    yield "random gather", id_map.ids.take, [work.indices() for _ in range(work.calls)], None
    known = mix(torch.arange(work.known, device=work.device))
    yield "searchsorted remap", sorted_array_remap(known), work.batches(), None
    yield "lookup, all known", id_map.eval(), work.batches(), LOOKUP_TARGET
    yield "lookup, 10% unknown", id_map, work.batches(0.1), LOOKUP_TARGET
    for name, batches in (
        ("all known", work.batches()),
        ("all known, Zipf", work.batches(skewed=True)),
        ("10% new", work.batches(0.1)),
        ("all new", work.batches(1.0)),
    ):
        id_map.load_state_dict(loaded)
        yield f"training, {name}", id_map.train(), batches, TRAINING_TARGET
    work.feed(id_map, options.rows - id_map.stats().occupancy + options.rows // 10)
    yield "training, all new, full and evicting", id_map, work.batches(1.0), None


def seconds_per_call(remap: Remap, batches: list[torch.Tensor], warmup: int) -> float:
    """By the wall clock over calls made back to back, so that the host's share counts too."""

    def run(some: list[torch.Tensor]) -> float:
        for batch in some:
            remap(batch)
        if batches[0].is_cuda:
            torch.cuda.synchronize(batches[0].device)
        return time.perf_counter()

    start = run(batches[:warmup])
    return (run(batches[warmup:]) - start) / (len(batches) - warmup)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2**27, help="rows in the table")
    parser.add_argument("--load", type=float, default=0.75, help="share of the rows in use")
    parser.add_argument("--ids", type=int, default=2**20, help="ids in a call")
    parser.add_argument("--calls", type=int, default=15, help="timed calls in a case")
    parser.add_argument("--warmup", type=int, default=3, help="untimed calls before them")
    parser.add_argument("--device", default="cuda", help="cpu needs TRITON_INTERPRET=1")
    options = parser.parse_args(argv)
    if min(options.ids, options.calls) < 1 or options.warmup < 0 or not 0 < options.load <= 0.95:
        parser.error("--ids and --calls must be positive, --warmup 0 or more, --load in (0, 0.95].")
    if torch.device(options.device).type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device. docs/gpu.md shows a trial run without one.")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    on_gpu = torch.device(options.device).type == "cuda"
    hardware = "Triton's interpreter, whose times are meaningless"
    if on_gpu:
        hardware = torch.cuda.get_device_name(options.device)
    print(f"{hardware}; torch {torch.__version__}, Triton {triton.__version__}")
    print(f"{options.rows:,} rows, {options.load:.0%} full, {options.ids:,} ids a call\n")
    print(f"{'':38}{'us/call':>12}{'billion ids/s':>15}{'H100 target':>13}")
    for name, remap, batches, target in cases(options):
        seconds = seconds_per_call(remap, batches, options.warmup)
        rate = options.ids / seconds / 1e9
        print(f"{name:38}{seconds * 1e6:12,.0f}{rate:15.2f}{target or '':>13}", flush=True)


if __name__ == "__main__":
    main()
