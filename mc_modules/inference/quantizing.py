"""Follows TorchRec's quantization, which knows its own collections only, and by their exact type.

It marks each module with a `qconfig`, swaps each collection for a quantized one, and takes the
marks off again. So each of our collections holds one of TorchRec's. When its own mark is taken off,
it looks at what became of that one, and has the same done to one that holds all of its ids.
"""

import sys
import traceback
from collections.abc import Collection

import torch
from torch import nn

from ..core.hashing import id_hash
from ..tables.ownership import reading_whole
from ..tables.ranks import Ranks
from ..tables.table import Columns, Table
from ..tables.table_set import TableSet
from .collections import ReadOnlyTables
from .id_index import IdIndex, TableIds
from .scriptable import Conversion, ScriptableTables, in_float

_SCANNED_ROWS = 1 << 16
_PRUNING = "__emb_name_to_num_rows_post_pruning"  # it would cut off rows that ids read


def conversion_of(original: nn.Module, swapped: nn.Module) -> Conversion:
    """What has made `swapped` of `original`, to do to another collection."""
    options = {
        name: value
        for name, value in vars(original).items()
        if name == "qconfig" or (name.startswith("__") and name != _PRUNING)
    }

    def convert(collection: nn.Module) -> nn.Module:
        vars(collection).update(options)
        return type(swapped).from_float(collection)  # type: ignore[attr-defined]

    return in_float if swapped is original else convert


def keep_from_pytorch(collection: nn.Module, holders: Collection[nn.Module]) -> None:
    """Unmark the `holders` of a collection's tables, which PyTorch would swap or observe."""
    observers = [qconfig.weight() for own in holders if (qconfig := vars(own).get("qconfig"))]
    for holder in holders:
        vars(holder)["qconfig"] = None
    schemes = [getattr(observer, "qscheme", None) for observer in observers]
    if torch.per_channel_affine_float_qparams in schemes:  # which is meant for such tables
        unmark(collection)
        raise TypeError(
            f"torch.ao.quantization cannot quantize the tables of a {type(collection).__name__}. "
            "Use TorchRec's quantize_inference_model or quantize_embeddings."
        )


def unmark(root: nn.Module) -> None:
    """After a failure, since a mark that stays outranks those of the next try."""
    for module in root.modules():
        vars(module).pop("qconfig", None)


def is_preparing_inference() -> bool:
    """Whether `quantize_embeddings` is running. By default it leaves sequence tables in float."""
    return any(
        frame.f_globals.get("__name__") == "torchrec.inference.modules"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def become(module: nn.Module, other: nn.Module) -> None:
    """Turn `module` into `other` for all who hold it. It keeps its hooks and its mode."""
    kept = {name: vars(module)[name] for name in vars(nn.Module()) if "hook" in name}
    kept["training"] = module.training
    module.__class__ = type(other)
    vars(module).clear()
    vars(module).update(vars(other) | kept)


@torch.no_grad()
def tables_from(tables: TableSet, returns_pair: bool, convert: Conversion) -> ScriptableTables:
    """A copy of an unsharded collection as it is in evaluation, with its stored rows."""
    own = list(tables.tables.values())
    for table in own:
        if table.is_meta:
            raise ValueError(f"Table '{table.name}' is on the meta device. Load it, then quantize.")
        table.prepare(writes=False)
    with reading_whole(own, Ranks()):
        ids, vectors = zip(*map(_contents_of, own), strict=True)
    names = list(tables.tables)
    index = IdIndex(ids, [names.index(lookup.table) for lookup in tables.outline.lookups])
    like = ReadOnlyTables([table.config for table in own], tables.outline, returns_pair)
    return ScriptableTables(like, index.to(vectors[0].device), vectors, convert)


def _contents_of(table: Table) -> tuple[TableIds, torch.Tensor]:
    hashes, vectors = [torch.empty(0, dtype=torch.int64, device="cpu")], []
    if (mapping := table.mapping) is None:
        return TableIds(hashes[0], len(table.weight), 0), table.weight.float()
    for chunk in table.scan(_SCANNED_ROWS, Columns.VECTORS):
        hashes.append(id_hash(chunk.ids).cpu())
        vectors.append(chunk.vectors.to(table.weight.device, torch.float32))
    vectors.append(table.weight[mapping.id_map.fallback_rows()].float())
    own, function = torch.cat(hashes), (mapping.input_hash_func, mapping.input_size)
    return TableIds(own, len(own), mapping.id_map.num_partitions, *function), torch.cat(vectors)
