"""The stores' part in `resize` and `convert`. Sharded, every rank makes the same calls."""

from collections.abc import Iterator

import torch

from ..store.records import Records
from ..store.table_store import TableStore
from .ranks import Ranks
from .table import Table

CHUNK_ROWS = 1 << 15


def prepare_target(target: Table, source: Table | None = None) -> None:
    """Flush the source's store, and refuse one that does not fit the target, before any move."""
    theirs, ours = None if source is None else source.store, target.store
    if theirs is not None or ours is not None:
        with (target.ranks or (source or target).ranks).together():
            if theirs is not None:
                theirs.flush()
            if ours is not None and target.rows:
                ours.prepare_to_write()


def lacks_rows_of(target: Table, source: Table) -> bool:
    """Whether the source has a store that the target does not share."""
    theirs, ours = source.store, target.store
    return theirs is not None and (ours is None or ours.channel is not theirs.channel)


def _chunks(store: TableStore) -> Iterator[Records]:
    """This rank's stored rows, but for those that the table has a newer row of."""
    id_map = store.id_map
    for records in store.records(CHUNK_ROWS):
        yield records.pick((id_map.find(records.ids.to(id_map.device)) < 0).cpu())


def chunks_on_all_ranks(store: TableStore, ranks: Ranks) -> Iterator[Records]:
    """This rank's rows that are in the store only. Empty chunks make all ranks yield alike."""
    chunks = _chunks(store)
    while True:
        with ranks.together():
            chunk = next(chunks, None)
        empty = None if chunk is None else chunk.pick(torch.zeros(0, dtype=torch.int64))
        outlines = [theirs for theirs in ranks.gather(empty) if theirs is not None]
        if not outlines:
            return
        yield outlines[0] if chunk is None else chunk


def outside_of(store: TableStore, ranks: Ranks, most: int) -> tuple[Records, int]:
    """The `most` lowest of this rank's ids that are in the store only, and how many more it has."""
    parts: list[Records] = []
    total = 0
    with ranks.together():
        for chunk in _chunks(store):
            parts.append(chunk)
            total += len(chunk.ids)
            if sum(len(part.ids) for part in parts) > 2 * most:
                parts = [_lowest(parts, most)]
    kept = _lowest(parts, most) if parts else store.decode({})
    return kept, total - len(kept.ids)


def _lowest(parts: list[Records], count: int) -> Records:
    ids, stamps, vectors, states = zip(*parts, strict=True)
    joined = {name: torch.cat([state[name] for state in states]) for name in states[0]}
    whole = Records(torch.cat(ids), torch.cat(stamps), torch.cat(vectors), joined)
    return whole.pick(whole.ids.argsort()[:count])
