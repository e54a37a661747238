"""Time per id as the table and the batch grow, beside a bare random gather. Needs 6 GB."""

import statistics
from itertools import cycle
from pathlib import Path

import torch

import mc_modules as mc
from mc_modules.cli.arguments import Parser

from .measuring import seconds_per_call
from .workloads import feeding, ids_of

SIZE = 1 << 16
POWERS = range(17, 28, 2)
LINES = ("gather", "lookup", "training")


def nanoseconds(id_map: mc.IdMap, known: int, size: int) -> dict[str, float]:
    """Uniform ids, so that no cache helps. A tenth of those in training are new."""
    calls = max(20 * SIZE // size, 2)
    numbers = [torch.randint(0, known, (size,)) for _ in range(6 * calls)]
    lookups, mixed = [ids_of(each) for each in numbers], []
    for each in numbers:
        fresh = torch.randint(1 << 40, 1 << 62, (size,))
        mixed.append(ids_of(torch.where(torch.rand(size) < 0.1, fresh, each)))
    # Steps would change which ids are known, so lookups are timed first.
    gather = feeding(lambda rows: id_map.ids.index_select(0, rows), cycle(numbers))
    times = seconds_per_call(
        {"gather": gather, "lookup": feeding(id_map.eval(), lookups)}, 5, calls
    )
    start = {key: value.clone() for key, value in id_map.state_dict().items() if known < 1 << 24}
    steps = []
    for warming, batch in zip(lookups, mixed[: 2 * calls], strict=False):
        # New ids would soon replace a small table's known ones, and change the share of hits.
        id_map.load_state_dict(start, strict=False)
        steps.append(seconds_per_call({"": feeding(id_map.train(), [warming, batch])}, 1, 1)[""])
    times["training"] = statistics.median(steps)
    return {name: seconds / size * 1e9 for name, seconds in times.items()}


def plot(results: dict[int, dict[str, float]], folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    labels = ("bare random gather", "lookup", "training, 10% new ids")
    for name, label in zip(LINES, labels, strict=True):
        axes.plot(list(results), [row[name] for row in results.values()], marker="o", label=label)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="rows", ylabel="ns per id, one thread", ylim=0, xticks=list(results))
    axes.legend(frameon=False)
    figure.savefig(folder / "growth.png", dpi=110)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--plots", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"ns/id, 90% full\n  {'rows':>6}{'ids a call':>12}" + "".join(f"{n:>10}" for n in LINES))
    results = {}
    for power in POWERS:
        id_map, known = mc.IdMap(1 << power, admission="always"), (1 << power) * 9 // 10
        for first in range(0, known, 1 << 20):
            id_map(ids_of(torch.arange(first, min(first + (1 << 20), known))))
        for size in (SIZE, 10 * SIZE) if power in (23, 27) else (SIZE,):
            row = nanoseconds(id_map, known, size)
            results.setdefault(1 << power, row)
            print(f"  {f'2^{power}':>6}{size:>12,}" + "".join(f"{row[n]:>10.1f}" for n in LINES))
        del id_map
    first, last = results[min(results)], results[max(results)]
    print(f"  {'growth':>18}" + "".join(f"{last[n] / first[n]:>9.1f}x" for n in LINES))
    met = all(last[n] / first[n] <= last["gather"] / first["gather"] for n in LINES)
    print(f"  bar: grows by no larger a factor than the gather  {'met' if met else 'MISSED'}")
    if args.plots:
        plot(results, args.plots)


if __name__ == "__main__":
    main()
