"""Lists the tensors of a `torch.save` file."""

import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.pickles import Ignored, refusal_in
from ...checkpoint.tensors import check_crcs
from ..errors import CommandError
from .saved import SavedTensor, damaged


def read_file(path: Path) -> dict[str, SavedTensor]:
    """Every tensor, under its keys in nested dicts and lists, joined by dots."""
    try:
        return dict(_tensors(_load(path), (), set()))
    except CommandError:
        raise
    except pickle.UnpicklingError as error:
        raise CommandError(
            f"torch.load(weights_only=True) refuses the file ({refusal_in(error)}). "
            "Save the state dict alone, with the default pickle protocol."
        ) from error
    except Exception as error:  # a damaged file can raise anything
        raise damaged(error) from error


def verify_file(path: Path) -> None:
    """Check the CRCs that `torch.save` writes."""
    if not zipfile.is_zipfile(path):
        raise CommandError("this file has PyTorch's old format, which has no checksums to verify.")
    try:
        check_crcs(path)
    except (ValueError, zipfile.BadZipFile) as error:
        raise damaged(error) from error


def _load(path: Path) -> Any:
    zipped = zipfile.is_zipfile(path)
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
    if any(name.endswith((".ShardedTensor", ".DTensor")) for name in foreign):
        raise CommandError(
            "this is one rank's part of a sharded model. Save all the parts with "
            "torch.distributed.checkpoint, and name its folder."
        )
    # Training scripts save their options and the like beside the state dict.
    stand_ins = torch.serialization.safe_globals([(Ignored, name) for name in foreign])
    with stand_ins, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def _tensors(
    value: Any, keys: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[str, SavedTensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(keys), SavedTensor(tuple(value.shape), value.dtype, lambda: value)
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(each, (*keys, str(key)), seen)
