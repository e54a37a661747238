"""Reads a checkpoint into a model. All that can be refused is, before anything changes."""

import copy
import logging
import warnings
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..core.checkpoint import CheckpointError
from ..core.shards import is_sharded, shards_of
from ..files import Location, folder_at
from ..store.table_store import TableStore
from ..tables import moving
from ..tables.ownership import Moments, refilling
from ..tables.ranks import Flag
from . import optimizer_loading, rank_state
from .fitting import Fit
from .manifest import MANIFEST
from .model import Model, PlacedTable, ranks_sharing
from .optimizer_matching import Matching
from .optimizers import Optimizers, all_within, given_optimizers
from .saved import Saved
from .saved_table import SavedTable

_MOST_TRIES = 50
_log = logging.getLogger("mc_modules")


class _Options(NamedTuple):
    strict: bool
    optimizer_state: bool
    weights_only: bool


@torch.no_grad()
def load(
    folder: Location,
    model: nn.Module,
    optimizer: Any = None,
    *,
    strict: bool = True,
    optimizer_state: bool = True,
    weights_only: bool = True,
) -> Any:
    """Put a model, its optimizers and its stores back as `save` found them. Returns `extra`.

    The world size, the plan, the kind of store and the sizes of managed tables can differ from
    those of the save. Whatever a store holds of the loaded tables is replaced. It also takes a
    folder of `torch.distributed.checkpoint.save`, which has no stored rows, so stores then stay as
    they are. Sharded, every rank must call it. A load that was stopped can be repeated.

    Raises FileNotFoundError if `folder` has no checkpoint, and CheckpointError if that is damaged
    or does not fit. Nothing has changed then.

    Args:
        folder: A path that all ranks see, or an fsspec URL.
        model: Any module, sharded or not.
        optimizer: One, or a list. State that one cannot use starts afresh, with a warning.
        strict: If false, load all that fits, and warn of what does not.
        optimizer_state: If false, the optimizers start afresh and keep their own options.
        weights_only: If false, the checkpoint may hold any pickle, which can run any code.
    """
    given = given_optimizers(optimizer)
    options = _Options(bool(strict), bool(optimizer_state), bool(weights_only))
    with (ranks := ranks_sharing(model, all_within(given))).call("checkpoint.load", options):
        place = folder_at(folder)
    with ranks.together():  # apart, since FSDP gathers its state
        whole = Model(model, ranks)
        optimizers = Optimizers(whole, given)
    changed = Flag()
    for tries in count(1):
        with ranks.together(slow=True):
            manifest, was_changed = place.read_if_there(MANIFEST), changed.is_raised
        try:
            with closing(Saved(place, whole)) as saved:
                return _load(saved, whole, optimizers, options, changed)
        except (CheckpointError, OSError) as error:
            with ranks.together(slow=True) as replaced:
                replaced.is_raised = place.read_if_there(MANIFEST) != manifest
            if replaced.is_raised and tries < _MOST_TRIES:
                _log.info("Another job has replaced the checkpoint %s. Loading the new one.", place)
            elif replaced.is_raised or was_changed:
                raise CheckpointError(
                    f"Another job replaced the checkpoint {place} during the load"
                    f"{', which is half done' * changed.is_raised}. Have that job save to a new "
                    f"folder each time, and load again. {error}"
                ) from error
            else:
                raise


def _load(
    saved: Saved, model: Model, optimizers: Optimizers, options: _Options, changed: Flag
) -> Any:
    ranks = model.ranks
    with ranks.together(slow=True):
        saved.open(options.weights_only)
    if len(set(ranks.gather(saved.manifest and saved.manifest.token))) > 1:
        raise CheckpointError(f"The ranks see different checkpoints in {saved.folder}.")
    with ranks.together(slow=True):
        saved.verify()
    saved.files.note_verified()
    with ranks.together(slow=True):
        fit = Fit(model, saved, options.strict)
        states = Matching(model, optimizers, saved, fit, options.optimizer_state)
        tables = {own: SavedTable(saved, own) for own in fit.tables if own.table.id_map}
        _check(model, saved, fit, states, options.strict)
    findings = [*fit.left_out(), *states.findings()]
    with ranks.together():  # now, since a filter can turn the warning into a refusal
        _warn(saved, findings)
    refilled, kept = fit.tables, dict[TableStore, Moments]()
    if saved.manifest is None:  # it has no stored rows, so stores keep theirs
        refilled = fit.resized
        kept = {own.table.store: tables[own].moment for own in refilled if own.table.store}
    with refilling(
        [own.table for own in refilled],
        ranks,
        overwrites=True,
        kept=kept,
        last_check=fit.set_extra_states,
    ):
        changed.is_raised = True
        with ranks.together(slow=True):
            _read_tensors(model, saved, fit, states)
        left_out = _read_tables(model, saved, fit, tables, states)
        _tell_modules(model, fit)
        optimizer_loading.finish(optimizers, states)
    if saved.own is not None and saved.has_same_ranks:
        rank_state.restore_generators(saved.own)
    if lost := dict(+left_out):
        advice = "To keep all, give each a store, or a ninth more rows than ids."
        cause = "These tables have no store, and had no room for this many of its weakest ids"
        _warn(saved, [f"{cause}: {lost}.", advice])
    return saved.own and saved.own["extra"]


