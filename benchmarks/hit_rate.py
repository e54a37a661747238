"""The share of lookups whose id already had a row, beside MCH's policies and the best possible.

Replays made-up streams, and from --traces: movietweetings/ratings.dat (Dooms, De Pessemier and
Martens) and cache2k/{web07,orm-busy}.trace.xz (headissue GmbH).
"""

import heapq
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import mc_modules as mc
from mc_modules.cli.arguments import Parser

from . import streams
from .measuring import report
from .workloads import MCH_POLICIES, jagged, mch, zipf

BATCH = 256
SHARES = (0.01, 0.1, 0.5)
ADMISSIONS = ("always", "contested", "auto")
COLUMNS = (*(f"MCH {policy}" for policy in MCH_POLICIES), *ADMISSIONS, "clairvoyant")
AVERAGED = ("MovieTweetings items", "MovieTweetings users", "web07")


def real_traces(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    ids = streams.movietweetings(folder).ids
    yield "MovieTweetings items", ids["item"]
    yield "MovieTweetings users", ids["user"]
    for name in ("web07", "orm-busy"):
        yield name, streams.cache2k(folder, name)


def made_up_traces(size: int = 200_000) -> Iterator[tuple[str, torch.Tensor]]:
    torch.manual_seed(0)
    yield "steady Zipf", zipf(size, 100_000, 0.9)
    yield "new favourites five times", streams.shifting_ids(size, 100_000)
    yield "ids that fade with age", streams.fading_ids(size)


def ours(batches: list[torch.Tensor], rows: int, admission: Any) -> int:
    id_map = mc.IdMap(rows, admission=admission)
    for batch in batches:
        id_map(batch)
    return id_map.stats().hits


def theirs(batches: list[torch.Tensor], rows: int, policy: str) -> int:
    module, hits = mch(rows, 1, policy), 0
    for batch in batches:
        held = module._mch_sorted_raw_ids
        hits += int((held[torch.searchsorted(held, batch)] == batch).sum())
        module(jagged(batch))
        module.evict()
    return hits


def clairvoyant(batches: list[torch.Tensor], rows: int) -> int:
    """Belady's rule by batch: keep the ids whose next batch comes soonest."""
    upcoming: dict[int, int] = {}
    nexts = []
    for step in reversed(range(len(batches))):
        distinct = set(batches[step].tolist())
        nexts.append({id_: upcoming.get(id_, len(batches)) for id_ in distinct})
        upcoming.update(dict.fromkeys(distinct, step))
    held: dict[int, int] = {}
    latest_first: list[tuple[int, int]] = []
    hits = 0
    for batch, following in zip(batches, reversed(nexts), strict=True):
        hits += sum(id_ in held for id_ in batch.tolist())
        held.update(following)
        for id_, step in following.items():
            heapq.heappush(latest_first, (-step, id_))
        while len(held) > rows:
            step, id_ = heapq.heappop(latest_first)
            if held.get(id_) == -step:
                del held[id_]
    return hits


def hit_rates(ids: torch.Tensor, share: float) -> list[float]:
    batches, rows = list(ids.split(BATCH)), round(len(ids.unique()) * share)
    hits = [theirs(batches, rows, policy) for policy in MCH_POLICIES]
    hits += [ours(batches, rows, admission) for admission in ADMISSIONS]
    return [100 * n / len(ids) for n in (*hits, clairvoyant(batches, rows))]


def plot(results: dict[str, dict[float, list[float]]], folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.6), layout="constrained")
    for axes, (name, rates) in zip(figure.subplots(2, 2).flat, results.items(), strict=False):
        for index, column in enumerate(COLUMNS):
            style = {"auto": "ko-", "always": "ks--", "clairvoyant": "k:"}.get(column, ".-")
            axes.plot(SHARES, [rates[share][index] for share in SHARES], style, label=column)
        axes.set(title=name, xscale="log")
        axes.set_xticks(SHARES, [f"{share:.0%}" for share in SHARES])
    figure.axes[0].legend(frameon=False)
    figure.supxlabel("rows, as a share of distinct ids")
    figure.supylabel("hit rate, %")
    figure.savefig(folder / "hit-rate.png", dpi=100)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--traces", type=Path)
    parser.add_argument("--plots", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    real = dict(real_traces(args.traces)) if args.traces else {}
    print(f"Hit rate in %, batches of {BATCH}\n{'rows':>34}" + "".join(f"{c:>17}" for c in COLUMNS))
    results: dict[str, dict[float, list[float]]] = {}
    for name, ids in (real | dict(made_up_traces())).items():
        for share in SHARES:
            rates = results.setdefault(name, {})[share] = hit_rates(ids, share)
            print(f"  {name:<27}{share:>5.0%}" + "".join(f"{r:>17.2f}" for r in rates), flush=True)
    if not real:
        print("  The bars are for real traces: pass --traces FOLDER.")
        return
    leads = {name: results[name][0.1][3] - max(results[name][0.1][:3]) for name in real}
    for name, lead in leads.items():
        report(f"always, over MCH's best at 10%, {name}", lead, "points", least=0)
    report("the mean of the first three", sum(leads[n] for n in AVERAGED) / 3, "points", least=1)
    for name in AVERAGED:
        lead = results[name][0.01][4] - max(results[name][0.01][:3])
        report(f"contested, over MCH's best at 1%, {name}", lead, "points", least=-3)
    if args.plots:
        plot(results, args.plots)


if __name__ == "__main__":
    main()
