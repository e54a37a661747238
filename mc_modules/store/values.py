"""A stored row's bytes, in format version 2. All numbers are little-endian.

    body       int64 `uses` (last step << 24 | count), the vector in the table's dtype, and then
               each optimizer state in order of name, as float32 (float64 in a float64 table)
    checksum   the low 32 bits of the body's XXH3-64, with the id as the unsigned seed
    version    one byte, 2

The body ends after the vector if the row had no optimizer state yet. An empty body says that the
id is gone, in a store that cannot delete.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from .base import StoreError
from .keys import Rows, ids_of, keys_of

USES_BYTES, SEAL_BYTES = 8, 5
_VERSION = 2


def as_bytes(block: np.ndarray) -> list[bytes]:
    """A copy of each row of a uint8 `block`."""
    if not block.size:
        return [b""] * len(block)
    return block.view(f"V{block.shape[1]}")[:, 0].tolist()


def _seals(ids: np.ndarray, bodies: np.ndarray) -> np.ndarray:
    """uint8[n, SEAL_BYTES]: each body's checksum and the version."""
    digests = map(xxh3_64_intdigest, as_bytes(bodies), ids.view(np.uint64).tolist())
    words = np.fromiter(digests, "<u8", len(ids)).view(np.uint8).reshape(-1, 8)
    words[:, SEAL_BYTES - 1] = _VERSION
    return words[:, :SEAL_BYTES]


def sealed(ids: np.ndarray, bodies: np.ndarray) -> Rows:
    """The keys and values of int64 `ids` with these uint8 `bodies`."""
    values = as_bytes(np.concatenate([bodies, _seals(ids, bodies)], axis=1))
    return dict(zip(keys_of(ids), values, strict=True))


def tombstones(ids: np.ndarray) -> Rows:
    """Values that say that `ids` are gone."""
    return sealed(ids, np.empty((len(ids), 0), np.uint8))


def blocks_of(rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each length of value: the ids, and their values as uint8[n, length]."""
    groups: dict[int, Rows] = defaultdict(dict)
    if len(lengths := set(map(len, rows.values()))) == 1:
        groups[lengths.pop()] = rows
    else:
        for key, value in rows.items():
            groups[len(value)][key] = value
    for length, group in groups.items():
        block = np.frombuffer(b"".join(group.values()), np.uint8)
        yield ids_of(group), block.reshape(len(group), length)


def damaged_ids(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Those of `ids` whose uint8 `values` do not match their checksums."""
    if values.shape[1] < SEAL_BYTES:
        return ids
    return ids[(_seals(ids, values[:, :-SEAL_BYTES]) != values[:, -SEAL_BYTES:]).any(axis=1)]


def check(ids: np.ndarray, values: np.ndarray, owner: str) -> None:
    """Refuse uint8 `values` unless all match their checksums."""
    if len(damaged := damaged_ids(ids, values)):
        others = f" and {len(damaged) - 1:,} more" * (len(damaged) > 1)
        raise StoreError(
            f"{owner} is damaged: the checksum is wrong for the row of id {damaged[0]}{others}. "
            "Restore it from a copy, or load a checkpoint with mc_modules.checkpoint.load."
        )


def without_tombstones(rows: Rows) -> Rows:
    """Those of `rows` that are not gone. A damaged tombstone stays, to be reported."""
    if SEAL_BYTES not in set(map(len, rows.values())):
        return rows
    gone = tombstones(ids_of(key for key, value in rows.items() if len(value) == SEAL_BYTES))
    return {key: value for key, value in rows.items() if gone.get(key) != value}
