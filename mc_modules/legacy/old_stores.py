"""What stores of format versions 1 and 2 have that later ones lack."""

import numpy as np

from ..store.header import decode_note
from ..store.keys import Items
from ..store.values import USES_BYTES, sealed

# Version 2: the steps of the last write and the last flush, and a token of the last writer.
PROGRESS_KEYS = b"written", b"flushed", b"writer"
_COUNT_BITS = 24


def steps_in_version_2(notes: Items) -> tuple[int, int] | None:
    """The first and the last step of a table that fits the store; None if `notes` do not say."""
    if b"flushed" not in notes:
        return None
    flushed = decode_note(notes[b"flushed"])
    written = decode_note(notes[b"written"])["step"] if b"written" in notes else 0
    return max(written, flushed["step"] + 1 if flushed["is_edited"] else 0), flushed["step"]


def is_of_version_1(values: np.ndarray) -> bool:
    """Such uint8 values have no checksum, so their length is even where later ones' is odd."""
    return values.shape[1] % 2 == 0 and values.shape[1] > USES_BYTES


def upgraded(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Version 1 has the step when a row was stored in place of `uses`. Each counts as seen once."""
    bodies = values.copy()
    uses = bodies[:, :USES_BYTES].view("<i8")
    uses[:] = uses << _COUNT_BITS | 1
    return sealed(ids, bodies)
