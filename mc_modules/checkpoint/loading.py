"""Reads a checkpoint into a model. All that can be refused is, before anything changes."""

import logging
import warnings
from collections import Counter
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import nn

from ..core.state_dicts import CheckpointError
from ..files import Location, folder_at
from ..store.table_store import TableStore
from ..tables import moving
from ..tables.ownership import Moments, refilling
from ..tables.ranks import Flag
from .manifest import MANIFEST
from .model import Model, PlacedTable, ranks_sharing
from .model_loading import ModelLoader
from .optimizer_loading import OptimizerLoader
from .optimizers import Optimizers, all_within, given_optimizers
from .saved import SavedModel, SavedTable, open_checkpoint

_MOST_TRIES = 50
_log = logging.getLogger("mc_modules")


@torch.no_grad()
def load(
    folder: Location,
    model: nn.Module,
    optimizer: object = None,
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

    Ids from the checkpoint's store go to the table's store, or take the rows that are left over if
    it has none. A `dcp` folder has no `extra`, and gives a parameter its optimizer state only if
    the names are exactly those that the optimizer needs. A parameter group keeps its own `foreach`,
    `fused` and `capturable`.

    Args:
        folder: A path that all ranks see, or an fsspec URL.
        model: Any module, sharded or not.
        optimizer: One, or a list. State that one cannot use starts afresh, with a warning.
        strict: If false, load all that fits, and warn of what does not.
        optimizer_state: If false, the optimizers start afresh and keep their own options.
        weights_only: If false, the checkpoint may hold any pickle, which can run any code.
    """
    given = given_optimizers(optimizer)
    options = f"strict={bool(strict)}, optimizer_state={bool(optimizer_state)}, "
    options += f"weights_only={bool(weights_only)}"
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
            with open_checkpoint(place, whole, weights_only) as saved:
                _load(saved, whole, optimizers, strict, bool(optimizer_state), changed)
            return saved.rank_state and saved.rank_state.extra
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
    saved: SavedModel,
    model: Model,
    optimizers: Optimizers,
    strict: bool,
    takes_state: bool,
    changed: Flag,
) -> None:
    ranks = model.ranks
    with ranks.together(slow=True):
        entries = ModelLoader(model, saved, strict)
        states = OptimizerLoader(model, optimizers, saved, entries, takes_state)
        tables = {own: SavedTable(saved, own) for own in entries.tables if own.table.id_map}
        _check(model, saved, entries, states, strict)
    findings = [*entries.left_out(), *states.findings()]
    with ranks.together():  # now, since a filter can turn the warning into a refusal
        _warn(saved, findings)
    refilled, kept = entries.tables, dict[TableStore, Moments]()
    if saved.manifest is None:  # it has no stored rows, so stores keep theirs
        refilled = entries.resized
        kept = {own.table.store: tables[own].moment for own in refilled if own.table.store}
    with refilling(
        [own.table for own in refilled],
        ranks,
        overwrites=True,
        kept=kept,
        last_check=entries.set_extra_states,
    ):
        changed.is_raised = True
        with ranks.together(slow=True):
            saved.tensors.fill(entries.prepare() + states.prepare())
        left_out = _read_tables(model, saved, entries, tables, states)
        entries.finish()
        states.finish()
    if saved.rank_state is not None and saved.has_same_ranks:
        saved.rank_state.restore_generators()
    if lost := dict(+left_out):
        advice = "To keep all, give each a store, or a ninth more rows than ids."
        cause = "These tables have no store, and had no room for this many of its weakest ids"
        _warn(saved, [f"{cause}: {lost}.", advice])


def _warn(saved: SavedModel, sentences: list[str]) -> None:
    if sentences:
        message = f"Not all of the checkpoint {saved.folder} is loaded. {' '.join(sentences)}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def _check(
    model: Model, saved: SavedModel, entries: ModelLoader, states: OptimizerLoader, strict: bool
) -> None:
    if (differences := entries.left_out()) and strict:
        raise CheckpointError(
            f"The checkpoint {saved.folder} does not fit the model. {' '.join(differences)} Build "
            "the model as it was saved, or pass strict=False to load all that fits."
        )
    if states.unsaved and strict:
        raise CheckpointError(
            f"The checkpoint {saved.folder} does not fit the optimizer: {states.unsaved} was not "
            "saved. Pass strict=False to start only that afresh, or optimizer_state=False."
        )
    entries.check_maps()
    for placed in entries.tables:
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
        own.refuse_tied_weights()


def _read_tables(
    model: Model,
    saved: SavedModel,
    entries: ModelLoader,
    tables: dict[PlacedTable, SavedTable],
    states: OptimizerLoader,
) -> Counter[str]:
    """Fill stores, and tables of another size. Returns the ids that each had no place for."""
    left_out: Counter[str] = Counter()
    filled: set[object] = set()  # the maps, the weights and the stores, which tables can share
    for placed, rows in tables.items():
        table, source, stored = placed.table, None, None
        if placed.weight_key in filled:
            continue
        with model.ranks.together(slow=True):
            columns = states.stored_columns(placed, rows.stored_states)
            if table.store is None:
                stored = rows.only_stored(columns)
            else:
                rows.restore(table.store, columns)
            if placed in entries.resized:
                source = replace(rows.source(states.saved_columns(placed)), stored=stored)
        if source is not None:
            move = moving.follow if table.id_map in filled else moving.fill
            left_out[table.name] += move(table, source)
        elif stored is not None:
            left_out[table.name] += moving.take_stored(table, stored)
        filled |= {table.id_map, placed.weight_key}
        saved.tensors.forget_rows()
    return left_out
