"""Refuses the settings of TorchRec's and PyTorch's modules that a managed collection would drop.

A managed collection uses the maps and the weights of the modules inside it, and calls none of them.
"""

import sys
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import nn
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, DataType
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from .tables.module_weights import Holder
from .tables.table_set import TableSet

Embeddings: TypeAlias = EmbeddingBagCollection | EmbeddingCollection

_CONFIG_FIELDS = {
    "use_virtual_table": "Give num_embeddings the rows to hold in memory, and pass store= to keep "
    "the others.",
    "virtual_table_eviction_policy": "Choose with eviction=, or call expire().",
    "enable_embedding_update": "Set vectors with write_vectors().",
}
_MAP_METHODS = "forward", "preprocess", "profile", "remap"
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_SETTINGS = "__class__", "max_norm", "scale_grad_by_freq", "padding_idx"
_OUTSIDE = "on the managed collection, or in a module around it"


def tables_in(embeddings: Embeddings) -> tuple[nn.ModuleDict, list[BaseEmbeddingConfig]]:
    """The modules that hold a plain collection's weights, and its configs."""
    if isinstance(embeddings, EmbeddingBagCollection):
        return embeddings.embedding_bags, embeddings.embedding_bag_configs()
    return embeddings.embeddings, embeddings.embedding_configs()


def check_configs(configs: Iterable[BaseEmbeddingConfig]) -> None:
    """Raise for a field that asks for one of TorchRec's key-value kernels."""
    for config in configs:
        for field, advice in _CONFIG_FIELDS.items():
            if getattr(config, field, None):  # older TorchRecs lack some
                raise ValueError(
                    f"Table '{config.name}' is in a managed collection, so its config cannot have "
                    f"{field}. {advice}"
                )


def check_map_class(module: nn.Module, owner: str) -> None:
    """Raise if a user's subclass of a map's module has its own way to remap."""
    for name in _MAP_METHODS:
        method = getattr(type(module), name, None)
        if method is not None and not method.__module__.startswith(f"{__package__}."):
            raise TypeError(
                f"{owner}: {type(module).__name__} overrides {name}, which a collection would not "
                "call. Change ids with MCHManagedCollisionModule's input_hash_func or before the "
                "call, and choose a policy with admission= and eviction=."
            )


def refuse_torchrecs_own() -> None:
    """Raise if TorchRec asks for the caller's configs to build a quantized collection of its own.

    That would take ids for row numbers.
    """
    if sys._getframe(2).f_globals.get("__name__") == "torchrec.quant.embedding_modules":
        raise TypeError(
            "A collection of mc_modules is quantized by quantize_inference_model or "
            "quantize_embeddings, with no mapping for its class, and outside any "
            "FeatureProcessedEmbeddingBagCollection. To keep feature processors, call them in your "
            "model, and pass their result to the collection."
        )


def check_modules(maps: Any, embeddings: Embeddings, tables: TableSet) -> None:
    """`check_settings`, unless nothing that it reads has changed since it last passed."""
    if torch.compiler.is_compiling():
        return check_settings(maps, embeddings, tables)
    pooled = tables.outline.pooled
    if not isinstance(embeddings, EmbeddingBagCollection if pooled else EmbeddingCollection):
        raise TypeError(
            f"The tables {list(tables.tables)} were quantized without their ids. Quantize the "
            "model before you trace it, with quantize_inference_model or quantize_embeddings."
        )
    holders = (embeddings.embedding_bags if pooled else embeddings.embeddings).values()
    inside = tables, embeddings, maps, *holders, *maps.managed_collision_modules.values()
    hooks = chain.from_iterable(map(attrgetter(*_HOOKS), inside))
    settings = [*map(attrgetter(*_SETTINGS, *["mode"] * pooled), holders), *map(bool, hooks)]
    if settings != tables.checked_settings:
        check_settings(maps, embeddings, tables)
        tables.checked_settings = settings


def check_settings(
    maps: Any, embeddings: Embeddings, tables: TableSet, sharded: bool = False
) -> None:
    """Raise for a setting or a hook inside a collection that its lookup would not follow."""
    holders = embeddings.embedding_bags if tables.outline.pooled else embeddings.embeddings
    for name, holder in holders.items():
        if (fault := _fault_of(holder, name, tables, sharded)) is not None:
            raise ValueError(f"Table '{name}': its {type(holder).__name__} {fault}")
    # A tool that hooks every module, as a profiler does, expects that some are never called.
    if _has_hooks(tables):
        return
    for module in (embeddings, maps, *holders.values(), *maps.managed_collision_modules.values()):
        if _has_hooks(module):
            raise ValueError(
                f"The {type(module).__name__} inside the managed collection of the tables "
                f"{list(tables.tables)} has a hook, which would never run. Register it {_OUTSIDE}."
            )


def check_sharding(maps: Any, embeddings: Embeddings, tables: TableSet) -> None:
    """Raise for what works in one process, and would not in FBGEMM's tables."""
    check_settings(maps, embeddings, tables, sharded=True)
    for name, table in tables.tables.items():
        if table.config.data_type not in (DataType.FP32, DataType.FP16):
            raise ValueError(
                f"Table '{name}' cannot be sharded with data_type={table.config.data_type.name}. "
                "Train it as FP32 or FP16, and pass a dtype to mc_modules.serving.export."
            )
        if getattr(table.config, "num_embeddings_post_pruning", None) is not None:
            raise ValueError(
                f"Table '{name}' cannot be sharded with num_embeddings_post_pruning, which "
                "TorchRec would take for its size. Set it to None."
            )


def _fault_of(holder: Holder, name: str, tables: TableSet, sharded: bool) -> str | None:
    pooled = tables.outline.pooled
    if type(holder).forward is not (nn.EmbeddingBag if pooled else nn.Embedding).forward:
        return f"has a forward of its own, which would never run. Do that work {_OUTSIDE}."
    if pooled and holder.mode != ("mean" if name in tables.outline.means else "sum"):
        return f"has mode={holder.mode!r}, unlike its config. Set pooling=SUM or MEAN there alone."
    if holder.max_norm is not None:
        return (
            "has max_norm, under which reading would change the weights. Set it to None, and call "
            "weight.data.renorm_(2, 0, max_norm) after each step, or put max_norm in fused_params."
        )
    # PyTorch's bags divide by the count of another row, so the result follows the rows' order.
    if holder.scale_grad_by_freq and (pooled or sharded):
        return "has scale_grad_by_freq, which works only in an unsharded EmbeddingCollection."
    if holder.padding_idx is not None and (pooled or sharded or tables[name].id_map is not None):
        return (
            f"has padding_idx={holder.padding_idx}, which names a row and not an id. Set it to "
            "None, and leave padding out of the batch: bags and sequences can have any length."
        )
    return None


def _has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _HOOKS)
