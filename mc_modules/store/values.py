"""A stored row's bytes. All numbers are little-endian.

    body       int64 `uses` (last step << 24 | count), the vector in the table's dtype, and then
               each optimizer state in order of name, as float32 (float64 in a float64 table)
    checksum   the low 32 bits of the body's XXH3-64, with the id as the unsigned seed
    version    one byte, 2

The body ends after the vector if the row had no optimizer state yet. An empty body says that the
id is gone, in a store that cannot delete.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np
from xxhash import xxh3_64_intdigest

from .keys import Items, ids_of, keys_of, pieces

USES_BYTES, SEAL_BYTES = 8, 5
_VERSION = 2
_CACHED_ROWS = 1024


def _as_bytes(block: np.ndarray) -> list[bytes]:
    if not block.size:
        return [b""] * len(block)
    return block.view(f"V{block.shape[1]}")[:, 0].tolist()


def _seals(ids: np.ndarray, bodies: np.ndarray) -> np.ndarray:
    """uint8[n, SEAL_BYTES]: each body's checksum and the version."""
    copies = chain.from_iterable(map(_as_bytes, pieces(bodies, _CACHED_ROWS)))
    digests = map(xxh3_64_intdigest, copies, ids.view(np.uint64).tolist())
    words = np.fromiter(digests, "<u8", len(ids)).view(np.uint8).reshape(-1, 8)
    words[:, SEAL_BYTES - 1] = _VERSION
    return words[:, :SEAL_BYTES]


def sealed(ids: np.ndarray, bodies: np.ndarray) -> np.ndarray:
    """The uint8 values of int64 `ids` with these uint8 `bodies`."""
    return np.concatenate([bodies, _seals(ids, bodies)], axis=1)


def damaged_among(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A mask of the uint8 `values` that do not match their checksums."""
    return (_seals(ids, values[:, :-SEAL_BYTES]) != values[:, -SEAL_BYTES:]).any(axis=1)


def items_of(ids: np.ndarray, values: np.ndarray) -> Items:
    """As a store takes them."""
    return dict(zip(keys_of(ids), _as_bytes(values), strict=True))


def blocks_of(rows: Items) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each length of value: the ids, and their values as uint8[n, length]."""
    groups: dict[int, Items] = defaultdict(dict)
    if len(lengths := set(map(len, rows.values()))) == 1:
        groups[lengths.pop()] = rows
    else:
        for key, value in rows.items():
            groups[len(value)][key] = value
    for length, group in groups.items():
        block = np.frombuffer(b"".join(group.values()), np.uint8)
        yield ids_of(group), block.reshape(len(group), length)


def tombstones(ids: np.ndarray) -> Items:
    """Values that say that `ids` are gone."""
    return items_of(ids, sealed(ids, np.empty((len(ids), 0), np.uint8)))
