"""Turns string ids into the 64-bit ids that a map takes."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh64_intdigest

if TYPE_CHECKING:
    import torch


def hash_ids(strings: Iterable[str | bytes]) -> "torch.Tensor":
    """One int64 id for each string: XXH64, with seed 0, of its UTF-8 bytes.

    The values are the same in every process and will be in every release, since checkpoints hold
    them. Strings are hashed as they are: letter case, spaces and Unicode form all count.
    """
    import torch  # the log reader uses this file, and does without torch

    return torch.from_numpy(hash_to_array(strings))


def hash_to_array(strings: Iterable[str | bytes]) -> np.ndarray:
    """`hash_ids`, as a NumPy array."""
    if isinstance(strings, str | bytes):
        raise TypeError("hash_ids takes a list of strings. For one id, call hash_ids([string]).")
    return np.fromiter(_digests(strings), np.uint64).view(np.int64)


def _digests(strings: Iterable[str | bytes]) -> Iterator[int]:
    for position, string in enumerate(strings):
        if not isinstance(string, str | bytes):
            raise TypeError(
                f"hash_ids takes str or bytes, and item {position} is {string!r}. Drop missing "
                "values first. Integer ids need no hashing."
            )
        yield xxh64_intdigest(string.encode() if isinstance(string, str) else string)
