"""Streams trained rows into a table, by id, for `resize`, `convert`, `adopt` and a load.

The source is read twice. First its ids and scores go to their owners, who pick the best. Then its
values follow, a few megabytes at a time. Sharded, every rank makes the same calls.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch

from ..core.backends import backend_for
from ..core.refill import Pace, Refill, pace_of
from ..store.records import Records
from .ranks import Delivery, Ranks
from .starting import draw_sample, start_tables
from .table import Columns, Table
from .weights import fill_rows, scatter_rows

_CHUNK_BYTES = 8 << 20
_SCORE_BYTES = 64  # of an id and its `uses`, with what sorting them takes

# Given a number of rows, yields chunks of at most that many. It can be called again.
Chunks = Callable[[int], Iterator[Records]]


@dataclass
class Stream:
    """Some rows of a source. For a table that is not managed, ids are row numbers."""

    records: Chunks
    widths: Mapping[str, int] = field(default_factory=dict)  # of their optimizer state
    scores: Chunks | None = None  # a cheaper `records`, for when only ids and uses matter
    is_collective: bool = False  # if so, all ranks take each chunk together, and fail together


@dataclass
class TableContents:
    """What a table is to hold. All but the streams are the same on every rank."""

    resident: Stream
    ranks: Ranks = field(default_factory=Ranks)  # if none, a rank's streams have all that it needs
    pace: Pace = field(default_factory=Pace)
    # A row for each partition, or for all. Every rank asks for it, after reading `resident`.
    fallback: Callable[[], Records] | None = None
    stored: Stream | None = None  # other ids, which only get the rows that are left over
    ranking: int | None = None  # by which the best are chosen, if not by the table's eviction


def source_of(table: Table, with_store: bool = True) -> TableContents:
    """What a live table holds in its rows, and maybe in its store. Every rank calls it."""
    id_map, ranks = table.id_map, table.ranks
    scores = partial(table.scan, columns=Columns.NONE, in_store=False)
    resident = Stream(partial(table.scan, in_store=False), state_widths(table), scores)
    if id_map is None:
        return TableContents(resident, ranks)

    def fallback() -> Records:
        own = table.read(id_map.fallback_rows()).cpu() if table.rows else None
        return Records.joined([part for part in ranks.gather(own) if part is not None])

    stored = None
    if with_store and (store := table.store) is not None:
        named = ranks.gather(store.header.states if table.rows and store.header else None)
        stored = Stream(partial(table.scan, in_rows=False), next(filter(None, named), {}))
    pace = Pace.of_whole(ranks.gather(pace_of(id_map.clock)))
    return TableContents(resident, ranks, pace, fallback, stored)


def state_widths(table: Table) -> dict[str, int]:
    """The optimizer's values per row, by name, also on a rank that holds none of the table."""
    return max(table.ranks.gather(table.weights.widths_now()), key=len)


