"""Turns the tables of a frozen module in a pickle of version 1 or 2 into today's."""

from typing import Any

from ..batch.features import Outline
from ..inference.collections import ReadOnlyTables
from ..inference.id_index import TableIds
from ..inference.quantizing import become
from ..serving.frozen import FrozenTables, TableCopy


class TableByTable(ReadOnlyTables):
    """Each table had buffers of its own, and keys that were hashes with the sign flipped."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        spec, configs = state["spec"], state["configs"]
        outline = Outline.of(configs, spec.pooled, spec.is_weighted, spec.need_indices)
        super().__init__(configs, outline, spec.returns_pair)
        become(
            self, FrozenTables(self, [_copy(vars(own)) for own in state["_modules"]["by_number"]])
        )


def _copy(table: dict[str, Any]) -> TableCopy:
    spec, buffers = table["_spec"], table["_buffers"]
    function = table["_function"], spec.input_hash.size if spec.input_hash else 0
    hashes = buffers["keys"][:-1].cpu() ^ -(2**63)
    ids = TableIds(hashes, table["_count"], spec.num_partitions, *function)
    return TableCopy(ids, buffers["rows"], buffers["terms"])