def _warn(saved: Saved, sentences: list[str]) -> None:
    if sentences:
        message = f"Not all of the checkpoint {saved.folder} is loaded. {' '.join(sentences)}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def _check(model: Model, saved: Saved, fit: Fit, states: Matching, strict: bool) -> None:
    if (differences := fit.left_out()) and strict:
        raise CheckpointError(
            f"The checkpoint {saved.folder} does not fit the model. {' '.join(differences)} Build "
            "the model as it was saved, or pass strict=False to load all that fits."
        )
    if states.unsaved and strict:
        raise CheckpointError(
            f"The checkpoint {saved.folder} does not fit the optimizer: {states.unsaved} was not "
            "saved. Pass strict=False to start only that afresh, or optimizer_state=False."
        )
    fit.check_maps()
    for placed in fit.tables:
        placed.table.prepare(writes=False)
        placed.table.weights.states()  # refuses an optimizer whose state cannot go by row
        if saved.manifest is None and placed.table.rows and (store := placed.table.store):
            store.open()
            stored = store.header and store.header.states
            if stored is not None and not states.can_keep(placed, stored):
                raise CheckpointError(
                    f"{store.label} has the optimizer state {dict(stored)}, and {saved.folder} has "
                    "no stored rows to replace it with. Load it with the optimizer that it had, "
                    "save it with mc_modules.checkpoint.save, and then load that."
                )
    for own in model.sets:
        own.refuse_rivals()


def _read_tensors(model: Model, saved: Saved, fit: Fit, states: Matching) -> None:
    """All but the rows of the tables that have another size."""
    for key, found in fit.tensors.items():
        if is_lazy(value := model.state[key]):
            value.materialize(saved.tensors.entries[found].size)
    targets = [(found, shards_of(model.state[key])) for key, found in fit.tensors.items()]
    saved.tensors.fill(targets + optimizer_loading.prepare(model, states))


def _read_tables(
    model: Model, saved: Saved, fit: Fit, tables: dict[PlacedTable, SavedTable], states: Matching
) -> Counter[str]:
    """Fill stores, and tables of another size. Returns the ids that each had no place for."""
    left_out: Counter[str] = Counter()
    filled: set[object] = set()  # the maps, the weights and the stores, which tables can share
    for placed, rows in tables.items():
        table, source, stored = placed.table, None, None
        if placed.weight_key in filled:
            continue
        with model.ranks.together(slow=True):
            columns = optimizer_loading.stored_columns(model, states, placed, rows.stored_states)
            if table.store is None:
                stored = rows.only_stored(columns)
            else:
                rows.restore(table.store, columns)
            if placed in fit.resized:
                keys = optimizer_loading.saved_columns(model, states, placed)
                source = replace(rows.source(keys), stored=stored)
        if source is not None:
            move = moving.follow if table.id_map in filled else moving.fill
            left_out[table.name] += move(table, source)
        elif stored is not None:
            left_out[table.name] += moving.take_stored(table, stored)
        filled |= {table.id_map, placed.weight_key}
        saved.tensors.forget_rows()
    return left_out


def _tell_modules(model: Model, fit: Fit) -> None:
    state = copy.copy(model.state)
    # A table that is left out can share a map that is not, and no collection takes a map alone.
    kept = fit.keys | {own.weight_key for own in model.tables if own.map_prefix + "ids" in fit.keys}
    ours = {own.weight_key for own in model.tables}.union(*map(model.keys_of, model.maps))
    for key in model.state:
        first = model.names(key)[0]
        # TorchRec's own sharded EmbeddingCollection must be given all of its tables.
        if first not in kept and (first in ours or not is_sharded(state[key])):
            del state[key]
    state.update(fit.objects)
    model.finish_load(state)
