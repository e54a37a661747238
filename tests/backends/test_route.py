"""Routing against a stable sort in stock PyTorch."""

import pytest
import torch

from mc_modules.core.hashing import partition_of

from .twins import random_ids


def routed_by_sorting(ids, lengths, routes):
    bags = torch.arange(lengths.numel()).repeat_interleave(lengths.flatten())
    route = routes[bags // lengths.shape[1]]
    counts, firsts = route[:, 0], route[:, 1:]
    keys = torch.where(counts > 0, partition_of(ids, counts), ids)
    ranks = (firsts <= keys[:, None]).sum(1) - 1
    values = torch.where(counts > 0, ids, ids - firsts[torch.arange(len(ids)), ranks])
    sent_lengths = torch.bincount(
        ranks * lengths.numel() + bags, minlength=firsts.shape[1] * lengths.numel()
    )
    order = ranks.argsort(stable=True)
    return values[order], sent_lengths.view(firsts.shape[1], *lengths.shape).int(), order.argsort()


@pytest.mark.parametrize(
    ("ranks", "batch", "longest"), [(1, 5, 3), (3, 50, 4), (8, 2, 99), (2, 4, 0)]
)
def test_ids_and_rows_go_to_their_ranks_in_order(target, ranks, batch, longest):
    generator = torch.Generator().manual_seed(ranks)
    lengths = torch.randint(0, longest + 1, (3, batch), generator=generator, dtype=torch.int32)
    routes = torch.tensor(
        [
            [1000, *(1000 * rank // ranks for rank in range(ranks))],
            [0, *(2**40 * rank // ranks for rank in range(ranks))],  # rows already
            [7, *(0 if rank <= ranks // 2 else 7 for rank in range(ranks))],  # all on one rank
        ]
    )
    ids = random_ids(int(lengths.sum()))
    ids.split(lengths.sum(1).tolist())[1].bitwise_and_(2**40 - 1)
    results = target.kernels.route(*(t.to(target.device) for t in (ids, lengths, routes)))
    for result, wanted in zip(results, routed_by_sorting(ids, lengths, routes), strict=True):
        assert result.dtype == wanted.dtype
        assert torch.equal(result.cpu(), wanted)


def test_a_batch_of_no_samples(target):
    lengths, routes = torch.zeros(2, 0, dtype=torch.int32), torch.tensor([[2, 0, 1]] * 2)
    results = target.kernels.route(*(t.to(target.device) for t in (random_ids(0), lengths, routes)))
    assert [result.shape for result in results] == [(0,), (2, 2, 0), (0,)]


# On a GPU this is an assertion on the device, after which the process cannot use it.
@pytest.mark.parametrize("target", ["numba", "interpreter"], indirect=True)
@pytest.mark.parametrize("lengths", [[1, 1], [2, 2], [4, -1]])
def test_wrong_lengths_are_refused(target, lengths):
    lengths = torch.tensor([lengths], dtype=torch.int32)
    with pytest.raises(ValueError, match="do not add up to its 3 ids"):
        target.kernels.route(random_ids(3), lengths, torch.tensor([[2, 0, 1]]))
