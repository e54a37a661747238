"""The map's lookups as `torch.library` ops, for `torch.compile` and `torch.export`.

Eager calls skip these, since dispatch would cost more than a small batch's kernel.
"""

import torch
from torch import Tensor

from .backends import backend_for
from .checks import as_ids, check_tensor
from .jobs import MapState, describe_maps
from .layout import Layout, local_starts
from .policies import LRU, Rules
from .state import NUM_COUNTERS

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


def _look_up(
    fall_back: bool,
    batch: Tensor,
    tags: Tensor,
    ids: Tensor,
    counters: Tensor,
    num_partitions: int,
    backend: str,
) -> Tensor:
    """Checks everything again, since a saved program can be given other tensors."""
    flat, layout = as_ids(batch, "IdMap").view(-1), Layout.of(len(tags), num_partitions)
    check_tensor("IdMap: 'tags'", tags, torch.int16, (layout.num_rows,), flat)
    check_tensor("IdMap: 'ids'", ids, torch.int64, (layout.num_rows,), flat)
    check_tensor("IdMap: 'counters'", counters, torch.int64, (NUM_COUNTERS,), flat)
    starts = local_starts(layout, range(num_partitions), tags.device)
    # Lookups read neither a map's other tensors nor its rules.
    rules = Rules(LRU, 1, 1, 0, 0)
    state = MapState(tags, ids, ids, ids, ids, counters, starts, num_partitions, 0, rules)
    kernels, rows = backend_for(backend, tags.device), torch.empty_like(flat)
    line = describe_maps([state], (0, len(flat)))
    if fall_back:
        kernels.read(line, flat, None, rows)
    else:
        kernels.find(line, flat, rows)
    return rows.view(batch.shape)


def _read(
    batch: Tensor, tags: Tensor, ids: Tensor, counters: Tensor, num_partitions: int, backend: str
) -> Tensor:
    return _look_up(True, batch, tags, ids, counters, num_partitions, backend)


def _find(
    batch: Tensor, tags: Tensor, ids: Tensor, num_partitions: int, fall_back: bool, backend: str
) -> Tensor:
    counters = ids.new_zeros(NUM_COUNTERS)
    return _look_up(fall_back, batch, tags, ids, counters, num_partitions, backend)


def _fake_rows(batch: Tensor, *_: object) -> Tensor:
    return batch.new_empty(batch.shape, dtype=torch.int64)


for _name, _real in (("find", _find), ("read", _read)):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mc_modules::{_name}", _fake_rows, lib=_library)
