"""Sends values to the ranks that own their ids, for the calls outside a training step."""

from typing import Any

import torch
import torch.distributed as dist

from .core.hashing import partition_of
from .table import Table


def owner_ranks(table: Table, ids: torch.Tensor) -> torch.Tensor:
    """The rank that holds each id; for a table that is not managed, each row."""
    keys = ids if table.id_map is None else partition_of(ids, table.id_map.num_partitions)
    ranks = torch.zeros_like(ids)
    for rank, owned in enumerate(table.owners):
        ranks[(keys >= owned.start) & (keys < owned.stop)] = rank
    return ranks


def everyones(group: dist.ProcessGroup | None, value: Any) -> list[Any]:
    """Each rank's `value`, which is pickled."""
    if group is None:
        return [value]
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _all_to_all(
    values: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
) -> torch.Tensor:
    result = values.new_empty((sum(received), *values.shape[1:]))
    dist.all_to_all_single(result, values.contiguous(), received, sent, group=group)
    return result


class Delivery:
    """One exchange of a group's ranks, which all take part. With no group, nothing moves."""

    def __init__(self, group: dist.ProcessGroup | None, destinations: torch.Tensor) -> None:
        self._group = group
        if group is not None:
            self._order = destinations.argsort(stable=True)
            counts, ones = destinations.bincount(minlength=group.size()), [1] * group.size()
            self._sent = counts.tolist()
            self._received = _all_to_all(counts, ones, ones, group).tolist()

    def send(self, values: torch.Tensor) -> torch.Tensor:
        """The values sent to this rank, in order of rank and then as given."""
        if self._group is None:
            return values
        return _all_to_all(values[self._order], self._sent, self._received, self._group)

    def reply(self, values: torch.Tensor) -> torch.Tensor:
        """One answer for each value received, back to where that value came from."""
        if self._group is None:
            return values
        answers = _all_to_all(values, self._received, self._sent, self._group)
        return answers[self._order.argsort()]
