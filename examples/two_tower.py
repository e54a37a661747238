"""A two-tower retrieval model on MovieLens, trained day by day as a production job would be.

Each night it expires the items that nobody has rated for 30 days, and builds an index of the rest
with `scan_vectors`. The next day's ratings measure the index's recall. Last, it deletes a user.

    python examples/two_tower.py [ratings.tsv]     # a header, then user, item, rating and Unix time
"""

import argparse
from collections import Counter

import movielens
import numpy as np
import torch
import torchrec
from torch import nn

import mc_modules as mc

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DIM, BATCH_SIZE, TOP, DAYS_TO_LIVE = 32, 32, 100, 30


class TwoTowers(nn.Module):
    """An item's tower is its vector. A user's is a small network on top of the user's vector."""

    def __init__(self):
        super().__init__()
        start = {"weight_init_min": -0.05, "weight_init_max": 0.05}
        configs = [
            torchrec.EmbeddingBagConfig(4096, DIM, name, feature_names=[name], **start)
            for name in ("user", "item")
        ]
        self.sparse = mc.manage(torchrec.EmbeddingBagCollection(configs, device=DEVICE))
        self.user_layer = nn.Linear(DIM, DIM, device=DEVICE)

    def user_tower(self, vectors):
        return vectors + self.user_layer(vectors)

    def forward(self, users, items, item_shares):
        """A softmax over the batch's items, corrected for how often each is in a batch."""
        lengths = torch.ones(2 * len(users), dtype=torch.int32, device=DEVICE)
        ids = torchrec.KeyedJaggedTensor(["user", "item"], torch.cat([users, items]), None, lengths)
        vectors = self.sparse(ids)
        logits = self.user_tower(vectors["user"]) @ vectors["item"].T - item_shares.log()
        return nn.functional.cross_entropy(logits, torch.arange(len(users), device=DEVICE))


def days_of(path):
    """Each day's number, users and items."""
    users, items, times = np.loadtxt(path, np.int64, skiprows=1, usecols=(0, 1, 3), unpack=True)
    days = (times - times.min()) // 86_400
    for day in np.unique(days):
        yield int(day), *(torch.from_numpy(ids[days == day]).to(DEVICE) for ids in (users, items))


def train(model, optimizer, users, items):
    for batch in torch.randperm(len(users), device=DEVICE).split(BATCH_SIZE):
        counts, _ = model.sparse.usage("item", items[batch])
        optimizer.zero_grad()
        model(users[batch], items[batch], counts + 1).backward()
        optimizer.step()


def build_index(model):
    """Every item's id and vector. A large catalogue would go to FAISS, a chunk at a time."""
    ids, vectors = zip(*model.sparse.scan_vectors("item"), strict=True)
    return torch.cat(ids), torch.cat(vectors)


@torch.no_grad()
def recalled(model, index, users, items):
    """How many of `items` are among their users' best TOP, and how many a random TOP would have."""
    ids, vectors = index
    queries = model.user_tower(model.sparse.read_vectors("user", users)[0])
    best = ids[(queries @ vectors.T).topk(min(TOP, len(ids))).indices]
    by_chance = torch.isin(items, ids).sum().item() * best.shape[1] / len(ids)
    return {"found": (best == items[:, None]).sum().item(), "by chance": by_chance}


def main():
    torch.manual_seed(0)
    model = TwoTowers()
    sparse, optimizer = model.sparse, torch.optim.Adagrad(model.parameters(), lr=0.05)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", nargs="?", help="by default MovieLens 100K")
    if (log := parser.parse_args().log) is None:
        print(movielens.CREDIT)
    first_steps, index, totals, next_report = {}, None, Counter(), 30
    days = list(days_of(log or movielens.fetch()))
    for day, users, items in days:
        if index is not None:
            totals.update(recalled(model, index, users, items), ratings=len(items))

        first_steps[day] = sparse.steps("item") + 1  # a real job saves these with its checkpoint
        train(model, optimizer, users, items)
        oldest = min(step for then, step in first_steps.items() if then > day - DAYS_TO_LIVE)
        totals["expired"] += sparse.expire("item", before=oldest)
        index = build_index(model)

        if totals["ratings"] and (day >= next_report or day == days[-1][0]):
            recall, chance = (totals[key] / totals["ratings"] for key in ("found", "by chance"))
            print(
                f"day {day:3}  recall@{TOP} {recall:.3f} (by chance {chance:.3f})  "
                f"{len(index[0]):,} items in the index, {totals['expired']} expired"
            )
            totals, next_report = Counter(), day + 30

    user = users[:1]
    count, _ = sparse.usage("user", user)
    print(f"User {user.item()}, with {count.item()} ratings, asks to be forgotten.")
    sparse.remove("user", user)
    is_listed = any(user in ids for ids, _ in sparse.scan_vectors("user"))
    print(f"Has a vector: {sparse.read_vectors('user', user)[1].item()}. Is listed: {is_listed}.")


if __name__ == "__main__":
    main()
