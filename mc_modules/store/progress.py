"""Notes on how far training has come, which show whether a store and a state dict belong together.

written   step: the table's step when a row was last stored or deleted
flushed   step: the table's step at the last flush; is_edited: whether rows changed after that
          flush and before the next step
writer    token: random, and replaced by each process that starts to write
"""

import uuid

from .header import HEADER_KEYS, decode_note, encode_note
from .keys import Rows

WRITTEN_KEY, FLUSHED_KEY, WRITER_KEY = PROGRESS_KEYS = b"written", b"flushed", b"writer"
NOTE_KEYS = (*HEADER_KEYS, *PROGRESS_KEYS)


def written_at(step: int, is_edit: bool) -> Rows:
    """The notes that go with rows changed by a training step, or by an edit after it."""
    notes = {WRITTEN_KEY: encode_note(step=step)}
    return notes | {FLUSHED_KEY: encode_note(step=step, is_edited=True)} if is_edit else notes


def flushed_at(step: int) -> Rows:
    return {FLUSHED_KEY: encode_note(step=step, is_edited=False)}


def new_writer() -> Rows:
    return {WRITER_KEY: encode_note(token=uuid.uuid4().hex)}


def undone(notes: Rows, step: int) -> str | None:
    """How a store with these `notes` has gone back since it was flushed at `step`; or None."""
    if FLUSHED_KEY not in notes or (found := decode_note(notes[FLUSHED_KEY])["step"]) >= step:
        return None
    return (
        f"has gone back in time: it was flushed at step {step:,}, and is as of step {found:,}. "
        "Stored ids come back older, or as new."
    )


def mismatch(notes: Rows, step: int) -> str | None:
    """How a store with these `notes` differs from a state dict at `step`; None if it may fit."""
    if FLUSHED_KEY not in notes:
        return None
    flushed = decode_note(notes[FLUSHED_KEY])
    written = decode_note(notes[WRITTEN_KEY])["step"] if WRITTEN_KEY in notes else 0
    if written > step:
        return (
            f"is ahead of the checkpoint: it was written at step {written:,}, and the checkpoint "
            f"is of step {step:,}. Stored ids keep the updates that came after the checkpoint."
        )
    if flushed["step"] == step and flushed["is_edited"]:
        return "is ahead of the checkpoint: rows were written or removed after it was taken."
    if flushed["step"] < step:
        return (
            f"is behind the checkpoint: it was last flushed at step {flushed['step']:,}, and the "
            f"checkpoint is of step {step:,}. Stored ids come back older, or as new."
        )
    return None
