"""What each rank has of its own: the caller's `extra`, its random generators and its buffers."""

import io
from typing import IO, Any

import torch
from xxhash import xxh3_64_intdigest

from .model import Model, is_sharded, plain_key


def differing_buffers(model: Model) -> dict[str, torch.Tensor]:
    """Those that are not alike on all ranks, such as a batch norm's. Every rank calls it."""
    if model.ranks.size == 1:
        return {}
    names = {plain_key(name) for name, _ in model.module.named_buffers()}
    buffers = {
        plain_key(key): value.detach()
        for key, value in model.state.items()
        if plain_key(key) in names and not (is_sharded(value) or model.is_of_table(plain_key(key)))
    }
    digests = model.ranks.gather({key: _digest(value) for key, value in buffers.items()})
    return {
        key: value.to("cpu", copy=True)
        for key, value in buffers.items()
        if len({theirs.get(key) for theirs in digests}) > 1
    }


def _digest(tensor: torch.Tensor) -> int:
    return xxh3_64_intdigest(
        tensor.to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    )


def serialized(extra: Any, buffers: dict[str, torch.Tensor]) -> memoryview:
    """This rank's file."""
    generators = {"cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.get_rng_state()
    try:
        torch.save(
            {"extra": extra, "generators": generators, "buffers": buffers}, data := io.BytesIO()
        )
    except Exception as error:  # pickling raises whatever the object makes it
        raise TypeError(f"extra cannot be pickled: {error}") from error
    return data.getbuffer()


def read(file: IO[bytes]) -> dict[str, Any]:
    device = None if torch.cuda.is_available() else "cpu"
    return torch.load(file, map_location=device, weights_only=False)


def restore(own: dict[str, Any], model: Model) -> None:
    """Take over what the rank of this number had, in a job of this size."""
    for key, value in model.state.items():
        if plain_key(key) in own["buffers"]:
            value.copy_(own["buffers"][plain_key(key)])
    torch.set_rng_state(own["generators"]["cpu"])
    if "cuda" in own["generators"] and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(own["generators"]["cuda"])
