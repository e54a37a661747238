"""Decides whether a state dict fits a map, before anything is loaded."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from .layout import Layout
from .state import FORMAT_VERSION

# The version is in the key because torch.distributed.checkpoint writes into live tensors before
# any hook runs, and compares only keys and shapes first. `clock` shows it the partition count.
FORMAT_KEY = f"format_v{FORMAT_VERSION}"


class CheckpointError(RuntimeError):
    """A state dict is incomplete or does not fit. Nothing has been loaded from it."""


def format_record(layout: Layout) -> torch.Tensor:
    """The value under FORMAT_KEY."""
    return torch.tensor([FORMAT_VERSION, layout.num_rows, layout.num_partitions], device="cpu")


def check_format(state: Mapping[str, Any], prefix: str, layout: Layout, owner: str) -> None:
    """Refuse a map that was saved in another format or layout."""
    record = state.get(prefix + FORMAT_KEY)
    if record is None:
        pattern = re.compile(re.escape(prefix) + r"format_v(\d+)")
        saved = [[int(match[1])] for key in state if (match := pattern.fullmatch(key))]
        if not saved:
            return  # check_entries names it among the missing keys
        values = saved[0]
    elif isinstance(record, torch.Tensor) and record.shape == (3,) and not record.is_meta:
        values = record.tolist()
    else:
        raise CheckpointError(
            f"{owner}: '{prefix}{FORMAT_KEY}' is damaged. Use another checkpoint."
        )
    if values[0] != FORMAT_VERSION:
        raise CheckpointError(
            f"{owner}: the state dict has format version {values[0]}, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade mc-modules."
        )
    if len(values) == 3 and Layout(*values[1:]) != layout:
        raise CheckpointError(
            f"{owner}: the state dict has {values[1]:,} rows in {values[2]} partitions, and the "
            f"module has {layout.num_rows:,} in {layout.num_partitions}. Load it into a module "
            f"with {values[1]} rows and num_partitions={values[2]}, then move it over with "
            "mc_modules.resize(loaded, this)."
        )


def check_entries(
    state: Mapping[str, Any], prefix: str, expected: Mapping[str, Any], owner: str
) -> None:
    """Refuse a state dict whose keys under `prefix`, shapes or dtypes are not as `expected`."""
    given = {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}
    if any("._mch_" in key or "._hash_zch_" in key for key in given):
        raise CheckpointError(
            f"{owner}: this is a state dict of TorchRec's own managed-collision modules. "
            "Convert it with mc_modules.convert(state_dict, module)."
        )
    if missing := [prefix + key for key in expected if key not in given]:
        raise CheckpointError(
            f"{owner}: the state dict is incomplete, without {missing}. Ids and vectors only make "
            "sense together: load a whole checkpoint. To add a new table, load "
            "{**module.state_dict(), **checkpoint}."
        )
    if extra := [prefix + key for key in given if key not in expected]:
        raise CheckpointError(
            f"{owner}: the state dict has keys that the module lacks: {extra}. Build the module "
            "with the same tables, or delete those keys."
        )
    for key, wanted in expected.items():
        value = given[key]
        if not isinstance(value, torch.Tensor):
            raise CheckpointError(f"{owner}: '{prefix}{key}' is no tensor. Use another checkpoint.")
        (dtype, shape), (wanted_dtype, wanted_shape) = _outline(value), _outline(wanted)
        convertible = dtype.is_floating_point and wanted_dtype.is_floating_point
        if shape != wanted_shape or not (convertible or dtype == wanted_dtype):
            raise CheckpointError(
                f"{owner}: '{prefix}{key}' is {dtype}{shape} in the state dict and "
                f"{wanted_dtype}{wanted_shape} in the module. Build the module as it was saved, "
                "and do not cast the state dict's integers."
            )
        if _local_rows(value) not in (None, _local_rows(wanted)):
            raise CheckpointError(
                f"{owner}: '{prefix}{key}' holds one rank's rows under another plan or world size. "
                "Save and load with torch.distributed.checkpoint, which reshards."
            )


def _outline(value: Any) -> tuple[torch.dtype, list[int]]:
    """The dtype and whole shape. Asking a ShardedTensor itself prints a deprecation warning."""
    if hasattr(value, "local_shards"):
        return value.metadata().tensor_properties.dtype, list(value.metadata().size)
    return value.dtype, list(value.shape)


def _local_rows(value: Any) -> list[tuple[int, int]] | None:
    """The (offset, size) of a ShardedTensor's local shards; None for a whole tensor."""
    if not hasattr(value, "local_shards"):
        return None
    return [(s.metadata.shard_offsets[0], s.metadata.shard_sizes[0]) for s in value.local_shards()]
