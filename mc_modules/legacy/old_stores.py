"""What stores of format versions 1 and 2 have that later ones lack."""

from collections.abc import Mapping

import numpy as np

# Version 2: the steps of the last write and the last flush, and a token of the last writer.
STEP_KEYS = b"written", b"flushed"
PROGRESS_KEYS = *STEP_KEYS, b"writer"
_STEP_BYTES, _COUNT_BITS = 8, 24


def steps_in_version_2(metadata: Mapping[bytes, Mapping[str, int]]) -> tuple[int, int] | None:
    """The first and the last step of a table that fits the store; None if `metadata` lacks them."""
    if b"flushed" not in metadata:
        return None
    flushed = metadata[b"flushed"]
    written = metadata[b"written"]["step"] if b"written" in metadata else 0
    return max(written, flushed["step"] + 1 if flushed["is_edited"] else 0), flushed["step"]


def is_of_version_1(value_bytes: int) -> bool:
    """Such a value has no checksum, so its length is even where a later one's is odd."""
    return value_bytes % 2 == 0 and value_bytes > _STEP_BYTES


def bodies_of_version_1(values: np.ndarray) -> np.ndarray:
    """Version 1 has the step when a row was stored in place of `uses`. Each counts as seen once."""
    bodies = values.copy()
    uses = bodies[:, :_STEP_BYTES].view("<i8")
    uses[:] = uses << _COUNT_BITS | 1
    return bodies
