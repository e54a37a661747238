"""The ids in which a table differs between two versions, for an index that follows a snapshot."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...files import Folder
from ..errors import SnapshotError
from ..manifest import read_history
from ..storage import order
from ..storage.encoding import differ
from ..storage.parts import REMOVED, Entries, entries_in, merged
from .contents import Contents
from .version import Version, open_version


class _Slice(NamedTuple):
    """The ids within some positions that may have changed, with their rows before and after."""

    old: Entries
    new: Entries


def changes_since(
    folder: Folder, version: Version, name: str, since: int
) -> tuple[np.ndarray, np.ndarray]:
    """The ids that are new or have another row, and those that are gone."""
    table, base = version.table(name), version.manifest.exports[0]
    count = 1 if since == base.copy_of else since - base.version + 1
    if 0 < count <= len(table.layers):
        old, slices = table, _touched_by_deltas(table, count)
    else:
        old = _kept_table(folder, version, name, since)
        slices = _everything(old, table)
    nothing = np.empty(0, np.int64)
    written, removed = zip(
        (nothing, nothing), *(_compare(old, table, s) for s in slices), strict=True
    )
    return np.concatenate(written), np.concatenate(removed)


def _kept_table(folder: Folder, version: Version, name: str, since: int) -> Contents:
    ours, manifest = version.manifest, read_history(folder).find(since)
    if manifest is None or manifest.lineage != ours.lineage:
        if not 0 < since < ours.version:
            raise SnapshotError(f"{folder} has no version {since}; {ours.version} is being served.")
        raise SnapshotError(
            f"Version {since} is too old to compare with: {folder} has had a new base since, in "
            f"version {ours.exports[0].version}, and no longer keeps it. Start again from "
            "scan_vectors(), and export with a larger keep= to avoid that."
        )
    spec, current = manifest.tables.get(name), ours.tables[name]
    if spec is None or (spec.managed, spec.input_hash) != (current.managed, current.input_hash):
        raise SnapshotError(
            f"Version {since} is too old to compare with: it has no table '{name}' with ids of "
            "this kind. Start again from scan_vectors()."
        )
    return open_version(folder, manifest, exactly=True).table(name)


def _touched_by_deltas(table: Contents, count: int) -> Iterator[_Slice]:
    """What the exports after the first `count` hold. Of those first, it reads just these ids."""
    table.check_sizes()
    earlier, deltas = table.layers[:count], table.layers[count:]
    size = sum(len(part.ids) for delta in deltas for part in delta)
    for positions in order.slices(table.positions, size):
        new = merged(entries_in(deltas, positions))
        old = merged([part.entries_of(new) for layer in reversed(earlier) for part in layer])
        yield _Slice(old.pick(old.addresses != REMOVED), new.pick(new.addresses != REMOVED))


def _everything(old: Contents, new: Contents) -> Iterator[_Slice]:
    everywhere = max(old.positions, new.positions, key=len)
    for positions in order.slices(everywhere, max(old.num_entries, new.num_entries)):
        yield _Slice(old.entries(positions), new.entries(positions))


def _compare(old: Contents, new: Contents, entries: _Slice) -> tuple[np.ndarray, np.ndarray]:
    places, known, gone = order.match(entries.old.keys, entries.new.keys)
    written = np.ones(len(known), bool)
    if old.encoding == new.encoding:
        both, step = np.flatnonzero(known), new.encoding.chunk_rows
        for at in range(0, len(both), step):
            chunk = both[at : at + step]
            before = old.rows(entries.old.addresses[places[chunk]])
            written[chunk] = differ(new.rows(entries.new.addresses[chunk]), before)
    return entries.new.ids[written], entries.old.ids[gone]
