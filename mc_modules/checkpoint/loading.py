"""Reads a checkpoint into a model. All that can be refused is, before anything changes."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..core.checkpoint import CheckpointError
from ..files import Location, folder_at
from ..store.table_store import set_aside
from ..tables import moving
from . import rank_state
from .model import Model, PlacedTable, plain_key, shape_of
from .optimizer_loading import OptimizerLoad
from .optimizers import given_optimizers, slots_of
from .restoring import restoring_stores
from .saved import Saved, SavedTable

_CHUNK_VALUES = 1 << 21


@torch.no_grad()
def load(folder: Location, model: nn.Module, optimizer: Any = None) -> Any:
    """Put a model, its optimizers and its stores back as `save` found them. Returns `extra`.

    The world size, the plan, the kind of store and the sizes of managed tables can differ from
    those of the save. Whatever a store holds of the model's tables is replaced. It also takes a
    folder of `torch.distributed.checkpoint.save`, which has no stored rows, so stores then stay as
    they are. Sharded, every rank must call it. A load that was stopped can be repeated.

    Raises FileNotFoundError if `folder` has no checkpoint, and CheckpointError if that is damaged
    or does not fit. Like any pickle, a checkpoint can run code: load only those that you trust.
    """
    whole = Model(model)
    ranks = whole.ranks
    with ExitStack() as stack:
        with ranks.call("checkpoint.load"):
            whole.refuse_meta()
            saved = Saved(folder_at(folder), [plain_key(key) for key in whole.state])
            stack.callback(saved.tensors.close)
            resized = _check_model(whole, saved)
            slots = slots_of(whole, given := given_optimizers(optimizer))
            optimizers = OptimizerLoad(whole, slots, saved.tensors, stock=saved.manifest is None)
            own, is_own = saved.rank_state(ranks.rank, ranks.size)
            saved.verify(ranks.rank, ranks.size)
            for placed in whole.tables:
                placed.table.prepare(writes=False)
        if len(set(ranks.gather(saved.manifest and saved.manifest.token))) > 1:
            raise CheckpointError(f"The ranks see different checkpoints in {saved.folder}.")
        saved.note_verified()
        with restoring_stores(whole, saved, resized), set_aside(whole.stores):
            with ranks.together():
                _read_state(whole, saved, resized, optimizers.prepare())
                if own is not None and is_own:
                    rank_state.restore(own, whole)
            left_out = _read_tables(whole, saved, resized, optimizers)
            whole.module.load_state_dict(whole.state)
    for each in given:
        getattr(each, "post_load_state_dict", lambda: None)()
    _warn(left_out)
    optimizers.warn()
    return None if own is None else own["extra"]


def _check_model(model: Model, saved: Saved) -> list[PlacedTable]:
    """Refuse a checkpoint of another model. Returns the tables whose maps have another layout."""
    resized = []
    for placed in model.tables:
        if (id_map := placed.table.id_map) is not None:
            if saved.layout(placed) not in (None, id_map.layout):
                resized.append(placed)
            if (signature := saved.table_note(placed, "input_hash")) is not None:
                moving.refuse_other_hash(placed.table, signature)
    state = dict(_leaves(model.state, saved))
    problems = {
        "lacks": [key for key in state if saved.key(key) is None],
        "has, and the model lacks,": [key for key in saved.model_keys() if key not in state],
    }
    for what, keys in problems.items():
        if keys:
            _refuse_foreign_maps(saved)
            raise CheckpointError(
                f"The checkpoint {saved.folder} {what} {keys[:5]}{' and more' * (len(keys) > 5)}. "
                "Build the model with the modules that it was saved with."
            )
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            _check_tensor(key, value, saved, any_rows=_is_among(key, resized))
    return resized


def _refuse_foreign_maps(saved: Saved) -> None:
    if any("._mch_" in key or "._hash_zch_" in key for key in saved.tensors.entries):
        raise CheckpointError(
            f"{saved.folder} is a checkpoint of TorchRec's own managed-collision modules. Load it "
            "into those, and then call mc_modules.convert."
        )


def _check_tensor(key: str, value: Any, saved: Saved, any_rows: bool) -> None:
    theirs, ours = saved.tensors.shape(saved.key(key) or key), shape_of(value)
    if theirs is None or theirs[any_rows:] != ours[any_rows:]:
        raise CheckpointError(
            f"'{key}' is {theirs and list(theirs)} in the checkpoint {saved.folder}, and "
            f"{list(ours)} in the model. Only the number of a managed table's rows can change."
        )


def _is_among(key: str, tables: list[PlacedTable]) -> bool:
    return any(key == own.weight_key or key.startswith(own.map_prefix) for own in tables)


def _leaves(state: Mapping[str, Any], saved: Saved, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A stock folder has the dicts of `get_extra_state` in pieces."""
    for key, value in state.items():
        name = plain_key(f"{prefix}{key}")
        if isinstance(value, dict) and saved.key(name) is None and saved.manifest is None:
            yield from _leaves(value, saved, f"{name}.")
        else:
            yield name, value


