"""The one-line way to put an embedding collection behind id maps."""

from collections.abc import Iterable, Mapping
from typing import Any

from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from .collection import ManagedCollisionCollection
from .embedding import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
    refuse_feature_processors,
)
from .module import ManagedCollisionModule
from .store.locations import StoreOption


def manage(
    collection: EmbeddingBagCollection | EmbeddingCollection,
    *,
    tables: Iterable[str] | None = None,
    read_only_features: Iterable[str] | Mapping[str, Iterable[str]] = (),
    store: StoreOption = None,
    **options: Any,
) -> ManagedCollisionEmbeddingBagCollection | ManagedCollisionEmbeddingCollection:
    """A module with the interface and outputs of `collection`, which takes raw ids.

    Args:
        collection: Its weights are used in place. An id gets fresh ones when it is admitted.
        tables: The tables to manage, by default all. The others go on taking row numbers.
        read_only_features: Features that read rows, but neither admit ids nor raise their counts.
        store: Where evicted rows are kept until their ids return: a `MemoryStore()` or another
            store of `mc_modules.store`, a folder or a `redis://` URL. One for all tables, or a dict
            by table name.
        **options: Those of `IdMap`. Each is one value for all tables, or a dict by table name.
    """
    refuse_feature_processors(collection)
    kind: Any
    if isinstance(collection, EmbeddingBagCollection):
        kind, holders = ManagedCollisionEmbeddingBagCollection, collection.embedding_bags
        configs = collection.embedding_bag_configs()
    elif isinstance(collection, EmbeddingCollection):
        kind, holders = ManagedCollisionEmbeddingCollection, collection.embeddings
        configs = collection.embedding_configs()
    else:
        raise TypeError(
            "manage takes an unsharded EmbeddingBagCollection or EmbeddingCollection, "
            f"not {type(collection).__name__}."
        )
    managed = list(holders) if tables is None else _known("tables", tables, holders)
    if not managed:
        raise ValueError("tables is empty. Name a table to manage, or leave it out to manage all.")
    features = {c.name: c.feature_names for c in configs if c.name in managed}
    if not isinstance(read_only_features, Mapping):
        known = [feature for names in features.values() for feature in names]
        wanted = _known("read_only_features", read_only_features, known)
        read_only_features = {t: [f for f in wanted if f in features[t]] for t in managed}
    options["read_only_features"] = read_only_features
    for option, value in options.items():
        if isinstance(value, Mapping):
            _known(option, value, managed)

    modules: dict[str, ManagedCollisionModule | None] = dict.fromkeys(holders)
    for name in managed:
        weight = holders[name].weight
        own = {"device": weight.device, **_options_of(name, options)}
        try:
            modules[name] = ManagedCollisionModule(len(weight), **own)
        except (TypeError, ValueError) as error:
            raise type(error)(f"Table '{name}': {error}") from None
    result = kind(collection, ManagedCollisionCollection(modules, configs), store=store)
    result.returns_pair = False
    return result.train(collection.training)


def _known(option: str, names: Iterable[str], choices: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"{option} takes a list: [{names!r}].")
    names, choices = list(names), list(choices)
    if unknown := [name for name in names if name not in choices]:
        raise ValueError(f"{option} names {unknown}, but the choices are {choices}.")
    return names


def _options_of(table: str, options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        option: value[table] if isinstance(value, Mapping) else value
        for option, value in options.items()
        if not isinstance(value, Mapping) or table in value
    }
