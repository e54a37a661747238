"""The AUC of a small recommender against the bytes of its tables, the id maps included.

The model has a bias and 31 factors for each user and item, and scores each batch before training
on it. Our tables have a share of the log's distinct ids as rows; hashing and MCH get as many rows
as fit in the same bytes. --traces adds MovieTweetings (Dooms, De Pessemier and Martens) to
MovieLens 100K (GroupLens Research) and a generated log.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchrec
from torch import nn
from torchmetrics.functional.classification import binary_auroc

import mc_modules as mc
from mc_modules.cli.arguments import Parser

from . import streams
from .measuring import report
from .streams import Ratings
from .workloads import MCH_POLICIES, jagged, keyed, mch

DIM, BATCH, START = 32, 128, 0.01
SHARES, FEWEST_ROWS = (0.01, 0.1, 0.5), 64
ADMISSIONS = {
    "always": "always",
    "AfterSightings(2)": mc.AfterSightings(2),
    "WithProbability(0.25)": mc.WithProbability(0.25),
    "contested": "contested",
    "auto": "auto",
}
Sizes = dict[str, int]


class Result(NamedTuple):
    auc: float
    nbytes: int


def bytes_of(*modules: nn.Module) -> int:
    return sum(tensor.nbytes for module in modules for tensor in module.state_dict().values())


def plain_tables(rows: Sizes) -> Any:
    torch.manual_seed(0)
    start = {"weight_init_min": -START, "weight_init_max": START}
    return torchrec.EmbeddingBagCollection(
        [
            torchrec.EmbeddingBagConfig(n, DIM, t, feature_names=[t], **start)
            for t, n in rows.items()
        ]
    )


def adagrad(parameters: Any) -> torch.optim.Adagrad:
    return torch.optim.Adagrad(parameters, lr=0.1, eps=0.1)


def train(
    log: Ratings,
    tables: nn.Module,
    optimizer: torch.optim.Optimizer,
    remap: Callable[[str, torch.Tensor], torch.Tensor] = lambda table, ids: ids,
) -> float:
    """The AUC over the whole log."""
    bias, scores = nn.Parameter(torch.zeros(1)), []
    optimizers = (optimizer, adagrad([bias]))
    for events in torch.arange(len(log.labels)).split(BATCH):
        ids = torch.cat([remap(table, column[events]) for table, column in log.ids.items()])
        user, item = tables(keyed(list(log.ids), ids)).values().split(DIM, dim=1)
        logits = bias + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(dim=1)
        nn.BCEWithLogitsLoss(reduction="sum")(logits, log.labels[events]).backward()
        for each in optimizers:
            each.step()
            each.zero_grad()
        scores.append(logits.detach())
    return binary_auroc(torch.cat(scores).sigmoid(), log.labels.long()).item()


def managed(log: Ratings, rows: Sizes, **options: Any) -> Result:
    tables = mc.manage(plain_tables(rows), **options)
    auc = train(log, tables, adagrad(tables.parameters()))
    result = Result(auc, bytes_of(tables))
    tables.close()
    return result


def hashed(log: Ratings, budgets: Sizes) -> Result:
    rows = {table: nbytes // (4 * DIM) for table, nbytes in budgets.items()}
    ids = {t: mc.hash_ids(map(str, column.tolist())) % rows[t] for t, column in log.ids.items()}
    tables = plain_tables(rows)
    return Result(
        train(log._replace(ids=ids), tables, adagrad(tables.parameters())), bytes_of(tables)
    )


def with_mch(log: Ratings, budgets: Sizes, policy: str) -> Result:
    """MCH evicts in every step. As in our tables, a reused row is reset before it is read."""
    row_bytes = 4 * DIM + (bytes_of(mch(200, 1, policy)) - bytes_of(mch(100, 1, policy))) // 100
    rows = {table: nbytes // row_bytes for table, nbytes in budgets.items()}
    tables, maps = plain_tables(rows), {table: mch(n, 1, policy) for table, n in rows.items()}
    optimizer = adagrad(tables.parameters())

    def remap(table: str, ids: torch.Tensor) -> torch.Tensor:
        found, weight = (
            maps[table](jagged(ids))["ids"].values(),
            tables.embedding_bags[table].weight,
        )
        if (reused := maps[table].evict()) is not None:
            weight.data[reused] = torch.empty(len(reused), DIM).uniform_(-START, START)
            optimizer.state[weight]["sum"][reused] = 0
        return found

    return Result(train(log, tables, optimizer, remap), row_bytes * sum(rows.values()))


def contest(log: Ratings, rows: Sizes) -> dict[str, Result]:
    """Every contestant, in the bytes that our tables take with these rows."""
    budgets = {table: n * 4 * DIM + bytes_of(mc.IdMap(n)) for table, n in rows.items()}
    results = {
        "hashing": hashed(log, budgets),
        "MCH, best policy": max(with_mch(log, budgets, policy) for policy in MCH_POLICIES),
    }
    results |= {name: managed(log, rows, admission=rule) for name, rule in ADMISSIONS.items()}
    with tempfile.TemporaryDirectory() as folder:
        results["with a store"] = managed(log, rows, store=folder, hold_steps=1)
    return results


def judge(results: dict[str, Result]) -> None:
    ours, best = results["auto"].auc, max(results[name].auc for name in ADMISSIONS)
    report("auto, over hashing", ours - results["hashing"].auc, "AUC", least=0.003)
    report("auto, behind our best admission", best - ours, "AUC", most=0.005)


def measure(name: str, log: Ratings) -> tuple[Result, list[dict[str, Result]]]:
    """The unbounded table's result, and the contestants' at each size."""
    distinct = {table: len(column.unique()) for table, column in log.ids.items()}
    unbounded, sizes = managed(log, {table: 2 * n for table, n in distinct.items()}), []
    print(f"{name}: {len(log.labels):,} events, ids {distinct}; unbounded, AUC {unbounded.auc:.4f}")
    for share in SHARES:
        rows = {table: round(count * share) for table, count in distinct.items()}
        if min(rows.values()) >= FEWEST_ROWS:
            print(f"{name}, rows for {share:.0%} of the ids")
            sizes.append(contest(log, rows))
            for contestant, result in sizes[-1].items():
                report(f"{contestant}, {result.nbytes:,} bytes", result.auc, "AUC")
            judge(sizes[-1])
    return unbounded, sizes


def plot(results: dict[str, tuple[Result, list[dict[str, Result]]]], folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    styles = {"auto": "ko-", "hashing": "cs-", "with a store": ".--"}
    panels = figure.subplots(1, len(results))
    for axes, (name, (unbounded, sizes)) in zip(panels, results.items(), strict=True):
        kilobytes = [size["auto"].nbytes / 1000 for size in sizes]
        for contestant in sizes[0]:
            aucs = [size[contestant].auc for size in sizes]
            axes.plot(kilobytes, aucs, styles.get(contestant, ".-"), label=contestant)
        axes.axhline(unbounded.auc, color="k", linestyle=":", label="unbounded")
        axes.set(title=name, xscale="log", xlabel="kB of tables and maps")
        axes.set_xticks(kilobytes, [f"{size:,.0f}" for size in kilobytes])
        axes.minorticks_off()
    panels[0].set_ylabel("AUC")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(folder / "quality.png", dpi=100)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="a folder with movietweetings/ratings.dat")
    parser.add_argument("--plots", type=Path, help="a folder for quality.png")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logs = {"MovieTweetings": streams.movietweetings(args.traces)} if args.traces else {}
    logs["MovieLens 100K"] = streams.movielens_100k()
    logs["Generated, shifting"] = streams.shifting_ratings()
    results = {name: measure(name, log) for name, log in logs.items()}
    if args.plots:
        plot(results, args.plots)


if __name__ == "__main__":
    main()
