"""Sorts a batch by destination rank: a counting sort over blocks of ids, in two passes."""

import torch
import triton
import triton.language as tl

from .blocks import BLOCK, blocks_for, last_at_most, widen
from .devices import keep_for_stream, launching_on
from .probe import id_hash, scale


@triton.jit(do_not_specialize=["ids", "size", "bags", "batch_size", "ranks"])
def _count_kernel(
    ids: tl.tensor,
    bag_ends: tl.tensor,
    routes: tl.tensor,
    values: tl.tensor,
    destinations: tl.tensor,
    sent_lengths: tl.tensor,
    tallies: tl.tensor,
    size: tl.int64,
    bags: tl.int64,
    batch_size: tl.int64,
    ranks: tl.int64,
) -> None:
    """Finds each id's rank and the value to send there, and counts ids by bag and by block.

    No race: a program writes its own ids' entries, and both counts are atomic sums.
    """
    block = widen(tl.program_id(0))
    places = block * BLOCK + tl.arange(0, BLOCK)
    valid = places < size
    id_ = tl.load(ids + places, valid, other=0)
    bag = last_at_most(bag_ends - 1, bags, places, 1)
    route = routes + bag // batch_size * (widen(ranks) + 1)
    partitions = tl.load(route)
    key = tl.where(partitions != 0, scale(id_hash(id_) >> 32, partitions), id_)
    rank = last_at_most(route + 1, ranks, key, 1)
    tl.store(values + places, id_ - tl.load(route + 1 + rank, partitions == 0, other=0), valid)
    tl.store(destinations + places, rank, valid)
    tl.atomic_add(sent_lengths + rank * bags + bag, 1, mask=valid, sem="relaxed")
    tl.atomic_add(tallies + rank * tl.num_programs(0) + block, 1, mask=valid, sem="relaxed")


@triton.jit(do_not_specialize=["size"])
def _send_kernel(
    values: tl.tensor,
    destinations: tl.tensor,
    tally_ends: tl.tensor,
    sent: tl.tensor,
    positions: tl.tensor,
    size: tl.int64,
) -> None:
    """Moves each id behind those of lower ranks, and of its own rank that come before it.

    No race: the positions are a permutation, and nothing that this kernel writes is read in it.
    """
    block, lanes = widen(tl.program_id(0)), tl.arange(0, BLOCK)
    places = block * BLOCK + lanes
    valid = places < size
    rank = tl.load(destinations + places, valid, other=-1)
    # [j, i]: lane j goes to lane i's rank, and not ahead of it.
    behind = (rank[:, None] == rank[None, :]) & (lanes[:, None] >= lanes[None, :])
    end = tl.load(tally_ends + widen(rank) * tl.num_programs(0) + block, valid, other=0)
    position = end - tl.sum(behind.to(tl.int32), 0)
    tl.store(positions + places, position, valid)
    tl.store(sent + position, tl.load(values + places, valid, other=0), valid)


def _check_lengths(lengths: torch.Tensor, bag_ends: torch.Tensor, size: int) -> None:
    """On a GPU this is an assertion on the device, since raising here would need a host sync."""
    message = f"The batch's lengths do not add up to its {size} ids."
    if not lengths.numel():
        if size:
            raise ValueError(message)
        return
    fits = (bag_ends[-1] == size) & (lengths.min() >= 0)
    if not fits.is_cpu:
        torch._assert_async(fits, message)
    elif not fits:
        raise ValueError(message)


def route(
    ids: torch.Tensor, lengths: torch.Tensor, routes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    (features, batch_size), ranks, size = lengths.shape, routes.shape[1] - 1, ids.numel()
    bag_ends = lengths.view(-1).cumsum(0)
    _check_lengths(lengths, bag_ends, size)
    sent, positions = torch.empty_like(ids), torch.empty_like(ids)
    sent_lengths = lengths.new_zeros((ranks, features, batch_size))
    if size:
        blocks = blocks_for(size)
        values, destinations = torch.empty_like(ids), lengths.new_empty(size)
        tallies = lengths.new_zeros(ranks * blocks)
        keep_for_stream([routes], ids.device)
        with launching_on(ids.device):
            tensors = (ids, bag_ends, routes, values, destinations, sent_lengths, tallies)
            _count_kernel[(blocks,)](*tensors, size, lengths.numel(), batch_size, ranks)
            _send_kernel[(blocks,)](values, destinations, tallies.cumsum(0), sent, positions, size)
    return sent, sent_lengths, positions
