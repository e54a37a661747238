"""A stored row of format version 1.

It is a bare body, with the step when it was stored in place of `uses`. So its length is even, where
that of version 2 is odd.
"""

from ..store.keys import Rows
from ..store.values import USES_BYTES, blocks_of, sealed

_COUNT_BITS = 24


def of_version_1(rows: Rows) -> Rows:
    return {key: value for key, value in rows.items() if len(value) % 2 == 0}


def upgraded(rows: Rows) -> Rows:
    """In version 2, those of `rows` that are in version 1. Each counts as seen once."""
    result: Rows = {}
    for ids, values in blocks_of(of_version_1(rows)):
        if values.shape[1] > USES_BYTES:  # or it is damaged, which its reader will say
            bodies = values.copy()
            uses = bodies[:, :USES_BYTES].view("<i8")
            uses[:] = uses << _COUNT_BITS | 1
            result |= sealed(ids, bodies)
    return result
