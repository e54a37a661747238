"""What a manifest says of a model's tables and collections, and whether a delta can follow it."""

from dataclasses import fields, replace

from torch import nn

from ...tables.table import Table
from ...tables.table_set import named_tables
from ..errors import SnapshotError
from ..input_hash import sample_ids
from ..manifest import MAX_UNMANAGED_ROWS, CollectionSpec, InputHash, Manifest, TableSpec


def outline_of(model: nn.Module) -> tuple[dict[str, TableSpec], list[CollectionSpec]]:
    """The specs of a model's tables and collections, which do not depend on its sharding."""
    from ...interface import ManagedEmbeddings  # imports TorchRec, which a model has loaded

    tables, collections, named = dict[str, TableSpec](), [], named_tables(model)
    for module in model.modules():
        if isinstance(module, ManagedEmbeddings):
            own, outline = named[module.table_set], module.table_set.outline
            kind = outline.pooled, bool(outline.is_weighted), bool(outline.need_indices)
            collections.append(CollectionSpec(list(own), *kind, module.returns_pair))
            tables |= {name: _table_spec(table, outline.pooled) for name, table in own.items()}
    if not tables:
        raise ValueError(f"{type(model).__name__} has been traced. Export the model itself.")
    return tables, collections


def _table_spec(table: Table, pooled: bool) -> TableSpec:
    name, config, id_map, input_hash = table.name, table.config, table.id_map, None
    if table.is_meta:
        raise ValueError(
            f"Table '{name}' is on the meta device. Shard it or call to_empty() first."
        )
    if id_map is None and config.num_embeddings > MAX_UNMANAGED_ROWS:
        raise ValueError(f"Table '{name}' is not managed and has over 2^32 rows. Manage it.")
    if table.mapping is not None and table.mapping.input_hash is not None:
        size = int(table.mapping.input_size)
        samples = table.hashed(sample_ids(size).to(table.weight.device))
        input_hash = InputHash(size, samples.tolist())
    return TableSpec(
        int(config.embedding_dim),
        int(config.num_embeddings),
        0 if id_map is None else id_map.num_partitions,
        list(config.feature_names or [name]),
        "none" if not pooled else "mean" if config.pooling.name == "MEAN" else "sum",
        input_hash,
    )


def check_delta(
    base: Manifest, dtype: str, tables: dict[str, TableSpec], collections: list[CollectionSpec]
) -> None:
    """Refuse a model that differs from the folder's in more than its managed tables' sizes."""
    fix = "Export a new base, with delta=False."
    if dtype != base.dtype:
        raise SnapshotError(f"The folder holds {base.dtype}, so a delta cannot be {dtype}. {fix}")
    if tables.keys() != base.tables.keys():
        raise SnapshotError(
            f"The folder has the tables {list(base.tables)}, the model {list(tables)}. {fix}"
        )
    for name, table in tables.items():
        old = base.tables[name]
        if table.managed and old.managed:
            old = replace(old, num_rows=table.num_rows, num_partitions=table.num_partitions)
        for field in fields(table):
            was, now = getattr(old, field.name), getattr(table, field.name)
            if was != now:
                raise SnapshotError(
                    f"Table '{name}': {field.name} is {was} in the folder, and {now} in the model. "
                    + fix
                )
    if any(collection not in base.collections for collection in collections):
        raise SnapshotError(f"The folder has {base.collections}, the model {collections}. {fix}")
