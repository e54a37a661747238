"""Streams of ids, and TorchRec's modules made ready to take them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.modules import mc_modules as torchrec_mc
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.streamable import Pipelineable

from mc_modules.core.hashing import mix

CPU = torch.device("cpu")
MCH_POLICIES = ("LFU", "LRU", "DistanceLFU")


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return self

    def record_stream(self, stream: torch.Stream) -> None:
        pass


def ids_of(numbers: torch.Tensor) -> torch.Tensor:
    """Scattered ids, one for each number. None is negative, as TorchRec's modules require."""
    return mix(numbers + 1) & (2**63 - 1)


def zipf(size: int, vocabulary: int, exponent: float = 1.05) -> torch.Tensor:
    """`size` ids. The k-th of `vocabulary` comes with a chance in proportion to k^-exponent."""
    draws, power = torch.rand(size, dtype=torch.float64), 1 - exponent
    return ids_of((1 + draws * (vocabulary**power - 1)).pow(1 / power).long() - 1)


def jagged(ids: torch.Tensor) -> dict[str, JaggedTensor]:
    lengths = torch.ones(len(ids), dtype=torch.int32)
    return {"ids": JaggedTensor(ids, lengths=lengths, offsets=torch.arange(len(ids) + 1))}


def keyed(keys: list[str], ids: torch.Tensor) -> KeyedJaggedTensor:
    """One id for each key and sample."""
    return KeyedJaggedTensor(keys, ids, lengths=torch.ones(len(ids), dtype=torch.int32))


def feeding(module: Callable[[Any], Any], batches: Iterable[Any]) -> Callable[[], Any]:
    """A call that gives `module` the next batch."""
    source = iter(batches)
    return lambda: module(next(source))


def mch(rows: int, interval: int, policy: str = "DistanceLFU", **options: Any) -> Any:
    eviction = getattr(torchrec_mc, f"{policy}_EvictionPolicy")()
    return torchrec_mc.MCHManagedCollisionModule(rows, CPU, eviction, interval, **options)


def filled_mpzch(rows: int, ids: torch.Tensor) -> Any:
    """MPZCH cannot insert on a CPU, so `ids` are placed as it would: by linear probing."""
    module = HashZchManagedCollisionModule(rows, CPU, total_num_buckets=1).eval()
    identities = [-1] * rows
    homes = module(jagged(ids))["ids"].values().tolist()
    for id_, home in zip(ids.tolist(), homes, strict=True):
        for probe in range(home, home + module._max_probe):
            if identities[probe % rows] == -1:
                identities[probe % rows] = id_
                break
    module._hash_zch_identities.data.view(-1).copy_(torch.tensor(identities))
    return module
