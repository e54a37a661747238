"""Moves a trained, hashed model to managed tables, and prints the AUC at each stage.

The hashed model trains on the first 60% of a log of ratings. A managed model adopts it, and both
then train on the rest, scoring each batch before they learn from it.
"""

import sys
from pathlib import Path

import movielens
import ratings
import torch
import torchrec
from torch import nn
from torchmetrics.functional.classification import binary_auroc

import mc_modules as mc
from mc_modules.cli.arguments import Parser

DIM, BATCH_SIZE = 16, 128
Batch = tuple[torchrec.KeyedJaggedTensor, torch.Tensor]  # raw ids, and labels


class Recommender(nn.Module):
    """A bias for each user and item, plus the product of their factors."""

    def __init__(self, rows: dict[str, int], managed: bool) -> None:
        super().__init__()
        start = {"weight_init_min": -0.01, "weight_init_max": 0.01}
        configs = [
            torchrec.EmbeddingBagConfig(size, DIM, name, feature_names=[name], **start)
            for name, size in rows.items()
        ]
        self.sparse, self.rows = torchrec.EmbeddingBagCollection(configs), None if managed else rows
        if managed:
            self.sparse = mc.manage(self.sparse)
        self.bias = nn.Parameter(torch.zeros(1))
        self.optimizer = torch.optim.Adagrad(self.parameters(), lr=0.1, eps=0.1)

    def forward(self, features: torchrec.KeyedJaggedTensor) -> torch.Tensor:
        if self.rows is not None:
            rows = [features[name].values() % size for name, size in self.rows.items()]
            features = features_of(dict(zip(self.rows, rows, strict=True)))
        vectors = self.sparse(features)
        user, item = vectors["user"], vectors["item"]
        return self.bias + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(dim=1)


def features_of(ids: dict[str, torch.Tensor]) -> torchrec.KeyedJaggedTensor:
    values = torch.cat(list(ids.values()))
    return torchrec.KeyedJaggedTensor(list(ids), values, lengths=torch.ones_like(values))


def auc(model: Recommender, batches: list[Batch], learns: bool) -> float:
    model.train(learns)
    scores = []
    for features, labels in batches:
        logits = model(features)
        scores.append(logits.detach().sigmoid())
        if learns:
            model.optimizer.zero_grad()
            nn.BCEWithLogitsLoss(reduction="sum")(logits, labels).backward()
            model.optimizer.step()
    return binary_auroc(torch.cat(scores), torch.cat([own for _, own in batches]).long()).item()


def main() -> None:
    ratings.add_options(parser := Parser(description=__doc__))
    args = parser.parse_args()
    source = args.events or movielens.CREDIT
    args.time = args.time or (None if args.events else "time")
    try:
        ids, labels = ratings.read(Path(args.events or movielens.fetch()), args)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    batches = [
        (features_of({name: column[part] for name, column in ids.items()}), labels[part])
        for part in torch.arange(len(labels)).split(min(BATCH_SIZE, len(labels) // 2))
    ]
    past, future = batches[: len(batches) * 3 // 5], batches[len(batches) * 3 // 5 :]
    rows = {name: len(column.unique()) * 9 // 8 + 8 for name, column in ids.items()}

    torch.manual_seed(0)
    hashed, adopted, cold = (Recommender(rows, managed) for managed in (False, True, True))
    auc(hashed, past, learns=True)
    report = mc.adopt(hashed, adopted, past)

    print(f"{source}\n")
    for name, (taken, left) in report.items():
        print(f"{name}: {rows[name]:,} rows took {taken:,} ids, and left {left:,}")
    print(f"\n{'AUC':<36}{'hashed':>8}{'adopted':>9}{'cold':>8}")
    for stage, part, learns in (
        ("on the ratings that were trained on", past, False),
        ("on later ratings, before training on", future, False),
        ("on later ratings, while training on", future, True),
    ):
        scores = [auc(model, part, learns) for model in (hashed, adopted, cold)]
        print("{:<36}{:8.4f}{:9.4f}{:8.4f}".format(stage, *scores))


if __name__ == "__main__":
    main()
