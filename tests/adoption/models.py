"""A hashed model and its managed twin. The hashed one, given hashed ids, is the oracle."""

from collections import Counter
from dataclasses import dataclass

import torch
import torchrec
from torch import nn

import mc_modules as mc

HEIGHTS = {"a": 37, "b": 53, "p": 20}  # of the hashed tables; p is never managed
FEATURES = {"a": ["x", "y"], "b": ["z"], "p": ["p"]}
DIM = 8


@dataclass
class Batch:
    dense: torch.Tensor
    sparse: torchrec.KeyedJaggedTensor


def collection(heights, sequence=False):
    kind = torchrec.EmbeddingConfig if sequence else torchrec.EmbeddingBagConfig
    configs = [
        kind(rows, DIM, name, feature_names=FEATURES[name]) for name, rows in heights.items()
    ]
    return (torchrec.EmbeddingCollection if sequence else torchrec.EmbeddingBagCollection)(configs)


class Net(nn.Module):
    """Hashed, unless it is given its managed tables' `rows`."""

    def __init__(self, rows=None, sequence=False, **options):
        super().__init__()
        torch.manual_seed(1 if rows else 0)
        self.sparse = collection(HEIGHTS | dict.fromkeys("ab", rows) if rows else HEIGHTS, sequence)
        if rows:
            self.sparse = mc.manage(self.sparse, tables=["a", "b"], **options)
        self.other = torchrec.EmbeddingBagCollection(
            [torchrec.EmbeddingBagConfig(20, DIM, "q", feature_names=["p"])]
        )
        self.head, self.norm = nn.Linear(DIM, 1), nn.BatchNorm1d(1)
        self.is_sequence = sequence

    def forward(self, features):
        output = self.sparse(features)
        parts = [output[key].values() if self.is_sequence else output[key] for key in "xyzp"]
        return self.head(torch.cat([*parts, self.other(features).values()])).tanh()


def batches(count=6, size=16, vocabulary=150, seed=0):
    """Of ids from all over int64, some far more frequent than others."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        lengths = torch.randint(3, (4, size), generator=generator)
        ranks = (vocabulary ** torch.rand(int(lengths[:3].sum()), generator=generator)).long()
        rows = torch.randint(20, (int(lengths[3].sum()),), generator=generator)
        values = torch.cat([ranks * 0x2545F4914F6CDD1D, rows])
        yield torchrec.KeyedJaggedTensor(list("xyzp"), values, lengths=lengths.view(-1))


def modulo(table, ids):
    return ids % HEIGHTS[table]


def hashed(features, row_of=modulo):
    rows = [row_of(t, features[f].values()) for t in "ab" for f in FEATURES[t]]
    values = torch.cat([*rows, features["p"].values()])
    return torchrec.KeyedJaggedTensor(list("xyzp"), values, lengths=features.lengths())


def train(model, optimizer, steps):
    for features in steps:
        optimizer.zero_grad()
        (model(features) - 0.5).square().sum().backward()
        optimizer.step()


def counts_in(steps, table):
    return Counter(i for own in steps for f in FEATURES[table] for i in own[f].values().tolist())


@torch.no_grad()
def assert_same_outputs(source, target, steps, row_of=modulo):
    source.eval(), target.eval()
    for features in steps:
        torch.testing.assert_close(target(features), source(hashed(features, row_of)))
    source.train(), target.train()
