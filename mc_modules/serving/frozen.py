"""One version of a collection's tables in buffers, looked up with PyTorch's own ops."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import nn
from torch.nn.functional import embedding
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ..batch.features import Batch, bag_offsets, pick, picked, sum_bags
from ..batch.outputs import assemble
from ..batch.select import select
from ..core.memory import upload
from ..inference.collections import Output, ReadOnlyTables
from ..inference.id_index import IdIndex, TableIds
from ..inference.quantizing import become, conversion_of
from ..inference.scriptable import ScriptableTables
from ..legacy.names import old_names_of
from . import order
from .mapped_table import MappedTable


class TableCopy(NamedTuple):
    ids: TableIds
    rows: torch.Tensor  # in the stored dtype
    terms: torch.Tensor | None  # float32[rows, 2]: an int8 row's scale and offset


def copy_table(table: MappedTable) -> TableCopy:
    spec, encoding, chunks = table.spec, table.encoding, list(table.chunks())
    ids = np.concatenate([order.NO_IDS, *(chunk.ids for chunk in chunks)])
    rows, terms = np.concatenate([*(chunk.rows for chunk in chunks), table.fallback_rows()]), None
    del chunks
    if encoding.dtype == "int8":
        terms = torch.from_numpy(rows[:, spec.dim :].copy().view("<f4"))
        rows = rows[:, : spec.dim].copy()
    hashes = order.sort_keys(ids if spec.managed else ids[:0], True).view(np.int64)
    function = (table.input_hash_func, spec.input_hash.size) if spec.input_hash else ()
    own = TableIds(torch.from_numpy(hashes), len(ids), spec.num_partitions, *function)
    return TableCopy(own, torch.from_numpy(rows.view(encoding.element)), terms)


class FrozenTables(ReadOnlyTables):
    """The tables of one width share a buffer, so the number of ops follows the number of widths."""

    first_rows: torch.Tensor  # where each lookup's table starts in its buffer
    _decoy: nn.Module  # as it was before quantization

    def __init__(self, like: ReadOnlyTables, copies: Sequence[TableCopy]) -> None:
        super().__init__(like.configs, like.outline, like.returns_pair)
        names = [config.name for config in self.configs]
        table_of = [names.index(lookup.table) for lookup in self.outline.lookups]
        self.ids = IdIndex([own.ids for own in copies], table_of)
        dims = [own.rows.shape[1] for own in copies]
        self._positions = {d: [i for i, t in enumerate(table_of) if dims[t] == d] for d in dims}
        self._spans, heights = [], dict.fromkeys(dims, 0)
        for dim, own in zip(dims, copies, strict=True):
            self._spans.append((heights[dim], heights[dim] + len(own.rows)))
            heights[dim] += len(own.rows)
        for dim in heights:
            _, rows, terms = zip(*(own for own in copies if own.rows.shape[1] == dim), strict=True)
            self.register_buffer(f"rows_{dim}", torch.cat(rows))
            self.register_buffer(f"terms_{dim}", None if terms[0] is None else torch.cat(terms))
        firsts = [self._spans[table][0] for table in table_of]
        self.register_buffer("first_rows", self.ids.pilots.new_tensor(firsts))
        self._add_decoy()
        self.to(copies[0].rows.device)

    def forward(self, features: KeyedJaggedTensor) -> Output:
        if isinstance(features, torch.fx.Proxy):  # a leaf, which TorchScript can replace
            tracer = cast(torch.fx.Tracer, features.tracer)
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (features,), {})
        batch = select(features, self.outline)
        sizes = _sizes_of(batch)
        rows = self.ids(batch.ids, sizes)
        rows = rows + self.first_rows.repeat_interleave(sizes, output_size=rows.shape[0])
        by_lookup: dict[int, torch.Tensor] = {}
        for dim, positions in self._positions.items():
            vectors, counts = self._decoded(dim, pick(rows, batch.sizes, positions)), batch.sizes
            if self.outline.pooled:  # with the trained collection's op, so that sums are equal
                offsets = bag_offsets(pick(batch.lengths, counts := batch.bags, positions))
                scales = (
                    None if batch.scales is None else pick(batch.scales, batch.sizes, positions)
                )
                places = torch.arange(vectors.shape[0], device=vectors.device)
                vectors = sum_bags(vectors, places, offsets, scales)
            by_lookup.update(zip(positions, vectors.split(picked(counts, positions)), strict=True))
        return assemble(self.outline, batch, [by_lookup[at] for at in range(len(by_lookup))])

    def scriptable(self) -> ReadOnlyTables:
        return ScriptableTables(self, self.ids, self._vectors())

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """Only quantization sees the decoy. A planner would try to shard it."""
        children = super().named_children()
        return (own for own in children if own[0] != "decoy" or "qconfig" in vars(self))

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "qconfig" and (swapped := self.decoy) is not (decoy := self._decoy):
            self._add_decoy()
            convert = conversion_of(decoy, swapped)
            become(self, ScriptableTables(self, self.ids, self._vectors(), convert))

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__() | {"_modules": {"ids": self.ids}}
        del state["_decoy"]
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._add_decoy()

    def _add_decoy(self) -> None:
        """A collection with no tables, which shows what quantization would do to these."""
        kind = EmbeddingBagCollection if self.outline.pooled else EmbeddingCollection
        self.decoy = vars(self)["_decoy"] = kind([], device=torch.device("cpu"))

    def _decoded(self, dim: int, rows: torch.Tensor) -> torch.Tensor:
        vectors = embedding(rows, getattr(self, f"rows_{dim}")).float()
        if (terms := getattr(self, f"terms_{dim}")) is None:
            return vectors
        terms = embedding(rows, terms)
        return vectors * terms[:, :1] + terms[:, 1:]

    def _vectors(self) -> list[torch.Tensor]:
        return [
            self._decoded(config.embedding_dim, torch.arange(*span, device=self.ids.pilots.device))
            for config, span in zip(self.configs, self._spans, strict=True)
        ]


def _sizes_of(batch: Batch) -> torch.Tensor:
    """`batch.sizes` on the device."""
    if torch.compiler.is_compiling():
        return torch.stack([own.sum() for own in batch.lengths.split(batch.bags)])
    return upload(batch.sizes, batch.ids.device)


__getattr__ = old_names_of(__name__)
