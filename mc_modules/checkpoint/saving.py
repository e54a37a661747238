"""Writes a checkpoint."""

import io
import warnings
from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from xxhash import xxh3_64

from ..core.shards import shards_of
from ..core.state_dicts import CheckpointError
from ..files import Folder, Location, folder_at
from ..tables.moving import hash_signature
from ..tables.ownership import reading_whole
from ..tables.ranks import Ranks
from .checksums import creating
from .manifest import CheckpointCommit, Manifest
from .model import MODEL, Model, is_object, ranks_sharing
from .optimizer_state import STATE_METADATA, states_to_save
from .optimizers import Optimizers, all_within, given_optimizers
from .pickles import RankState, pickled, unpickled
from .stored_rows import RankRows, RowWriter, SavedRows
from .tensors import CHUNK_BYTES, Entry, save_tensors


def save(
    folder: Location, model: nn.Module, optimizer: object = None, *, extra: object = None
) -> None:
    """Save a model, its optimizers and its stores' rows. Sharded, every rank must call it.

    Whenever the save is stopped, the folder holds the earlier checkpoint or this one. It raises
    CheckpointError for what a load could not put back, and then changes nothing. Stored rows that
    have not changed since this process's last save or load share that checkpoint's files.

    The tensors are always written whole. A module under two names is saved once, and a lazy layer
    can be saved before its first batch.

    Args:
        folder: A path that all ranks see, or an fsspec URL.
        model: Any module, sharded or not.
        optimizer: One, or a list. Fused ones and those of managed tables are saved in any case.
        extra: Tensors and plain data, which `load` returns. Each rank can have its own.
    """
    given = given_optimizers(optimizer)
    with (ranks := ranks_sharing(model, all_within(given))).call("checkpoint.save") as arguments:
        place = folder_at(folder)
        arguments.append(f"{len(given)} optimizers")
    with ranks.together():  # apart, since FSDP gathers its state
        whole = Model(model, ranks)
        states, of_optimizers = states_to_save(whole, Optimizers(whole, given))
        of_model = _entries_of(whole)
    _refuse_unloadable(whole, of_model)
    entries: dict[str, Entry] = {**of_model, **of_optimizers}
    differing = _differing(entries, ranks)
    with ranks.together():
        own = pickled("extra", RankState.now(extra, differing)._asdict())
        pickled(STATE_METADATA, states)  # or the gather would fail on one rank
    states = {name: each for theirs in ranks.gather(states)[::-1] for name, each in theirs.items()}
    entries[STATE_METADATA] = pickled(STATE_METADATA, states)
    with ranks.together():
        _warn_of_code({"extra": own, **entries})
    aliases = {key: [MODEL + n for n in whole.names(key[len(MODEL) :])[1:]] for key in of_model}
    with ranks.leading(commit := CheckpointCommit(place)):
        manifest = Manifest(ranks.broadcast(lambda: commit.token), ranks.size)
        tables = [placed.table for placed in whole.tables]
        with reading_whole(tables, ranks), ranks.together(slow=True):
            writers = _save_stores(place, whole, manifest)
            with creating(place, manifest.rank_file(ranks.rank), manifest.files) as file:
                file.write(own)
        manifest.files |= save_tensors(place, f"{manifest.tensors}/", entries, aliases, ranks)
        _gather_into(manifest, whole, writers)
        with ranks.together(slow=True):
            if ranks.rank == 0:
                commit.publish(manifest)
    for writer in writers.values():
        writer.mark_committed()


def _entries_of(model: Model) -> dict[str, Entry]:
    """Each once. A lazy layer that has not run has None."""
    return {
        MODEL + key: pickled(f"'{key}'", None if is_lazy(value) else value)
        if is_lazy(value) or is_object(key, value)
        else shards_of(value)
        for key, value in model.state.items()
        if model.is_first(key)
    }