def _read_objects(state: dict[str, Any], saved: Saved, prefix: str = "") -> None:
    """Replace what is no tensor in `state`."""
    for key, value in state.items():
        name = plain_key(f"{prefix}{key}")
        if (found := saved.key(name)) is None:
            _read_objects(value, saved, f"{name}.")
        elif not isinstance(value, torch.Tensor):
            state[key] = saved.tensors.value(found)


def _read_state(
    model: Model, saved: Saved, resized: list[PlacedTable], targets: dict[str, Any]
) -> None:
    """Read all of the model's state dict but the `resized` tables, and the other `targets`."""
    for key, value in _leaves(model.state, saved):
        if isinstance(value, torch.Tensor) and not _is_among(key, resized):
            targets[saved.key(key) or key] = value
    saved.tensors.fill(targets)
    _read_objects(model.state, saved)


def _read_tables(
    model: Model, saved: Saved, resized: list[PlacedTable], optimizers: OptimizerLoad
) -> dict[str, int]:
    """Read what depends on a table's layout. Returns the ids that each had no place for."""
    left_out: Counter[str] = Counter()
    filled = set()
    for table, placed in {own.table: own for own in model.tables}.items():
        with model.ranks.together():
            states = optimizers.row_states(placed.weight_key, table.weights.states())
            if placed not in resized:
                _read_row_states(placed, saved, states)
        if table.id_map is None:
            continue
        rows = SavedTable(saved, placed, states)
        stored = rows.stored() if table.store is None else None
        if placed in resized:
            move = moving.follow if table.id_map in filled else moving.fill
            left_out[table.name] += move(table, replace(rows.source(), stored=stored))
            filled.add(table.id_map)
        elif stored is not None:
            left_out[table.name] += moving.top_up(table, stored)
    return left_out


def _read_row_states(placed: PlacedTable, saved: Saved, keys: Mapping[str, str]) -> None:
    table = placed.table
    for name, state in table.weights.states().items():
        if name not in keys:
            state.restart()
            continue
        tensor = state.tensor
        size = max(_CHUNK_VALUES // tensor.shape[1:].numel(), 1)
        for piece, rows in zip(
            tensor.split(size), moving.ranges_of(table.rows, size), strict=False
        ):
            piece.copy_(saved.tensors.rows(keys[name], rows).view(piece.shape))


def _warn(left_out: Mapping[str, int]) -> None:
    if lost := {name: count for name, count in left_out.items() if count}:
        warnings.warn(
            f"These tables have no store, and had no room for this many of the checkpoint's "
            f"weakest ids: {lost}. To keep all, give each a store, or a ninth more rows than ids.",
            RuntimeWarning,
            stacklevel=4,
        )