def hash_signature(hashed: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> str:
    """Equal for functions that do the same to a sample of ids, and "" for one that does nothing."""
    generator, digest = torch.Generator().manual_seed(0), hashlib.blake2b(digest_size=8)
    drawn = torch.randint(2**63 - 1, (1024,), generator=generator, device="cpu")
    changes = False
    for sample in (
        torch.arange(64, device="cpu"),
        drawn >> torch.arange(1024, device="cpu") % 63,
        ~drawn,
    ):
        try:
            result = hashed(sample.to(device, copy=True)).cpu().long()
        except (IndexError, ValueError, RuntimeError, AssertionError):  # it takes only some ids
            result = sample[:0]
        changes |= not torch.equal(result, sample)
        digest.update(result.numpy().tobytes())
    return digest.hexdigest() if changes else ""


def refuse_other_hash(table: Table, signature: str) -> None:
    """A map holds ids after its `input_hash_func`, so it finds them under no other."""
    if table.id_map is not None and hash_signature(table.hashed, table.id_map.device) != signature:
        raise ValueError(
            f"Table '{table.name}': the source and the target differ in their input_hash_func or "
            "input_hash_size, so no id would find its row. Give the target the source's."
        )


@torch.no_grad()
def fill(table: Table, source: TableContents) -> int:
    """Replace what `table` holds, within `refilling`. Returns how many ids all ranks left out."""
    if table.id_map is None:
        _reset_weights(table)
        return write(table, source.ranks, source.resident)
    start_tables([table])
    refill = Refill(table.id_map, source.pace, source.ranking)
    _offer(table, source.ranks, source.resident, refill)
    refill.empty()
    refill.place()
    if source.stored is not None and table.store is None and table.has_all_weights():
        _offer(table, source.ranks, source.stored, refill)
        refill.place()
    return follow(table, source)


@torch.no_grad()
def top_up(table: Table, source: TableContents) -> int:
    """Give a table's free rows to the best of the `resident` ids that have none, and write all.

    The table's other ids keep their vectors. Returns the number left out.
    """
    id_map = table.managed_map
    refill = Refill(
        id_map, Pace.of_whole(table.ranks.gather(pace_of(id_map.clock))), source.ranking
    )
    _offer(table, source.ranks, source.resident, refill, has_ids=True)
    refill.place(partial(_move_rows, table))
    refill.announce()
    table.note_load()
    return write(table, source.ranks, source.resident)


def take_stored(table: Table, stored: Stream) -> int:
    """`top_up`, with the ids that another table had only in its store."""
    if not table.has_all_weights():  # the others would have nothing for these ids
        return write(table, Ranks(), stored)
    return top_up(table, TableContents(stored))


def _move_rows(table: Table, old: torch.Tensor, new: torch.Tensor) -> None:
    by_address = {own.weights.address: own for own in table.shared_tables() if own.has_weights}
    for own in by_address.values():
        _write_rows(own, new, own.read(old))


@torch.no_grad()
def follow(table: Table, source: TableContents) -> int:
    """`fill`, for a table whose map has just been filled from the same ids."""
    _reset_weights(table)
    left_out = write(table, source.ranks, source.resident)
    fallback = source.fallback and source.fallback()
    if fallback and table.rows:
        _write_fallback(table, fallback)
    if source.stored is not None:
        left_out += write(table, source.ranks, source.stored)
    if not source.pace.step:  # or what training left in free rows would pass for an initialisation
        draw_sample(table, only_free=True)
    return left_out


def _reset_weights(table: Table) -> None:
    for state in table.weights.states().values():
        state.restart()
    table.weights.drop_gradient()
    table.note_load()


def _offer(
    table: Table, ranks: Ranks, stream: Stream, refill: Refill, has_ids: bool = False
) -> None:
    def take(own: Records) -> None:
        if has_ids:
            rows = table.managed_map.find(own.ids.to(table.weight.device))
            own = own.pick((rows < 0).to(own.ids.device))
        refill.offer(own.ids, own.uses)

    size = _chunk_rows(ranks, _SCORE_BYTES if stream.scores else _row_bytes(table, stream))
    chunks = (Records.bare(c.ids, c.uses) for c in (stream.scores or stream.records)(size))
    nothing = Records.bare(*torch.empty((2, 0), dtype=torch.int64, device="cpu"))
    _deliver(table, ranks, chunks, nothing, take, stream.is_collective)


def write(table: Table, ranks: Ranks, stream: Stream) -> int:
    """Give the values to their rows, or else to the store. Returns how many got neither."""
    left_out = 0

    def take(own: Records) -> None:
        nonlocal left_out
        ids = own.ids.to(table.weight.device)
        rows = ids - table.rows.start if table.id_map is None else table.id_map.find(ids)
        kept = (rows >= 0).to(own.ids.device)
        if not kept.all():
            if table.store is None:
                left_out += int((~kept).sum())
            else:
                table.store.put_moved(own.pick(~kept))
            own, rows = own.pick(kept), rows[rows >= 0]
        _write_rows(table, rows, own)

    wide = torch.promote_types(table.weight.dtype, torch.float32)
    nobody = torch.empty(0, dtype=torch.int64, device="cpu")
    nothing = Records(
        nobody,
        nobody,
        table.weight[:0].cpu(),
        {n: torch.empty((0, w), dtype=wide, device="cpu") for n, w in stream.widths.items()},
    )
    chunks = stream.records(_chunk_rows(ranks, _row_bytes(table, stream)))
    _deliver(table, ranks, chunks, nothing, take, stream.is_collective)
    return table.ranks.sum(left_out)


def _write_rows(table: Table, rows: torch.Tensor, records: Records) -> None:
    table.weight[rows] = records.vectors.to(table.weight)
    table.weights.copy_to_states(rows)
    for name, (tensor, initial) in table.weights.states().items():
        values = records.states.get(name)
        is_given = values is not None and values.shape[1] == tensor.shape[1:].numel()
        if tensor.is_sparse or not (is_given or isinstance(initial, torch.Tensor)):
            fill_rows(tensor, rows, 0.0 if is_given else float(initial))
        if values is not None and is_given:
            own = values.expand(len(rows), -1).contiguous()
            scatter_rows(backend_for("auto", rows.device), tensor, rows, own)


def _write_fallback(table: Table, old: Records) -> None:
    """With other partitions, each fallback row starts from the mean of the old ones."""
    id_map = table.managed_map
    id_map.initial_weights = int(old.ids[0]) or id_map.initial_weights
    if len(old.ids) == id_map.num_partitions:
        own = old.pick(torch.tensor(id_map.partitions, device="cpu"))
    else:
        means = {name: state.float().mean(0, keepdim=True) for name, state in old.states.items()}
        own = old._replace(vectors=old.vectors.float().mean(0, keepdim=True), states=means)
    _write_rows(table, id_map.fallback_rows(), own)


def _row_bytes(table: Table, stream: Stream) -> int:
    return _SCORE_BYTES + 4 * (table.config.embedding_dim + sum(stream.widths.values()))


def _chunk_rows(ranks: Ranks, row_bytes: int) -> int:
    """All ranks may send their chunks to one."""
    return max(_CHUNK_BYTES // row_bytes // ranks.size, 64)


def _deliver(
    table: Table,
    ranks: Ranks,
    chunks: Iterator[Records],
    nothing: Records,
    take: Callable[[Records], None],
    is_collective: bool,
) -> None:
    """Have each rank `take` the rows that are its own in `table`, of the `chunks` of `ranks`.

    `nothing` is an empty chunk with the dtypes that are sent. A failure raises on every rank.
    """
    if not ranks:
        with table.ranks.together(slow=True):
            for chunk in chunks if table.rows else ():
                if table.ranks:
                    chunk = chunk.pick(table.owner_ranks(chunk.ids) == table.ranks.rank)
                if len(chunk.ids):
                    take(chunk)
        return
    while True:
        with nullcontext() if is_collective else ranks.together(slow=True):
            following = next(chunks, None)
        if not ranks.sum(int(following is not None)):
            return
        own = _exchanged(table, ranks, following or nothing, nothing)
        with ranks.together(slow=True):
            if len(own.ids):
                take(own)


def _exchanged(table: Table, ranks: Ranks, chunk: Records, like: Records) -> Records:
    if table.ranks:
        destinations = table.owner_ranks(chunk.ids)
    else:  # each rank has a whole table
        places = torch.arange(len(chunk.ids) * ranks.size, device=chunk.ids.device)
        chunk, destinations = chunk.pick(places // ranks.size), places % ranks.size
    delivery = Delivery(ranks, destinations.to(ranks.device))

    def sent(column: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
        return delivery.send(column.to(ranks.device, model.dtype))

    ids, uses = sent(chunk.ids, like.ids), sent(chunk.uses, like.uses)
    if not like.vectors.shape[1]:
        return Records.bare(ids, uses)
    states = {name: sent(chunk.states[name], model) for name, model in like.states.items()}
    return Records(ids, uses, sent(chunk.vectors, like.vectors), states)
