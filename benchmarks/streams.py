"""Logs of ratings and streams of ids, real and generated, in the order of time.

The real ones are not in the repository. `docs/performance.md` credits them and lists their files.
"""

import lzma
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from examples import movielens

from .workloads import ids_of, zipf


class Ratings(NamedTuple):
    """Events, each with a user, an item, and a 1 if the user liked the item or else a 0."""

    ids: dict[str, torch.Tensor]
    labels: torch.Tensor


def _ratings(lines: list[str], separator: str, liked: int) -> Ratings:
    """From lines of user, item, rating and time."""
    events = torch.from_numpy(np.array([line.split(separator) for line in lines], np.int64))
    users, items, ratings, _ = events[events[:, 3].argsort(stable=True)].T.contiguous()
    return Ratings({"user": users, "item": items}, (ratings >= liked).float())


def movietweetings(traces: Path) -> Ratings:
    return _ratings((traces / "movietweetings/ratings.dat").read_text().splitlines(), "::", liked=8)


def movielens_100k() -> Ratings:
    return _ratings(movielens.fetch().read_text().splitlines()[1:], "\t", liked=4)


def cache2k(traces: Path, name: str) -> torch.Tensor:
    data = lzma.decompress((traces / f"cache2k/{name}.trace.xz").read_bytes())
    return torch.from_numpy(np.frombuffer(data, ">u4").astype(np.int64))


def fading_ids(size: int) -> torch.Tensor:
    """New ids keep coming, and each is asked for less as it ages."""
    ages = torch.rand(size).pow(-1.5).long() * 40
    return ids_of(torch.arange(size) // 8 - ages + torch.randint(40, (size,)))


def shifting_ids(size: int, vocabulary: int) -> torch.Tensor:
    """Zipf ids, in five stretches that have none in common."""
    return zipf(size, vocabulary, 1.05) ^ torch.arange(size) * 5 // size


def shifting_ratings(size: int = 100_000) -> Ratings:
    """Users who drift away and items that are replaced, each with a hidden leaning."""
    torch.manual_seed(0)
    ids, logits = {"user": fading_ids(size), "item": shifting_ids(size, 4000)}, torch.zeros(size)
    for column in ids.values():
        distinct, numbers = column.unique(return_inverse=True)
        logits += torch.randn(len(distinct))[numbers]
    return Ratings(ids, torch.bernoulli(logits.sigmoid()))
