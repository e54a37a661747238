"""Writes a checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import nn

from ..core.checkpoint import CheckpointError
from ..files import Folder, Location, folder_at
from ..tables.moving import hash_signature
from ..tables.ownership import reading_whole
from ..tables.ranks import Ranks
from . import rank_state
from .manifest import (
    Manifest,
    commit,
    delete_unlisted,
    new_token,
    read_manifest,
    write_file,
)
from .model import MODEL, Model, plain_key
from .optimizers import entries_of, given_optimizers, notes_of, slots_of
from .stored_rows import Part, PartWriter, SavedRows
from .tensor_writer import save_tensors

_under_way: set[Folder] = set()


def save(folder: Location, model: nn.Module, optimizer: Any = None, *, extra: Any = None) -> None:
    """Save a model, its optimizers and its stores' rows. Sharded, every rank must call it.

    Whenever the save is stopped, the folder holds the earlier checkpoint or this one. Stored rows
    that have not changed since this process's last save or load share that checkpoint's files.

    Args:
        folder: A path that all ranks see, or an fsspec URL.
        model: Any module, sharded or not.
        optimizer: One, or a list. Fused and attached optimizers are saved in any case.
        extra: Anything that can be pickled, which `load` returns. Each rank can have its own.
    """
    whole = Model(model)
    with (ranks := whole.ranks).call("checkpoint.save") as arguments:
        place = folder_at(folder)
        whole.refuse_meta()
        arguments.append(f"{len(given := given_optimizers(optimizer))} optimizers")
        slots = slots_of(whole, given)
    buffers = rank_state.differing_buffers(whole)
    with ExitStack() as stack:
        with ranks.together():
            own = rank_state.serialized(extra, buffers)
            if ranks.rank == 0:
                stack.enter_context(_alone_in(place))
        tokens, notes = zip(*ranks.gather((new_token(), notes_of(slots))), strict=True)
        manifest = Manifest(tokens[0], ranks.size)
        with reading_whole([placed.table for placed in whole.tables], ranks), ranks.together():
            writers = _save_stores(place, whole, manifest)
        state = {MODEL + plain_key(key): value for key, value in whole.state.items()}
        seals = save_tensors(
            place / manifest.tensors, state | entries_of(slots, list(notes)), ranks
        )
        with ranks.together():
            manifest.files |= {f"{manifest.tensors}/{name}": seal for name, seal in seals.items()}
            name = manifest.rank_file(ranks.rank)
            manifest.files[name] = write_file(place, name, [own])
        _gather_into(manifest, whole, writers)
        with ranks.together():
            if ranks.rank == 0:
                commit(place, manifest)
    for writer in writers.values():
        writer.note_commit()


@contextmanager
def _alone_in(folder: Folder) -> Iterator[None]:
    """Wait for other jobs' saves. After a failure, free the space that this one took."""
    if folder in _under_way:
        raise RuntimeError(f"This process is already saving to {folder}, and was interrupted.")
    with ExitStack() as stack:
        stack.callback(_under_way.discard, folder)
        _under_way.add(folder)
        with suppress(OSError):  # not every file system has locks
            stack.enter_context(folder.lock())
        try:
            yield
        except Exception:
            with suppress(OSError, CheckpointError):
                delete_unlisted(folder, read_manifest(folder))
            raise


def _save_stores(folder: Folder, model: Model, manifest: Manifest) -> dict[str, PartWriter]:
    """Write this rank's part of each table that has a store, by the key of its weights."""
    writers: dict[str, PartWriter] = {}
    for number, placed in enumerate(model.tables):
        store = placed.table.store
        if (
            store is not None
            and placed.table.rows
            and all(w.store is not store for w in writers.values())
        ):
            stem = f"{manifest.token}-{number}-{model.ranks.rank}"
            writer = writers[placed.weight_key] = PartWriter(folder, stem, store)
            writer.write()
            manifest.files |= writer.seals
    return writers


def _gather_into(manifest: Manifest, model: Model, writers: dict[str, PartWriter]) -> None:
    """Complete `manifest` with the other ranks' files, and with what it says of each table."""
    ranks: Ranks = model.ranks
    own = {key: (w.store.header, Part(w.store.share, w.files)) for key, w in writers.items()}
    gathered = ranks.gather((manifest.files, own))
    manifest.files = {name: seal for files, _ in gathered for name, seal in files.items()}
    for placed in model.tables:
        table, key = placed.table, placed.weight_key
        entry = manifest.tables[key] = {"name": table.name}
        if table.id_map is not None:
            entry["input_hash"] = hash_signature(table.hashed, table.id_map.device)
        parts = [theirs[key] for _, theirs in gathered if key in theirs]
        if headers := [header for header, _ in parts if header is not None]:
            header = max(headers, key=lambda each: each.states is not None)
            entry["store"] = SavedRows(header, [part for _, part in parts]).as_json()
