"""The map's lookups as `torch.library` ops, for `torch.compile` and `torch.export`.

Eager calls skip these, since dispatch would cost more than a small batch's kernel.
"""

import torch
from torch import Tensor

from .backends import backend_for
from .layout import Layout, local_starts
from .policies import LRU, Rules
from .state import NUM_COUNTERS, MapState

_library = torch.library.Library("mc_modules", "DEF")
# A replayed CUDA graph would read a launch's description from memory that has been freed.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(
    "find(Tensor batch, Tensor tags, Tensor ids, int num_partitions, bool fall_back, str backend)"
    " -> Tensor",
    tags=_TAGS,
)
_library.define(
    "read(Tensor batch, Tensor tags, Tensor ids, Tensor(a!) counters, int num_partitions,"
    " str backend) -> Tensor",
    tags=_TAGS,
)


def _state(tags: Tensor, ids: Tensor, counters: Tensor, num_partitions: int) -> MapState:
    """A map for lookups, which read neither its other tensors nor its rules."""
    starts = local_starts(Layout(len(tags), num_partitions), range(num_partitions), tags.device)
    rules = Rules(LRU, 1, 1, 0, 0)
    return MapState(tags, ids, ids, ids, ids, counters, starts, num_partitions, 0, rules)


def _read(
    batch: Tensor, tags: Tensor, ids: Tensor, counters: Tensor, num_partitions: int, backend: str
) -> Tensor:
    state = _state(tags, ids, counters, num_partitions)
    return backend_for(backend, tags.device).read([state], batch.contiguous(), (0, len(batch)))


def _find(
    batch: Tensor, tags: Tensor, ids: Tensor, num_partitions: int, fall_back: bool, backend: str
) -> Tensor:
    kernels = backend_for(backend, tags.device)
    state = _state(tags, ids, ids.new_zeros(NUM_COUNTERS), num_partitions)
    look_up = kernels.read if fall_back else kernels.find
    return look_up([state], batch.contiguous(), (0, len(batch)))


def _fake_rows(batch: Tensor, *_: object) -> Tensor:
    return batch.new_empty(batch.shape)


for _name, _real in (("find", _find), ("read", _read)):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mc_modules::{_name}", _fake_rows, lib=_library)
