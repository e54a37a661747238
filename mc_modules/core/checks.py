"""Checks of arguments that several modules take."""

import operator
from typing import Any

import torch


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """`value` as an int, refused unless it is an integer in [low, high]."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be between {low:,} and {high:,}, not {number:,}.")
    return number


def as_ids(ids: torch.Tensor, owner: str) -> torch.Tensor:
    """`ids` as contiguous int64: narrower integers are widened, uint64 is reinterpreted."""
    if not isinstance(ids, torch.Tensor):
        raise TypeError(f"{owner}: ids must be an integer tensor, not {type(ids).__name__}.")
    dtype = ids.dtype
    if dtype == torch.int64:
        return ids.contiguous()
    if dtype == torch.uint64:
        return ids.contiguous().view(torch.int64)
    # torch.tensor([]) is float32, and is how an empty batch is often written.
    if (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool) and ids.numel():
        raise TypeError(
            f"{owner}: ids must be integers, not {dtype}. Keep them in int64 from the source on: "
            "a float cannot hold a large id exactly."
        )
    return ids.to(torch.int64).contiguous()
