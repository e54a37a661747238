"""Finds the embedding tables of a model that an export does not publish."""

import warnings
from collections.abc import Mapping

import torch
from torch import nn

# TorchRec's collections, sharded or not, have a dict of this name with a module for each table.
_TABLE_DICTS = ("embedding_bags", "embeddings")


def warn_of_tables_left_out(model: nn.Module, extra: Mapping[str, torch.Tensor]) -> None:
    tables = _plain_tables(model)
    if names := [name for name, table in tables.items() if not _is_in(extra, name, table)]:
        warnings.warn(
            f"The export leaves out the embedding tables {names}, which are in no collection of "
            "mc_modules. Pass their weights in extra, or move them into a managed collection, "
            "which can hold plain tables too: manage(collection, tables=[those to manage]).",
            stacklevel=6,  # export's caller
        )


def _plain_tables(model: nn.Module) -> dict[str, nn.Module]:
    """The tables outside our collections, by their names in the model."""
    from ...interface import ManagedEmbeddings  # imports TorchRec, which a model has loaded

    modules = dict(model.named_modules())
    ours = [module for module in modules.values() if isinstance(module, ManagedEmbeddings)]
    exported = {part for collection in ours for part in collection.modules()}
    tables: dict[str, nn.Module] = {}
    for path, module in modules.items():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            tables[path] = module
        if module in exported or not type(module).__module__.startswith("torchrec."):
            continue
        for attribute in _TABLE_DICTS:
            if isinstance(by_name := getattr(module, attribute, None), nn.ModuleDict):
                tables |= {f"{path}.{attribute}.{name}": table for name, table in by_name.items()}
    return {name: table for name, table in tables.items() if table not in exported}


def _is_in(extra: Mapping[str, torch.Tensor], name: str, table: nn.Module) -> bool:
    """Whether `extra` has the table's weight itself, or a copy under its state-dict name."""
    weight, own_name = getattr(table, "weight", None), f".{name.rpartition('.')[2]}.weight"
    address = weight.data_ptr() if isinstance(weight, torch.Tensor) else 0
    return any(
        f".{key}".endswith(own_name) or 0 < address == tensor.data_ptr()
        for key, tensor in extra.items()
    )
