"""Takes over what TorchRec's own managed-collision collections have learned."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torchrec.sparse.jagged_tensor import JaggedTensor

from ..core.refill import Pace
from ..core.shards import shards_of
from ..core.state import COUNT_BITS, MAX_COUNT
from ..core.state_keys import MAPS, keys_ending_in, weight_keys
from ..store.records import Records
from .moving import Stream, TableContents, fill, hash_signature, refuse_other_hash
from .ownership import refilling
from .ranks import Ranks
from .table import Table
from .table_set import ranks_of, tables_of

_MCH_FREE, _HASH_ZCH_FREE = 2**63 - 1, -1


def convert(source: nn.Module | Mapping[str, Any], target: nn.Module) -> dict[str, int]:
    """Replace the contents of `target`'s tables with the ids and vectors that `source` has.

    `source` is a TorchRec collection of `MCHManagedCollisionModule`s or
    `HashZchManagedCollisionModule`s, a model that holds some, or the state dict of either.
    `target` is one of our embedding collections, or a model that holds some; its tables can have
    other sizes. Either can be sharded, and then every rank must call it. Optimizer state starts
    afresh. Ids that do not fit go to the target's store, if it has one. The target needs the
    source's `input_hash_func`, which is checked unless `source` is a state dict.

    Returns the number of ids left out of each table, and warns if there are any.
    """
    state = source.state_dict() if isinstance(source, nn.Module) else source
    with (ranks := ranks_of(target)).call("convert") as arguments:
        for module in source.modules() if isinstance(source, nn.Module) else ():
            if getattr(module, "_inference_dispatch_div_train_world_size", False):
                raise ValueError(
                    "With inference_dispatch_div_train_world_size, HashZch stores a part of each "
                    "id. Look the ids up in the source, and pass their vectors to write_vectors()."
                )
        arguments += (tables := tables_of(target))
        contents = {name: _read_table(state, table) for name, table in tables.items()}
        for table in tables.values():
            if isinstance(source, nn.Module):
                _refuse_other_hash(source, table)
            table.prepare(writes=True)
    groups = [ranks, *(own.ranks for own in contents.values())]  # the source alone may be sharded
    with refilling(list(tables.values()), next(filter(None, groups), ranks)):
        left_out = {name: fill(table, contents[name]) for name, table in tables.items()}
    if any(left_out.values()):
        warnings.warn(
            f"These tables had no room for this many of their weakest ids: {left_out}. The source "
            "is unchanged: convert into tables with a ninth more rows than ids to keep all.",
            RuntimeWarning,
            stacklevel=2,
        )
    return left_out


def _refuse_other_hash(source: nn.Module, table: Table) -> None:
    for collection in source.modules():
        maps = getattr(collection, "_managed_collision_modules", {})
        if table.name in maps and hasattr(module := maps[table.name], "_input_hash_func"):

            def hashed(ids: torch.Tensor, module: Any = module) -> torch.Tensor:
                feature = JaggedTensor(ids, lengths=ids.new_tensor([len(ids)]))
                return module.preprocess({"ids": feature})["ids"].values()

            is_applied = getattr(collection, "need_preprocess", True)
            signature = hash_signature(hashed, table.weight.device) if is_applied else ""
            refuse_other_hash(table, signature)


def _entry(state: Mapping[str, Any], table: Table, keys: list[str]) -> Any:
    if len(keys) > 1:
        raise ValueError(f"Table '{table.name}' is in the source twice: {keys}. Pass one of them.")
    return state[keys[0]] if keys else None


def _local(value: Any) -> tuple[torch.Tensor, int]:
    """This rank's rows of a tensor, and the first one's number."""
    shape, dtype, local, _ = shards_of(value)
    ((offsets, rows),) = local.items() or [((0,), torch.empty(0, *shape[1:], dtype=dtype))]
    return rows, sum(offsets[:1])


def _read_table(state: Mapping[str, Any], table: Table) -> TableContents:
    name, dim = table.name, table.config.embedding_dim

    def of_map(key: str) -> torch.Tensor | None:
        value = _entry(state, table, keys_ending_in(state, f"{MAPS}.{name}.{key}"))
        return None if value is None else _local(value)[0]

    whole = _entry(state, table, weight_keys(state, name))
    if whole is None or whole.size()[1] != dim:
        raise ValueError(f"Table '{name}': the source has no table of this name and width {dim}.")
    weight, first_row = _local(whole)
    ranks = Ranks(getattr(whole, "_process_group", None), weight.device)
    rows = torch.arange(len(weight), device=weight.device)
    if table.id_map is None:
        if whole.size()[0] != table.config.num_embeddings:
            raise ValueError(f"Table '{name}' is not managed, so it must keep its size.")
        return TableContents(_stream(rows + first_row, rows, weight, rows), ranks)

    counts, stamps, step = torch.ones_like(rows), torch.zeros_like(rows), 0
    fallback = torch.zeros(1, dim, device="cpu")
    ids, mapping = of_map("_mch_sorted_raw_ids"), of_map("_mch_remapped_ids_mapping")
    if ids is not None and mapping is not None:
        used, rows = ids != _MCH_FREE, mapping - first_row
        counts = saved if (saved := of_map("_mch_counts")) is not None else counts
        stamps = saved if (saved := of_map("_mch_last_access_iter")) is not None else stamps
        step = int(saved) if (saved := of_map("_current_iter_tensor")) is not None else 0
        if not ranks:  # MCH's unknown ids read the last row; sharded, each rank has its own
            fallback = weight[-1:].cpu()
    elif (ids := of_map("_hash_zch_identities")) is not None:
        ids = ids.view(-1).long()
        used = ids != _HASH_ZCH_FREE
    else:
        raise ValueError(
            f"Table '{name}': the source has no MCH or HashZch map for it. To take over our own "
            "modules' state, use load_state_dict() or mc_modules.resize()."
        )
    if len(ids[used].unique()) < int(used.sum()):
        raise ValueError(
            f"Table '{name}': an id has several rows in the source, so these are not raw ids. "
            "Look the ids up in the source, and pass their vectors to write_vectors()."
        )
    uses = stamps.clamp(0, step) << COUNT_BITS | counts.clamp(1, MAX_COUNT)
    # Two steps on, so that no row starts out held.
    pace = Pace(step + 2, 0.0)
    nobody = torch.zeros(1, dtype=torch.int64, device="cpu")
    stream = _stream(ids[used], uses[used], weight, rows[used])
    return TableContents(stream, ranks, pace, lambda: Records(nobody, nobody, fallback, {}))


def _stream(
    ids: torch.Tensor, uses: torch.Tensor, weight: torch.Tensor, rows: torch.Tensor
) -> Stream:
    """Each of `ids`, with the vector in its one of `rows`."""

    def records(size: int) -> Iterator[Records]:
        parts = zip(ids.split(size), uses.split(size), rows.split(size), strict=True)
        return (Records(ids, uses, weight[rows], {}) for ids, uses, rows in parts)

    return Stream(records, scores=lambda size: map(Records.bare, ids.split(size), uses.split(size)))
