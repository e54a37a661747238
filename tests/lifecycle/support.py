"""Calls that work alike in one process and on ranks, for a model with the one table "a"."""

from dataclasses import replace

import torch
import torch.distributed as dist

from ..models import Case, Spec, ids_only

ONE = Case((Spec("a", ("x",), rows=33, partitions=1),), sequence=True, optimizer="adagrad")


def case_of(rows=33, partitions=1, place="rows", optimizer="adagrad", **options):
    table = Spec("a", ("x",), rows=rows, partitions=partitions, place=place)
    return replace(ONE, tables=(table,), optimizer=optimizer, options=options)


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def mine(values):
    """This rank's share of a list that all ranks have, as a tensor."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    return torch.as_tensor(values, dtype=torch.int64)[rank :: world_size()]


def of_all_ranks(values):
    """The ranks' lists, joined."""
    if not dist.is_initialized():
        return values
    lists = [None] * world_size()
    dist.all_gather_object(lists, values)
    return [value for own in lists for value in own]


def read(sparse, ids):
    """The vectors of this rank's share of `ids`, from a forward."""
    output = sparse(ids_only(x=mine(ids)))
    return (output.wait() if hasattr(output, "wait") else output)["x"].values()


def loss_of(vectors):
    """Gradients are divided by the world size, which this undoes."""
    return (vectors - 1).square().sum() * world_size()


def train(trainer, *batches):
    for ids in batches:
        trainer.optimizer.zero_grad()
        loss_of(read(trainer.sparse, ids)).backward()
        trainer.optimizer.step()
    return trainer


def scanned(sparse):
    """A dict of all ranks' vectors. No id may come twice."""
    chunks = sparse.scan_vectors("a")
    pairs = of_all_ranks([p for ids, rows in chunks for p in zip(ids.tolist(), rows, strict=True)])
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def usage(sparse, *ids):
    counts, steps = sparse.usage("a", torch.tensor(ids))
    return list(zip(counts.tolist(), steps.tolist(), strict=True))


def remove(sparse, *ids):
    return sparse.remove("a", torch.tensor(ids)).tolist()
