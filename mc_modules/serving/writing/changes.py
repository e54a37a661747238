"""What a rank writes of a table: all of it, or what differs from the published version.

Rows are compared by their stored bytes. Stamps would miss what changes a row without using it:
momentum, weight decay, an optimizer step after the export, a loaded checkpoint, a direct write.
"""

from collections.abc import Iterator

import numpy as np

from ..manifest import TableSpec
from ..reading.contents import Contents
from ..storage import order
from ..storage.encoding import Encoding, differ
from ..storage.parts import Entries
from .shares import NO_IDS, Chunk, Share
from .sources import Held, Source


class Changes:
    """`num_ids` counts the rank's ids, changed or not, as `share()` is written."""

    def __init__(
        self, name: str, spec: TableSpec, encoding: Encoding, source: Source, old: Contents | None
    ) -> None:
        self._name, self._spec, self._encoding = name, spec, encoding
        self._source, self._old = source, old
        self.num_ids = 0

    def share(self) -> Share:
        source, old = self._source, self._old
        partitions, rows = np.array(source.partitions, np.int64), source.fallback_rows()
        if old is not None and old.spec.num_partitions == self._spec.num_partitions:
            changed = differ(rows, old.fallback_rows()[partitions])
            partitions, rows = partitions[changed], rows[changed]
        outline = self._name, self._spec, self._encoding, source.positions
        return Share(*outline, self._chunks(), partitions, rows)

    def _chunks(self) -> Iterator[Chunk]:
        source, old, step = self._source, self._old, self._encoding.chunk_rows
        published = old.num_entries * len(source.positions) // len(old.positions) if old else 0
        for positions, held in source.slices(published):
            self.num_ids += len(held.ids)
            if old is not None:
                yield from self._differences(held, old, old.entries(positions))
                continue
            for at in range(0, len(held.ids), step):
                yield Chunk(held.ids[at : at + step], source.encoded(held.rows[at : at + step]))

    def _differences(self, held: Held, old: Contents, entries: Entries) -> Iterator[Chunk]:
        places, known, gone = order.match(entries.keys, held.keys)
        yield Chunk(NO_IDS, np.empty((0, self._encoding.row_bytes), np.uint8), entries.ids[gone])
        for at in range(0, len(held.ids), self._encoding.chunk_rows):
            chunk = slice(at, at + self._encoding.chunk_rows)
            rows, kept = self._source.encoded(held.rows[chunk]), known[chunk]
            changed = ~kept
            before = old.rows(entries.addresses[places[chunk][kept]])
            changed[kept] = differ(rows if kept.all() else rows[kept], before)
            yield Chunk(held.ids[chunk][changed], rows[changed])
