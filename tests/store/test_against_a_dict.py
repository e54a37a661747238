"""Any run gives what a dict of vectors would, whatever the table's size and rules."""

import pickle
import random
import warnings

import pytest
import torch
import torchrec

import mc_modules as mc

from ..models import EXTREME_IDS, features_of

LR, EPS, DIM, START = 0.3, 1e-3, 3, 0.25
# Pairs that agree in their low or their high 32 bits.
IDS = [*EXTREME_IDS, *range(1, 20), *(number << 32 for number in range(1, 20))]


class Oracle:
    """Adagrad on a dict. The map is asked only which ids have a row, and so take a gradient."""

    def __init__(self):
        self.vectors, self.sums = {}, {}

    def learn(self, id_, gradient):
        self.sums[id_] = self.sums.get(id_, 0) + gradient**2
        self.vectors[id_] = self.vectors[id_] - LR * gradient / (self.sums[id_].sqrt() + EPS)

    def pooled(self, bag, fallback):
        return sum((self.vectors.get(i, fallback) * w for i, w in bag), torch.zeros(DIM))


def build(rows, folder, options):
    config = torchrec.EmbeddingBagConfig(
        rows, DIM, "t", feature_names=["x", "y"], weight_init_min=START, weight_init_max=START
    )
    return mc.manage(torchrec.EmbeddingBagCollection([config], True), store=folder, **options)


def optimizer_for(sparse):
    return torch.optim.Adagrad(sparse.parameters(), LR, eps=EPS)


def forward(sparse, oracle, draw):
    """Check one batch. Returns a loss, and the gradient that it gives each id that has a row."""
    bags = {f: [(draw.choice(IDS), draw.random()) for _ in range(draw.randrange(6))] for f in "xy"}
    output = sparse(features_of([bags], "xy"))
    id_map = sparse.managed_collision_collection.managed_collision_modules["t"].id_map
    resident = id_map.items()[0].tolist()
    for id_ in resident:
        oracle.vectors.setdefault(id_, torch.full((DIM,), START))
    fallback, loss, gradients = sparse.embedding_bags["t"].weight[-1].detach(), 0, []
    for feature, bag in bags.items():
        torch.testing.assert_close(output[feature][0], oracle.pooled(bag, fallback))
        direction = torch.tensor([draw.uniform(0.1, 1) for _ in range(DIM)])
        loss = loss + output[feature][0] @ direction
        gradients += [(id_, weight * direction) for id_, weight in bag if id_ in resident]
    return loss, gradients


def train(sparse, optimizer, oracle, draw, batches):
    optimizer.zero_grad(set_to_none=draw.random() < 0.5)
    totals = {}
    for _ in range(batches):
        loss, gradients = forward(sparse.train(), oracle, draw)
        loss.backward()
        for id_, gradient in gradients:
            totals[id_] = totals.get(id_, 0) + gradient
    optimizer.step()
    for id_, gradient in totals.items():
        oracle.learn(id_, gradient)


OPTIONS = [
    {"eviction": "lfu", "hold_steps": 1, "read_only_features": ["y"]},
    {"eviction": mc.TimeToLive(3), "admission": mc.AfterSightings(2), "hold_steps": 3},
    {"eviction": "none", "admission": mc.WithProbability(0.6)},
]
ACTIONS = [*["train"] * 5, "accumulate", "evaluate", "write", "flush", "pickle", "resize"]


@pytest.mark.filterwarnings("ignore:.*is full")
@pytest.mark.parametrize(("seed", "options"), list(enumerate(OPTIONS)))
def test_any_run(tmp_path_factory, options, seed):
    def new_store():
        return tmp_path_factory.mktemp("store") if seed % 2 else mc.store.MemoryStore()

    warnings.filterwarnings("error", ".*(the model reads|had no room|left out)")
    draw, oracle, folder = random.Random(seed), Oracle(), new_store()
    sparse = build(draw.randint(2, 30), folder, options)
    optimizer = optimizer_for(sparse)
    for action in draw.sample(2 * ACTIONS, 2 * len(ACTIONS)):
        if action in ("train", "accumulate"):
            train(sparse, optimizer, oracle, draw, 1 if action == "train" else 4)
        elif action == "evaluate":
            forward(sparse.eval(), oracle, draw)
        elif action == "write":
            written = {i: torch.full((DIM,), draw.random()) for i in draw.sample(IDS, 8)}
            ids, vectors = torch.tensor(list(written)), torch.stack(list(written.values()))
            assert sparse.write_vectors("t", ids, vectors).all()
            oracle.vectors |= written
        elif action == "flush":
            sparse.flush()
        elif action == "pickle":
            pickled = pickle.dumps((sparse, optimizer, folder))
            sparse.close()
            sparse, optimizer, folder = pickle.loads(pickled)
        else:
            folder = draw.choice([folder, new_store()])
            target = build(draw.randint(2, 30), folder, options)
            its_optimizer = optimizer_for(target)
            assert mc.resize(sparse, target) == {"t": 0}
            sparse.close()
            sparse, optimizer = target, its_optimizer
    vectors, found = sparse.read_vectors("t", torch.tensor(IDS))
    sparse.close()
    assert found.tolist() == [id_ in oracle.vectors for id_ in IDS]
    ours = {id_: vector for id_, vector in zip(IDS, vectors, strict=True) if id_ in oracle.vectors}
    torch.testing.assert_close(ours, oracle.vectors)
