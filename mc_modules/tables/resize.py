"""Moves trained state, by id, into tables of another size or partition count."""

import warnings
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from ..core.id_map import IdMap
from ..core.refill import Pace, pace_of, refill
from ..store.records import Records
from .moving import CHUNK_ROWS, chunks_on_all_ranks, lacks_rows_of, outside_of, prepare_target
from .ranks import Delivery, Ranks
from .table import Table
from .table_set import tables_of

# Of a store that is far larger than the target, so many ids for each row are enough to fill it.
_STORED_PER_ROW = 2


@dataclass
class Contents:
    """What one rank holds of a table, apart from where it lies."""

    ids: torch.Tensor  # for a table that is not managed, row numbers
    uses: torch.Tensor
    vectors: torch.Tensor
    states: dict[str, torch.Tensor] = field(default_factory=dict)
    # The same on every rank:
    fallback: list[torch.Tensor] = field(default_factory=list)  # [partitions, ...] of each tensor
    pace: Pace = field(default_factory=Pace)
    ranks: Ranks = field(default_factory=Ranks)  # those that hold the rest
    origin: Table | None = None


def resize(source: nn.Module, target: nn.Module) -> dict[str, int]:
    """Replace the contents of `target`'s tables with those of `source`'s tables of the same names.

    Both are `IdMap`s, or both are managed embedding collections or models that hold some, sharded
    or not. Each id keeps its vector, its optimizer state and its score. Where ids do not all fit,
    the best by the target's eviction policy stay. `source` is left as it was, and a model's other
    modules are not moved. Sharded, every rank must call it.

    A target with a store loses no id: it stores those that do not fit, and the source's stored
    rows. A target without one takes stored rows into the room that it has left.

    Returns the number of ids left out of each table, under the key "" for an `IdMap`.
    """
    if source is target:
        raise ValueError("resize needs a second module to move into. Build one of the new size.")
    if isinstance(source, IdMap) and isinstance(target, IdMap):
        ids, rows = source.items()
        left = int((refill(target, ids, source.uses[rows], pace_of(source)) < 0).sum())
        _warn_if_grown(source, target, left)
        return {"": left}
    sources, targets = tables_of(source), tables_of(target)
    if sources.keys() != targets.keys():
        raise ValueError(f"The source has the tables {list(sources)}, the target {list(targets)}.")
    for name, table in targets.items():
        _check_pair(sources[name], table)
        prepare_target(table, sources[name])
    left_out = {name: _move(sources[name], table) for name, table in targets.items()}
    for name, table in targets.items():
        if table.id_map is not None:
            _warn_if_grown(sources[name].managed_map, table.id_map, left_out[name])
    return left_out


def _move(source: Table, target: Table) -> int:
    contents, theirs, ours = _contents_of(source), source.store, target.store
    if theirs is None or not lacks_rows_of(target, source):
        return put_contents(target, contents)
    if ours is None:
        stored, dropped = outside_of(
            theirs, source.ranks, _STORED_PER_ROW * target.config.num_embeddings
        )
        left_out = put_contents(target, _with_stored(contents, stored, source))
        return left_out + source.ranks.sum(dropped)
    left_out = put_contents(target, contents)
    for ids, stamps, vectors, states in chunks_on_all_ranks(theirs, source.ranks):
        chunk = _delivered(target, Contents(ids, stamps, vectors, states, ranks=source.ranks))
        with (target.ranks or source.ranks).together():
            if len(chunk.ids):
                ours.put_moved(Records(chunk.ids, chunk.uses, chunk.vectors, chunk.states))
    with (target.ranks or source.ranks).together():
        ours.flush()
    return left_out


def _with_stored(contents: Contents, stored: Records, source: Table) -> Contents:
    """Stored ids rank below all others: they count as seen once, at the start."""
    if not len(stored.ids):
        return contents

    def joined(own: torch.Tensor, more: torch.Tensor) -> torch.Tensor:
        return torch.cat([own, more.to(own)])

    states = {}
    for name, own in contents.states.items():
        fresh = own.new_full((len(stored.ids), own.shape[1]), source.weights.states()[name].initial)
        states[name] = joined(own, stored.states.get(name, fresh))
    return replace(
        contents,
        ids=joined(contents.ids, stored.ids),
        uses=joined(contents.uses, torch.ones_like(stored.ids)),
        vectors=joined(contents.vectors, stored.vectors),
        states=states,
    )


def _warn_if_grown(source: IdMap, target: IdMap, left_out: int) -> None:
    if left_out and target.num_rows >= source.num_rows:
        warnings.warn(
            f"{target.label}: {left_out} ids were left out, as their partitions are full. The "
            "source is unchanged: resize into a table with a ninth more rows than ids to keep all.",
            RuntimeWarning,
            stacklevel=3,
        )


