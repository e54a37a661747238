"""Reads when a map's ids were last used, and takes ids out of it, in PyTorch's ops on any device.

All of it acts within an id's partition, so the result is the same however a map is sharded.
"""

from collections.abc import Iterator

import torch

from .buffers import MapBuffers
from .checks import whole_number
from .hashing import GOLDEN, fingerprint_of, first_draw_of, id_hash, partition_of_hash
from .jobs import RowReset
from .layout import local_starts
from .state import COUNT_BITS, HISTORY_WAYS, MAX_COUNT, OCCUPIED

# Rows or ids that are handled at once. It bounds the temporary memory to some tens of megabytes.
CHUNK = 1 << 16


def digest_of(id_map: MapBuffers, partitions: range) -> int:
    """Of the ids and uses in some of a map's `partitions`. Modulo 2^64, those of parts add up."""
    if not partitions:
        return 0
    rows, first = id_map.layout.rows(partitions), id_map.partitions.start
    span = slice(rows.start - id_map.rows.start, rows.stop - id_map.rows.start)
    spare = id_map.fallback_rows()[partitions.start - first : partitions.stop - first]
    whole, unused = (digest_from(id_map.ids[own], id_map.uses[own]) for own in (span, spare))
    return (whole - unused) % 2**64


def digest_from(ids: torch.Tensor, uses: torch.Tensor) -> int:
    """That of some rows. A free row has zeros."""
    return int(ids.sum()) * GOLDEN + int(uses.sum())


def uses_of(id_map: MapBuffers, ids: torch.Tensor) -> torch.Tensor:
    """The `uses` of each id that has a row, and 0 for the others."""
    rows = id_map.find(ids)
    return id_map.uses[rows].masked_fill_(rows < 0, 0) if id_map.partitions else rows + 1


def counts_and_steps(uses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The two parts of `uses`: how often each id was seen, and the step of its last use."""
    return uses & MAX_COUNT, uses >> COUNT_BITS


def newest_expired(before: int, steps: int, owner: str) -> int:
    """The greatest `uses` of an id that was last used before a step; -1 if none can have been."""
    step = whole_number(f"{owner}: the step `before`", before, -(2**63), 2**63 - 1)
    if step > steps + 1:
        raise ValueError(
            f"{owner}: before={step} lies after the next step, which is {steps + 1}. It takes a "
            "step and not a time: note steps() + 1 at the moment from which ids are to stay."
        )
    return (max(step, 0) << COUNT_BITS) - 1


def owned_rows(id_map: MapBuffers, chunk: int, newest: int | None = None) -> Iterator[torch.Tensor]:
    """The rows that have an id, at most `chunk` at a time; or those with `uses` up to `newest`."""
    tags, uses = id_map.tags, id_map.uses
    for start in range(0, len(tags), chunk):
        wanted = tags[start : start + chunk].bool()
        if newest is not None:
            wanted &= uses[start : start + chunk] <= newest
        if len(rows := wanted.nonzero().view(-1)):
            yield rows.add_(start)


def distinct_rows(rows: torch.Tensor) -> torch.Tensor:
    """Each of the rows that `find` gave, once."""
    return rows[rows >= 0].unique()


def free_rows(id_map: MapBuffers, rows: torch.Tensor) -> None:
    """Make distinct `rows` that have an id as if they had never had one."""
    if not len(rows):
        return
    state, kernels = id_map.state(), id_map.kernels(rows)
    partitions = torch.searchsorted(state.starts[1:], rows, right=True)
    occupied = state.clock[:, OCCUPIED] - partitions.bincount(minlength=len(state.clock))

    def write() -> None:
        kernels.reset_rows([RowReset(own, rows, 0) for own in (state.tags, state.ids, state.uses)])
        state.clock[:, OCCUPIED] = occupied

    try:
        write()
    except BaseException:  # an interrupt must not leave the tags and the occupancy at odds
        write()
        raise


def forget_counts(id_map: MapBuffers, ids: torch.Tensor) -> None:
    """Clear what the history remembers of `ids`, which belong to this map's partitions."""
    starts = local_starts(id_map.layout, id_map.partitions, id_map.device)
    width = min(HISTORY_WAYS, len(id_map.history))
    for part in ids.split(CHUNK) if len(ids) else ():
        hashes = id_hash(part)
        partitions = partition_of_hash(hashes, id_map.num_partitions) - id_map.partitions.start
        start, end = starts[partitions], starts[partitions + 1]
        first = start + ((first_draw_of(hashes) * (end - start) >> 32) & -HISTORY_WAYS)
        first = first.clamp_(max=end - width).clamp_(min=0)
        sets = id_map.history.unfold(0, width, 1).index_select(0, first)
        owners, ways = (sets >> 8 == fingerprint_of(hashes).int()[:, None]).nonzero().unbind(1)
        places = first[owners] + ways
        id_map.history[places[places >= start[owners]]] = 0  # a partition can be under a set's size
