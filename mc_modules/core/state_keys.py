"""Where a state dict has a table's weights and its map. TorchRec's have them there too."""

import re
from collections.abc import Iterable

# The children of a managed embedding collection that have the maps, and the weights.
MAPS = "_managed_collision_collection._managed_collision_modules"
EMBEDDINGS = "_embedding_module"
_OF_TABLE = re.compile(r"(?:_managed_collision_modules|embedding_bags|embeddings)\.([^.]+)\.")


def weight_key(table: str, pooled: bool) -> str:
    """That of a table in a plain collection."""
    return f"{'embedding_bags' if pooled else 'embeddings'}.{table}.weight"


def keys_ending_in(keys: Iterable[str], *endings: str) -> list[str]:
    """Those whose last names are one of the `endings`."""
    return [key for key in keys if f".{key}".endswith(tuple(f".{end}" for end in endings))]


def weight_keys(keys: Iterable[str], table: str) -> list[str]:
    """Those of the tables that have this name, in any collection."""
    return keys_ending_in(keys, weight_key(table, True), weight_key(table, False))


def table_in_collection(key: str) -> str | None:
    """The name of the table that a key of a collection's state dict belongs to."""
    return match[1] if (match := _OF_TABLE.search(key)) else None


def table_in_model(key: str) -> str | None:
    """The name of the table whose weights or map a whole model has under `key`."""
    path = key.partition(".id_map.")[0] if ".id_map." in key else key.removesuffix(".weight")
    inside_collection = ".".join(path.split(".")[-2:])
    return None if path == key else table_in_collection(f"{inside_collection}.")


def has_torchrecs_maps(keys: Iterable[str]) -> bool:
    """Whether any is of TorchRec's own MCH or HashZch module."""
    return any("._mch_" in f".{key}" or "._hash_zch_" in f".{key}" for key in keys)