def _state_widths(table: Table) -> dict[str, int]:
    """The optimizer's values per row, by name, also on a rank that holds none of the table."""
    widths = {
        name: state.tensor.shape[1:].numel() for name, state in table.weights.states().items()
    }
    return max(table.ranks.gather(widths), key=len)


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
    target.prepare(writes=True)
    had, has = _state_widths(source), _state_widths(target)
    if had and had != has and not (not has and target.weights.can_adopt_state(source.weights)):
        raise ValueError(
            f"{owner}: the source has the optimizer state {had} (values per row), and the target "
            f"{has}. Give the target the same kind of optimizer first; unsharded, with "
            "attach_optimizer(). To leave the state behind, resize from a copy of the source."
        )


def _contents_of(table: Table) -> Contents:
    weight, states, widths = table.weight, table.weights.states(), _state_widths(table)
    tensors = [weight] + [
        states[name].tensor.to_dense().reshape(-1, width)
        if states
        else weight.new_empty((0, width)).float()
        for name, width in widths.items()
    ]
    if table.id_map is None:
        rows = torch.arange(len(table.rows), device=weight.device)
        contents = Contents(rows + table.rows.start, rows, weight, ranks=table.ranks)
    else:
        ids, rows = table.id_map.items()
        spare = [tensor[table.id_map.fallback_rows()].cpu() for tensor in tensors]
        fallback = [torch.cat(parts) for parts in zip(*table.ranks.gather(spare), strict=True)]
        pace = Pace.of_whole(table.ranks.gather(pace_of(table.id_map)))
        uses = table.id_map.uses[rows]
        contents = Contents(ids, uses, weight[rows], {}, fallback, pace, table.ranks)
    contents.states = {name: t[rows] for name, t in zip(widths, tensors[1:], strict=True)}
    contents.origin = table
    return contents


def _delivered(table: Table, contents: Contents) -> Contents:
    """The contents that belong to this rank's share of `table`."""
    columns = [contents.ids, contents.uses, contents.vectors, *contents.states.values()]
    columns = [column.to(table.weight.device) for column in columns]
    if table.ranks and contents.ranks:
        delivery = Delivery(table.ranks, table.owner_ranks(columns[0]))
        columns = [delivery.send(column) for column in columns]
    elif table.ranks:
        mine = table.owner_ranks(columns[0]) == table.ranks.rank
        columns = [column[mine] for column in columns]
    elif contents.ranks:
        parts = contents.ranks.gather([column.cpu() for column in columns])
        columns = [torch.cat(part).to(table.weight.device) for part in zip(*parts, strict=True)]
    ids, uses, vectors, *states = columns
    named = dict(zip(contents.states, states, strict=True))
    return replace(contents, ids=ids, uses=uses, vectors=vectors, states=named)


@torch.no_grad()
def put_contents(table: Table, contents: Contents) -> int:
    """Replace what `table` holds. Returns the number of ids left out, on all ranks together."""
    contents, id_map, store = _delivered(table, contents), table.id_map, table.store
    if contents.origin is not None:
        table.weights.adopt_state(contents.origin.weights)
    if id_map is None:
        rows = contents.ids - table.rows.start
    else:
        rows = refill(id_map, contents.ids, contents.uses, contents.pace)
    kept, states = rows >= 0, table.weights.states()
    for tensor, initial in states.values():
        tensor.fill_(initial) if initial else tensor.zero_()  # a sparse tensor has no fill_
    table.weights.drop_gradient()
    table.note_load()
    if table.rows:
        tensors = [table.weight, *(states[name].tensor for name in contents.states)]
        columns = [contents.vectors, *contents.states.values()]
        for index, (tensor, column) in enumerate(zip(tensors, columns, strict=True)):
            tensor = tensor.view(len(tensor), -1)
            tensor[rows[kept]] = column[kept].to(tensor)
            if id_map is not None:
                tensor[id_map.fallback_rows()] = _fallback(id_map, contents.fallback[index]).to(
                    tensor
                )
    if store is None:
        return table.ranks.sum(int((~kept).sum()))
    with (table.ranks or contents.ranks).together():
        for rest in (~kept).nonzero().view(-1).split(CHUNK_ROWS) if table.rows else ():
            ids, others = contents.ids[rest], {n: s[rest] for n, s in contents.states.items()}
            store.put_moved(Records(ids, store.stamps(ids), contents.vectors[rest], others))
        store.flush()
    return 0


def _fallback(id_map: IdMap, old: torch.Tensor) -> torch.Tensor:
    """With other partitions, each fallback row starts from the mean of the old ones."""
    if len(old) == id_map.num_partitions:
        return old[id_map.partitions.start : id_map.partitions.stop]
    return old.float().mean(dim=0)
