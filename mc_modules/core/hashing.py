"""The id hash. It decides where stored ids lie, so it is part of every stored format.

With `h = mix(id + GOLDEN)` and `g = (h ^ h >> 32) * SPREAD`, all modulo 2^64:

    partition      (h >> 32) * num_partitions >> 32
    tag            h & 0xFFFF, or 1 where that is 0
    fingerprint    h >> 8 & 0x7FFFFF
    first draw     g >> 32           picks the first bucket and the history set
    second draw    g & 0xFFFFFFFF    picks the second bucket

`mix` is the finaliser of SplitMix64, a bijection: equal hashes mean equal ids.
"""

import hashlib
from collections.abc import Callable

import torch

GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB
SPREAD = 0xD6E8FEB86659FD93

InputHashFunc = Callable[[torch.Tensor, int], torch.Tensor]  # a user's, which comes before ours


def signed(value: int) -> int:
    """The int64 with the same low 64 bits as `value`."""
    return (value + 2**63) % 2**64 - 2**63


def _shift_right(x: torch.Tensor, bits: int) -> torch.Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def mix(x: torch.Tensor) -> torch.Tensor:
    """Scramble int64 values, in plain PyTorch's ops."""
    x = (x ^ _shift_right(x, 30)) * signed(MIX_1)
    x = (x ^ _shift_right(x, 27)) * signed(MIX_2)
    return x ^ _shift_right(x, 31)


def id_hash(ids: torch.Tensor) -> torch.Tensor:
    """`h` for each int64 id."""
    return mix(ids + signed(GOLDEN))


def partition_of(ids: torch.Tensor, num_partitions: int | torch.Tensor) -> torch.Tensor:
    """The partition of each int64 id."""
    return partition_of_hash(id_hash(ids), num_partitions)


def partition_of_hash(h: torch.Tensor, num_partitions: int | torch.Tensor) -> torch.Tensor:
    return (_shift_right(h, 32) * num_partitions) >> 32


def fingerprint_of(h: torch.Tensor) -> torch.Tensor:
    return (h >> 8) & 0x7FFFFF


def first_draw_of(h: torch.Tensor) -> torch.Tensor:
    return _shift_right((h ^ _shift_right(h, 32)) * signed(SPREAD), 32)


def derive_key(seed: int, purpose: str) -> int:
    """An int64 that follows from `seed` and `purpose` alone, in any process."""
    digest = hashlib.blake2b(f"{seed}:{purpose}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