def _refuse_unloadable(model: Model, entries: Mapping[str, Entry]) -> None:
    """Make the checks that a load would, while the folder still has its last checkpoint."""
    shapes = {key: getattr(own, "shape", None) for key, own in entries.items()}
    with model.ranks.together(slow=True):
        steps = {path: own.check_contents(model.state, path) for path, own in model.maps.items()}
    gathered = model.ranks.gather((shapes, steps))
    for rank, (theirs, _) in enumerate(gathered):
        if keys := sorted({key for key, _ in theirs.items() ^ gathered[0][0].items()}):
            raise CheckpointError(
                f"The models of ranks 0 and {rank} differ in {keys!s:.300}, so no load could put "
                "both back. Nothing was saved."
            )
    for path, id_map in model.maps.items():
        seen = set().union(*(theirs[path] for _, theirs in gathered))
        if id_map.is_shard and len(seen) > 1:
            raise CheckpointError(
                f"{id_map.label}: its ranks are at the steps {min(seen)} to {max(seen)}, so no "
                "load would take it. Nothing was saved. Load the last checkpoint, and have all "
                "ranks make the same calls in the same mode."
            )


def _differing(entries: Mapping[str, Entry], ranks: Ranks) -> dict[str, torch.Tensor | bytes]:
    """Those that are not alike on the ranks that have them whole, such as a batch norm's."""
    if ranks.size == 1:
        return {}
    whole = {
        key: own if isinstance(own, bytes) else next(iter(own.local.values()))
        for key, own in entries.items()
        if isinstance(own, bytes) or own.is_whole
    }
    digests = ranks.gather({key: _digest(value) for key, value in whole.items()})
    return {
        key: own if isinstance(own, bytes) else own.as_subclass(torch.Tensor).to("cpu", copy=True)
        for key, own in whole.items()
        if len({theirs[key] for theirs in digests if key in theirs}) > 1
    }


def _digest(value: torch.Tensor | bytes) -> int:
    if isinstance(value, bytes):
        return xxh3_64(value).intdigest()
    digest = xxh3_64()
    for chunk in value.reshape(-1).split(CHUNK_BYTES // value.itemsize) if value.numel() else ():
        copy = torch.empty(len(chunk), dtype=chunk.dtype, device="cpu").copy_(chunk)
        digest.update(copy.view(torch.uint8).numpy().data)
    return digest.intdigest()


def _warn_of_code(entries: Mapping[str, Entry]) -> None:
    """Say now what the restart would. Such a checkpoint is sound, and a load can be told so."""
    try:
        for key, own in entries.items():
            if isinstance(own, bytes):
                unpickled(f"This checkpoint's '{key}'", io.BytesIO(own), weights_only=True)
    except CheckpointError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=3)


def _save_stores(folder: Folder, model: Model, manifest: Manifest) -> dict[str, RowWriter]:
    """Write this rank's part of each table that has a store, by the key of its weights."""
    writers: dict[str, RowWriter] = {}
    for number, placed in enumerate(model.tables):
        table, stem = placed.table, f"{manifest.token}-{number}-{model.ranks.rank}"
        if table.store and table.rows and all(w.store is not table.store for w in writers.values()):
            writer = writers[placed.weight_key] = RowWriter(folder, stem, table, table.store)
            writer.write()
            manifest.files |= writer.checksums
    return writers


def _gather_into(manifest: Manifest, model: Model, writers: dict[str, RowWriter]) -> None:
    """Complete `manifest` with the other ranks' files, and with what it says of each table."""
    own = {key: (w.store.header, RankRows(w.store.share, w.files)) for key, w in writers.items()}
    gathered = model.ranks.gather((manifest.files, own))
    manifest.files = {name: checksum for files, _ in gathered for name, checksum in files.items()}
    for placed in model.tables:
        table, key = placed.table, placed.weight_key
        entry = manifest.tables.setdefault(key, {"name": table.name})
        if table.id_map is not None:
            entry["input_hash"] = hash_signature(table.hashed, table.id_map.device)
        parts = [theirs[key] for _, theirs in gathered if key in theirs]
        if headers := [header for header, _ in parts if header is not None]:
            header = max(headers, key=lambda each: each.states is not None)
            entry["store"] = SavedRows(header, [part for _, part in parts]).as_json()
