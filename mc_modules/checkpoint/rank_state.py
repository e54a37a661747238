"""What each rank has of its own: the caller's `extra`, its random generators, and what differs."""

import io
from collections.abc import Mapping
from typing import Any

import torch
from xxhash import xxh3_64

from ..tables.ranks import Ranks
from .pickles import pickled, unpickled
from .tensors import CHUNK_BYTES, Entry


def differing(entries: Mapping[str, Entry], ranks: Ranks) -> dict[str, Any]:
    """Those that are not alike on the ranks that have them whole, such as a batch norm's."""
    if ranks.size == 1:
        return {}
    whole = {
        key: own if isinstance(own, bytes) else next(iter(own.local.values()))
        for key, own in entries.items()
        if isinstance(own, bytes) or own.is_whole
    }
    digests = ranks.gather({key: _digest(value) for key, value in whole.items()})
    return {
        key: own if isinstance(own, bytes) else own.as_subclass(torch.Tensor).to("cpu", copy=True)
        for key, own in whole.items()
        if len({theirs[key] for theirs in digests if key in theirs}) > 1
    }


def _digest(value: torch.Tensor | bytes) -> int:
    if isinstance(value, bytes):
        return xxh3_64(value).intdigest()
    digest = xxh3_64()
    for chunk in value.reshape(-1).split(CHUNK_BYTES // value.itemsize) if value.numel() else ():
        copy = torch.empty(len(chunk), dtype=chunk.dtype, device="cpu").copy_(chunk)
        digest.update(copy.view(torch.uint8).numpy().data)
    return digest.intdigest()


def serialized(extra: Any, entries: Mapping[str, Any]) -> bytes:
    """This rank's file."""
    generators = {"cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.get_rng_state()
    return pickled("extra", {"extra": extra, "generators": generators, "entries": entries})


def entries_in(own: Mapping[str, Any], weights_only: bool) -> dict[str, Any]:
    """The values of the entries that a rank had of its own."""
    return {
        key: unpickled(f"'{key}'", io.BytesIO(value), weights_only)
        if isinstance(value, bytes)
        else value
        for key, value in own["entries"].items()
    }


def restore_generators(own: Mapping[str, Any]) -> None:
    torch.set_rng_state(own["generators"]["cpu"])
    if "cuda" in own["generators"] and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(own["generators"]["cuda"])
