"""A table of 2,000 rows learns 20,000 ids, by keeping the rows that it evicts in a folder.

It trains to the same loss as a table with room for all, and goes on from a checkpoint. For Redis,
pass `store="redis://host:6379/0"` instead.

    python examples/store.py
"""

import tempfile
from pathlib import Path

import torch
import torchrec

import mc_modules as mc
from mc_modules import checkpoint

IDS, DIM, BATCH, STEPS = 20_000, 8, 512, 300


class Learner:
    """Learns one target vector for each id."""

    def __init__(self, rows: int, store: Path | None = None) -> None:
        config = torchrec.EmbeddingBagConfig(
            name="product",
            num_embeddings=rows,
            embedding_dim=DIM,
            feature_names=["product"],
            weight_init_min=-0.01,  # the default range depends on the number of rows
            weight_init_max=0.01,
        )
        self.sparse = mc.manage(torchrec.EmbeddingBagCollection([config]), store=store)
        self.optimizer = torch.optim.Adagrad(self.sparse.parameters(), lr=0.5)

    def loss(self, ids: torch.Tensor) -> torch.Tensor:
        lengths = torch.ones(len(ids), dtype=torch.int32)
        vectors = self.sparse(torchrec.KeyedJaggedTensor(["product"], ids, lengths=lengths))
        targets = torch.sin((ids % 1009)[:, None] * torch.arange(1, DIM + 1))
        return (vectors["product"] - targets).square().mean()

    def train(self, batches: torch.Tensor) -> "Learner":
        for ids in batches:
            self.optimizer.zero_grad()
            self.loss(ids).backward()
            self.optimizer.step()
        return self

    @torch.no_grad()
    def evaluate(self, ids: torch.Tensor) -> float:
        self.sparse.eval()  # reads stored ids too, and leaves the table as it is
        return self.loss(ids).item()


def main() -> None:
    torch.manual_seed(0)
    ids = torch.randint(-(2**63), 2**63 - 1, (IDS,))
    batches = ids[torch.randint(IDS, (STEPS, BATCH))]
    print(f"Loss over all {IDS:,} ids after {STEPS} steps:")
    print(f"  30,000 rows              {Learner(30_000).train(batches).evaluate(ids):.6f}")
    print(f"   2,000 rows              {Learner(2_000).train(batches).evaluate(ids):.6f}")

    with tempfile.TemporaryDirectory() as folder:
        first = Learner(2_000, Path(folder, "store")).train(batches[: STEPS // 2])
        checkpoint.save(Path(folder, "checkpoint"), first.sparse, first.optimizer)
        first.sparse.close()

        resumed = Learner(2_000, Path(folder, "new-store"))  # the checkpoint has the stored rows
        checkpoint.load(Path(folder, "checkpoint"), resumed.sparse, resumed.optimizer)
        resumed.train(batches[STEPS // 2 :])
        print(f"   2,000 rows and a store  {resumed.evaluate(ids):.6f}  (resumed halfway)")
        resumed.sparse.close()


if __name__ == "__main__":
    main()
