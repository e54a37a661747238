"""Turns a batch into requests, in whichever form takes fewer bytes for each lookup.

Short bags and sequences ask once for each distinct id. Long bags ask for each owner's part of the
bag. The owner serves both alike, so ranks need not choose the same.
"""

import numpy as np
import torch
from torch.nn.functional import pad

from mc_modules.batch.features import Batch, bag_offsets
from mc_modules.core.hashing import partition_of

from .. import cpu
from ..cpu.requests import plan_on_cpu
from .layout import Costs, Requests, Routes
from .segments import ROW_BITS, repeat, starts_of, upload


def plan_requests(batch: Batch, routes: Routes, costs: Costs | None) -> Requests:
    """The requests for `batch`. With no `costs` to compare, all are for single ids."""
    plan = plan_on_cpu if cpu.suits(batch.ids.device) else _plan_by_sorting
    return plan(batch, routes, costs)


def _segment_of(ids: torch.Tensor, lookup: torch.Tensor, routes: Routes) -> torch.Tensor:
    """For each id, `lookup * ranks + rank`."""
    partitions = upload(routes.partitions, ids.device)[lookup]
    keys = torch.where(partitions > 0, partition_of(ids, partitions), ids.clamp(0, 1 << 40))
    firsts = routes.firsts + (np.arange(len(routes.firsts))[:, None] << ROW_BITS)
    edges = upload(firsts.ravel(), ids.device)
    return torch.searchsorted(edges, keys + (lookup << ROW_BITS), right=True) - 1


def _begins_run(segment: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    changes = (segment[1:] != segment[:-1]) | (values[1:] != values[:-1])
    return pad(changes, (1, 0), value=True)[: len(values)]


def _counts(flags: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
    """How many `flags` are set between each two `edges`."""
    return pad(flags.cumsum(0), (1, 0))[edges].diff()


def _plan_by_sorting(batch: Batch, routes: Routes, costs: Costs | None) -> Requests:
    """In PyTorch's ops, for all lookups at once. It waits for the device once."""
    ids, device, (lookups, ranks) = batch.ids, batch.ids.device, routes.firsts.shape
    lookup = repeat(np.arange(lookups), np.array(batch.sizes), device)
    segment = _segment_of(ids, lookup, routes)
    order = ids.argsort()
    ordered, within = segment[order].sort(stable=True)
    order = order[within]
    edges = torch.searchsorted(ordered, torch.arange(lookups * ranks + 1, device=device))
    begins, by_id = _begins_run(ordered, ids[order]), lookup.new_ones(lookups, dtype=torch.bool)
    if costs is not None:
        bag = torch.repeat_interleave(batch.lengths.long(), output_size=len(ids))
        by_bag = segment.argsort(stable=True)
        begins_part, bounds = _begins_run(ordered, bag[by_bag]), edges[::ranks]
        per_request = upload(costs.per_request, device)
        in_parts = _counts(begins_part, bounds) * per_request + bounds.diff() * costs.per_id
        by_id = _counts(begins, bounds) * (per_request + costs.per_id) <= in_parts
        order = torch.where(by_id[lookup], order, by_bag)
        begins = torch.where(by_id[lookup], begins, begins_part)
    single = by_id[lookup]  # sorting keeps each id among its own lookup's
    is_sent, is_term = (
        begins | ~single,
        torch.empty_like(begins).scatter_(0, order, begins | single),
    )

    counts = torch.cat([_counts(is_sent, edges), _counts(begins, edges), by_id]).cpu().numpy()
    sizes, asks = counts[:-lookups].reshape(2, lookups, ranks)
    chosen = counts[-lookups:].astype(bool)
    sent = torch.nonzero_static(is_sent, size=int(sizes.sum())).view(-1)
    firsts = torch.nonzero_static(begins, size=int(asks.sum())).view(-1)
    runs = pad(firsts, (0, 1), value=len(ids)).diff()
    parts = [ids[order[sent]].view(torch.int32), torch.where(single[firsts], runs, -runs).int()]
    if batch.scales is not None:
        scales = torch.where(single[sent], 1.0, batch.scales.detach()[order[sent]])
        parts.append(scales.view(torch.int32))
    starts = [2 * starts_of(sizes), 2 * len(sent) + starts_of(asks)]
    starts.append(2 * len(sent) + len(firsts) + starts_of(sizes))

    shifts = upload((routes.reply_starts(asks) - starts_of(asks)).ravel(), device)
    replies = torch.empty_like(ids).scatter_(0, order, begins.cumsum(0) - 1 + shifts[ordered])
    terms = int(np.where(chosen, batch.sizes, asks.sum(axis=1)).sum())
    picks = replies[torch.nonzero_static(is_term, size=terms).view(-1)]
    lengths = _counts(is_term, bag_offsets(batch.lengths)).int()
    return Requests(
        torch.cat(parts), np.stack(starts), sizes, asks, chosen.tolist(), picks, lengths
    )
