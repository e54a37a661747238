"""Moves trained state, by id, into tables of another size or partition count."""

import warnings
from collections.abc import Mapping

import torch
from torch import nn

from ..core.id_map import IdMap
from ..core.lifecycle import owned_rows
from ..core.refill import Refill, pace_of
from ..store.table_store import TableStore
from .moving import fill, hash_signature, refuse_other_hash, source_of, state_widths
from .ownership import Moments, moments_of, reading_whole, refilling
from .ranks import Ranks
from .table import Table
from .table_set import ranks_of, tables_of

_SCORED_ROWS = 1 << 17


def resize(source: nn.Module, target: nn.Module) -> dict[str, int]:
    """Replace the contents of `target`'s tables with those of `source`'s tables of the same names.

    Both are `IdMap`s, or both are managed embedding collections or models that hold some, sharded
    or not. Each id keeps its vector, its optimizer state and its score. Where ids do not all fit,
    the best by the target's eviction policy stay. `source` is left as it was, and a model's other
    modules are not moved. Sharded, every rank must call it.

    A target with a store loses no id: it stores those that do not fit, and the source's stored
    rows, in place of its own. If both name one store, that passes to the target. A target without
    one takes stored rows into the room that it has left.

    Returns the number of ids left out of each table, under the key "" for an `IdMap`.
    """
    if source is target:
        raise ValueError("resize needs a second module to move into. Build one of the new size.")
    if isinstance(source, IdMap) and isinstance(target, IdMap):
        left = _resize_map(source, target)
        _warn_if_grown(source, target, left)
        return {"": left}
    with (ranks := ranks_of(source, target)).call("resize") as arguments:
        sources, targets = tables_of(source), tables_of(target)
        if sources.keys() != targets.keys():
            raise ValueError(
                f"The source has the tables {list(sources)}, the target {list(targets)}."
            )
        moved = {name: table for name, table in targets.items() if table is not sources[name]}
        for name, table in moved.items():
            _check_pair(sources[name], table)
        arguments += moved
    for name, table in moved.items():
        _check_states(sources[name], table)
    with ranks.together():
        handed = {n: sources[n] for n, table in moved.items() if _is_same_store(sources[n], table)}
    kept, left_out = _hand_over(handed, moved, ranks), dict.fromkeys(targets, 0)
    copied = [sources[name] for name in moved if name not in handed]
    with reading_whole(copied, ranks), refilling(list(moved.values()), ranks, kept=kept):
        for name, table in moved.items():
            contents = source_of(sources[name], with_store=name not in handed)
            table.weights.adopt_state(sources[name].weights)
            table.weights.adopt_steps(max(ranks.gather(sources[name].weights.optimizer_steps())))
            left_out[name] = fill(table, contents)
    for name, table in moved.items():
        if table.id_map is not None:
            _warn_if_grown(sources[name].managed_map, table.id_map, left_out[name])
    return left_out


def _resize_map(source: IdMap, target: IdMap) -> int:
    refill = Refill(target, pace_of(source.clock))
    for rows in owned_rows(source, _SCORED_ROWS):
        refill.offer(source.ids[rows], source.uses[rows])
    refill.empty()
    refill.place()
    return source.stats().occupancy - target.stats().occupancy


def _warn_if_grown(source: IdMap, target: IdMap, left_out: int) -> None:
    if left_out and target.num_rows >= source.num_rows:
        warnings.warn(
            f"{target.label}: {left_out} ids were left out, as their partitions are full. The "
            "source is unchanged: resize into a table with a ninth more rows than ids to keep all.",
            RuntimeWarning,
            stacklevel=3,
        )


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(one.numel()) and one.data_ptr() == other.data_ptr()


def _check_pair(source: Table, target: Table) -> None:
    owner = f"Table '{target.name}'"
    if source.config.embedding_dim != target.config.embedding_dim:
        raise ValueError(f"{owner}: resize cannot change embedding_dim.")
    if (source.id_map is None) != (target.id_map is None):
        raise ValueError(f"{owner} is managed on one side only. Manage it on both or on neither.")
    if source.id_map is None and source.config.num_embeddings != target.config.num_embeddings:
        raise ValueError(f"{owner} is not managed, so it must keep its size.")
    if source.ranks and target.ranks and source.ranks.group is not target.ranks.group:
        raise ValueError(f"{owner}: shard the source and the target over the same process group.")
    if source.weight.is_meta or target.weight.is_meta:
        raise ValueError(f"{owner} is on the meta device. Shard it or call to_empty() first.")
    if source.id_map is not None:
        refuse_other_hash(target, hash_signature(source.hashed, source.id_map.device))
    if source.id_map is target.id_map is not None or _overlap(source.weight, target.weight):
        raise ValueError(
            f"{owner}: the source and the target share it. Build another to move into."
        )
    target.prepare(writes=True)


def _check_states(source: Table, target: Table) -> None:
    owner = f"Table '{target.name}'"
    had, has = state_widths(source), state_widths(target)
    if had and had != has and not (not has and target.weights.can_adopt_state(source.weights)):
        raise ValueError(
            f"{owner}: the source has the optimizer state {had} (values per row), and the target "
            f"{has}. Give the target the same kind of optimizer first. To leave the state behind, "
            "resize from a copy of the source."
        )


def _is_same_store(source: Table, target: Table) -> bool:
    if source.store is None or target.store is None or source.store.table is not target.store.table:
        return False
    if source.store.is_in_memory and (source.ranks or target.ranks):
        raise ValueError(
            f"Table '{target.name}': each rank's MemoryStore has only that rank's ids. Give the "
            "target a MemoryStore() of its own."
        )
    return True


def _hand_over(
    sources: Mapping[str, Table], targets: Mapping[str, Table], ranks: Ranks
) -> dict[TableStore, Moments]:
    """Have `sources` let go of stores that their targets name too. Returns their moments."""
    moments = moments_of({targets[name]: table for name, table in sources.items()}, ranks)
    with ranks.together():
        for own in filter(None, (table.store for table in sources.values())):
            own.release()
    return moments
