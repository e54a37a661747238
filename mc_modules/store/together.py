"""Spreads one rank's store failure to the others, so that none is left waiting in a collective."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from ..owners import everyones
from .base import StoreError


@contextmanager
def on_all_ranks(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Every rank enters it, and none leaves before all have finished the block."""
    try:
        yield
    except StoreError as error:
        everyones(group, str(error))
        raise
    for rank, message in enumerate(everyones(group, None)):
        if message is not None:
            raise StoreError(f"On rank {rank}: {message}")
