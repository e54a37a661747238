"""Finds the id maps among a checkpoint's tensors, and the weights that belong to them."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from ...core.checkpoint import FORMAT_KEY, CheckpointError, check_contents
from ...core.id_map import IdMap
from ...core.layout import Layout
from ...core.state import FORMAT_VERSION, OCCUPIED, STEP
from ..errors import CommandError
from .saved import SavedTensor, damaged

_MAP_KEY = re.compile(r"(?P<prefix>(.*\.)?)(format_v(?P<version>\d+)|clock)")
_IN_COLLECTION = re.compile(
    r"(?P<owner>.*?)(_managed_collision_collection\.)?"
    r"_managed_collision_modules\.(?P<name>[^.]+)\.id_map\."
)


def describe_tables(tensors: Mapping[str, SavedTensor], verify: bool) -> dict[str, Any]:
    prefixes = _map_prefixes(tensors)
    if not prefixes:
        if any("_mch_" in key or "_hash_zch_" in key for key in tensors):
            raise CommandError(
                "this is a checkpoint of TorchRec's own managed-collision modules. Convert it "
                "with mc_modules.convert(state_dict, module)."
            )
        raise CommandError(
            f"none of the checkpoint's {len(tensors):,} tensors belongs to an id map. Save the "
            "state_dict() of a model that has managed tables."
        )
    named = Counter(map(_name, prefixes))
    tables = {
        _name(prefix) if named[_name(prefix)] == 1 else _full_name(prefix): _table(tensors, prefix)
        for prefix in prefixes
    }
    for prefix in prefixes if verify else ():
        _verify(tensors, prefix)
    return {"format_version": FORMAT_VERSION, "tables": dict(sorted(tables.items()))}


def table_key(weight_key: str, name: str) -> str:
    """What a table is called if another has its `name`."""
    return weight_key.partition("_embedding_module.")[0] + name


def _verify(tensors: Mapping[str, SavedTensor], prefix: str) -> None:
    layout = Layout(*tensors[prefix + FORMAT_KEY].read().tolist()[1:])
    state = {name: tensors[prefix + name].read() for name in ("tag_bytes", "ids", "uses", "clock")}
    try:
        check_contents(state, "", layout, range(layout.num_partitions), f"'{prefix}'")
    except CheckpointError as error:
        raise CommandError(str(error)) from error


def _map_prefixes(tensors: Mapping[str, SavedTensor]) -> set[str]:
    """What comes before the keys of each map. Other modules may have a `clock` too."""
    prefixes = set()
    for match in filter(None, map(_MAP_KEY.fullmatch, tensors)):
        prefix, version = match["prefix"], match["version"]
        if (
            prefix.endswith("id_map.")
            or f"{prefix}uses" in tensors
            or f"{prefix}history" in tensors
        ):
            if version and int(version) != FORMAT_VERSION:
                raise CommandError(
                    f"the checkpoint has format version {version}, and this release reads version "
                    f"{FORMAT_VERSION}. Upgrade mc-modules."
                )
            prefixes.add(prefix)
    return prefixes


def _name(prefix: str) -> str:
    match = _IN_COLLECTION.fullmatch(prefix)
    return match["name"] if match else _full_name(prefix)


def _full_name(prefix: str) -> str:
    if match := _IN_COLLECTION.fullmatch(prefix):
        return match["owner"] + match["name"]
    return prefix.removesuffix(".") or "id_map"


def _table(tensors: Mapping[str, SavedTensor], prefix: str) -> dict[str, Any]:
    record = _checked(tensors, prefix + FORMAT_KEY, (3,), torch.int64)
    _, rows, partitions = record.read().tolist()
    expected = IdMap(rows, num_partitions=partitions, device="meta").state_dict()
    saved = {
        key: _checked(tensors, prefix + key, tuple(like.shape), like.dtype)
        for key, like in expected.items()
    }
    counts, capacity = saved["clock"].read(), rows - partitions
    if not 0 <= (occupancy := int(counts[:, OCCUPIED].sum())) <= capacity:
        raise damaged(f"'{prefix}clock' counts {occupancy:,} ids in {rows:,} rows")
    weight = _weight(tensors, prefix, rows)
    return {
        "rows": rows,
        "partitions": partitions,
        "occupancy": occupancy,
        "percent_full": round(100 * occupancy / capacity, 1),
        "steps": int(counts[:, STEP].max()),
        "dim": weight.shape[1] if weight else None,
        "dtype": str(weight.dtype).removeprefix("torch.") if weight else None,
        "map_bytes": sum(each.nbytes for each in saved.values()),
        "weights_bytes": weight.nbytes if weight else None,
    }


def _weight(tensors: Mapping[str, SavedTensor], prefix: str, rows: int) -> SavedTensor | None:
    """The table's weights, if its map is a part of an embedding collection."""
    if match := _IN_COLLECTION.fullmatch(prefix):
        for kind in ("embedding_bags", "embeddings"):
            key = f"{match['owner']}_embedding_module.{kind}.{match['name']}.weight"
            if weight := tensors.get(key):
                return _checked(tensors, key, (rows, *weight.shape[-1:]), weight.dtype)
    return None


def _checked(
    tensors: Mapping[str, SavedTensor], key: str, shape: tuple[int, ...], dtype: torch.dtype
) -> SavedTensor:
    if (tensor := tensors.get(key)) is None:
        raise damaged(f"'{key}' is missing")
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise damaged(f"'{key}' is {tensor.dtype}{list(tensor.shape)}, not {dtype}{list(shape)}")
    return tensor
