"""Train a model, publish all of it, serve it from two workers, and roll a bad version back.

Run it with `python examples/serve.py`, or add a folder or a URL such as `s3://bucket/model` to
publish there. It uses a GPU if there is one.
"""

import argparse
import tempfile
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing as mp
import torchrec
from torch import nn

import mc_modules as mc
from mc_modules import serving

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DIM, WORKERS = 16, 2
TIMEOUT = 120  # seconds
USERS, ITEMS = torch.arange(200) * 10**15, torch.arange(500) * 10**12
NEW_ITEM = -42
REQUESTS = {"liked item": int(ITEMS[1]), "disliked item": int(ITEMS[2]), "new item": NEW_ITEM}


class Ranker(nn.Module):
    """The chance of a click. `sparse` is a collection in training, and a snapshot's in serving."""

    def __init__(self, sparse: nn.Module) -> None:
        super().__init__()
        self.sparse = sparse
        self.dense = nn.Sequential(nn.Linear(2 * DIM, 32), nn.ReLU(), nn.Linear(32, 1)).to(DEVICE)

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        ids = torch.cat([users, items]).to(DEVICE)
        features = torchrec.KeyedJaggedTensor(["user", "item"], ids, lengths=torch.ones_like(ids))
        return self.dense(self.sparse(features).values()).squeeze(1).sigmoid()


def receive(connection: Connection) -> tuple | None:
    if not connection.poll(TIMEOUT):
        raise TimeoutError(f"The other process sent nothing for {TIMEOUT} s.")
    return connection.recv()  # no deadline: it has arrived


@torch.no_grad()
def serve(snapshot: serving.Snapshot, connection: Connection) -> None:
    """A worker. All workers share one copy of the tables."""
    torch.set_num_threads(1)
    model = Ranker(snapshot.module()).eval()
    model.load_state_dict(snapshot.extra)
    while (request := receive(connection)) is not None:
        if snapshot.refresh():  # a real server looks every few seconds, between two requests
            model.load_state_dict(snapshot.extra)
        user, item = request
        chance = model(torch.tensor([user]), torch.tensor([item]))
        connection.send((snapshot.version, chance.item()))


def start_worker(snapshot: serving.Snapshot) -> tuple[mp.Process, Connection]:
    context = mp.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(snapshot, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def ask(workers: list[tuple[mp.Process, Connection]]) -> None:
    for number, (_, connection) in enumerate(workers):
        answers = []
        for name, item in REQUESTS.items():
            connection.send((int(USERS[0]), item))
            version, chance = receive(connection)
            answers.append(f"{name} {chance:.2f}")
        print(f"  worker {number}, version {version}: {', '.join(answers)}")


def main(folder: str) -> None:
    torch.manual_seed(0)
    tables = [
        torchrec.EmbeddingBagConfig(2_000, DIM, table, feature_names=[feature])
        for table, feature in {"users": "user", "products": "item"}.items()
    ]
    model = Ranker(mc.manage(torchrec.EmbeddingBagCollection(tables, device=DEVICE)))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)

    def train(items: torch.Tensor, clicks: torch.Tensor, steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            chances = model(USERS[torch.randint(len(USERS), items.shape)], items)
            (chances - clicks.to(DEVICE)).square().sum().backward()
            optimizer.step()

    clicks = torch.arange(len(ITEMS)) % 2.0  # every second item is liked
    train(ITEMS, clicks, steps=20)
    serving.export(model, folder, keep=3)  # later exports keep three versions too
    snapshot = serving.load(folder)
    workers = [start_worker(snapshot) for _ in range(WORKERS)]
    print("The tables and the dense weights, as one version:")
    ask(workers)

    train(torch.tensor([NEW_ITEM, *ITEMS[:9]]), torch.tensor([1, *clicks[:9]]), steps=20)
    good = serving.export(model, folder, delta=True)
    print("A delta, after users came to like the new item:")
    ask(workers)

    train(ITEMS, 1 - clicks, steps=60)
    serving.export(model, folder, delta=True)
    print("A bad version, trained on swapped labels:")
    ask(workers)

    serving.compact(folder, version=good)
    print(f"Rolled back, by publishing version {good} again:")
    ask(workers)

    for process, connection in workers:
        connection.send(None)
        process.join(TIMEOUT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="a path or a URL; by default a temporary folder")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args().folder or temporary)
