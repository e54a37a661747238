"""Train, export, serve from two worker processes, and keep them fresh with a delta.

Run it with `python examples/serve.py`.
"""

import tempfile
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing as mp

import mc_modules as mc
from mc_modules import serving

WORKERS = 2


def serve(snapshot: serving.Snapshot, requests: Connection) -> None:
    """A worker. It shares the snapshot's memory with the others, and never imports TorchRec."""
    torch.set_num_threads(1)
    while (ids := requests.recv()) is not None:
        snapshot.refresh()  # a real server calls this from a thread, every few seconds
        vectors, found = snapshot["products"].lookup(torch.tensor(ids))
        requests.send((snapshot.version, vectors.mean(dim=1).tolist(), found.tolist()))


def main() -> None:
    import torchrec

    config = torchrec.EmbeddingBagConfig(10_000, 16, "products", feature_names=["item"])
    model = mc.manage(torchrec.EmbeddingBagCollection([config]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.attach_optimizer(optimizer)

    def train(ids: torch.Tensor, target: float) -> None:
        features = torchrec.KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids))
        for _ in range(30):
            optimizer.zero_grad()
            (model(features)["item"] - target).square().sum().backward()
            optimizer.step()

    def ask(ids: list[int]) -> None:
        for number, pipe in enumerate(pipes):
            pipe.send(ids)
            version, means, found = pipe.recv()
            answers = [f"{m:.2f}" if f else "unknown" for m, f in zip(means, found, strict=True)]
            print(f"  worker {number}, version {version}: {dict(zip(ids, answers, strict=True))}")

    catalogue, newcomer = torch.arange(5_000) * 10**12, -42
    asked = [int(catalogue[1]), int(catalogue[-1]), newcomer]
    with tempfile.TemporaryDirectory() as folder:
        train(catalogue, target=1.0)
        serving.export(model, folder, dtype="int8")
        snapshot, context = serving.load(folder), mp.get_context("spawn")
        pipes, workers = [], []
        for _ in range(WORKERS):
            ours, theirs = context.Pipe()
            workers.append(context.Process(target=serve, args=(snapshot, theirs), daemon=True))
            workers[-1].start()
            theirs.close()
            pipes.append(ours)
        print(f"A base of {len(snapshot['products']):,} ids, all trained towards 1:")
        ask(asked)

        train(torch.tensor([asked[0], newcomer]), target=2.0)
        serving.export(model, folder, delta=True)
        print("A delta, after one of them and a new id were trained towards 2:")
        ask(asked)

        for pipe, worker in zip(pipes, workers, strict=True):
            pipe.send(None)
            worker.join()


if __name__ == "__main__":
    main()
