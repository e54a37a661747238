"""Requests add up to the batch, and their replies to its sums, on every back end."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mc_modules.core import requests as wire
from mc_modules.core.bags import FLOAT_BYTES, Bags, edges_of, parts_of
from mc_modules.core.hashing import partition_of
from mc_modules.core.requests import Form, WireLayout

from .test_races import trace  # noqa: F401 (a fixture)


class Job:
    """One rank's batch, as lists: for each lookup, its bags of ids."""

    def __init__(self, bags, partitions, firsts, dims, weighted=False):
        self.bags, self.partitions, self.firsts = bags, partitions, firsts
        self.dims, self.weighted = np.array(dims), weighted

    def owner(self, lookup, id_):
        total = self.partitions[lookup]
        key = int(partition_of(torch.tensor(id_), total)) if total else id_
        return max(rank for rank, first in enumerate(self.firsts[lookup]) if first <= key)

    def scale(self, id_):
        return id_ / 4 if self.weighted else 1

    def count(self, target, form):
        lines = np.zeros((len(self.bags), wire.LOOKUP_FIELDS + len(self.firsts[0])), np.int64)
        sizes, counts = [sum(map(len, own)) for own in self.bags], list(map(len, self.bags))
        lines[:, wire.PARTITIONS], lines[:, wire.LOOKUP_FIELDS :] = self.partitions, self.firsts
        lines[:, wire.NUM_ROWS] = [0 if own else 50 for own in self.partitions]
        lines[:, wire.OWNERS] = [len(set(own)) for own in self.firsts]
        lines[:, wire.REQUEST_BYTES], lines[:, wire.ID_BYTES] = 4 + 8 * self.dims, 8
        lines[:, wire.SIZE], lines[:, wire.FIRST] = sizes, edges_of(sizes)[:-1]
        lines[:, wire.BAGS], lines[:, wire.FIRST_BAG] = counts, edges_of(counts)[:-1]
        flat = [bag for own in self.bags for bag in own]
        ids = torch.tensor([id_ for bag in flat for id_ in bag], dtype=torch.int64).to(
            target.device
        )
        offsets = torch.from_numpy(edges_of(np.int64(list(map(len, flat))))).to(target.device)
        bags = Bags(ids, offsets, ids / 4 if self.weighted else None)
        return target.kernels.count_requests(lines, bags, form)

    def exchange(self, target, form):
        """The terms of its bags, and by the start of its reply each request's segment and ids."""
        counted = self.count(target, form)
        assert not counted.is_bad.any()
        layout = WireLayout.of(counted.counts, self.dims, self.weighted)
        words = torch.empty(sum(layout.words), dtype=torch.int32, device=target.device)
        terms = counted.write(layout.segments, words)
        got = target.kernels.unpack_requests(layout.segments, words, self.weighted)
        scales = got.scales.tolist() if self.weighted else [1] * len(got.ids)
        entries = list(zip(got.ids.tolist(), scales, got.counts.tolist(), strict=True))
        segments = [
            own
            for own in np.ndindex(*counted.counts[1].shape)
            for _ in range(counted.counts[1][own])
        ]
        parts = [entries[a:b] for a, b in pairwise(got.offsets.tolist())]
        requests = dict(zip(got.places.tolist(), zip(segments, parts, strict=True), strict=True))
        return terms, requests, sum(layout.replies)


@st.composite
def jobs(draw):
    ranks, count = draw(st.integers(1, 5)), draw(st.integers(1, 4))
    partitions = [draw(st.sampled_from([0, 1, 7])) for _ in range(count)]
    firsts = [
        sorted([0, *(draw(st.integers(0, (p or 50) - 1)) for _ in range(ranks - 1))])
        for p in partitions
    ]
    bag = st.builds(
        st.lists,
        st.sampled_from([st.integers(0, 3), st.integers(0, 49)]),
        max_size=st.sampled_from([1, 30]),
    )
    bags = [draw(st.lists(draw(bag), max_size=5)) for _ in range(count)]
    dims = [draw(st.sampled_from([4, 68])) for _ in range(count)]
    return Job(bags, partitions, firsts, dims, draw(st.booleans()))


def check_requests(target, job, form):
    terms, requests, extent = job.exchange(target, form)
    scales = terms.scales.tolist() if job.weighted else [1] * len(terms.picks)
    pairs = list(zip(terms.picks.tolist(), scales, strict=True))
    bags = iter(
        [own for own in pairs[a:b] if own[0] >= 0] for a, b in pairwise(terms.offsets.tolist())
    )
    for lookup, own in enumerate(job.bags):
        for bag in own:
            summed = [(id_, a * b) for pick, a in next(bags) for id_, b, _ in requests[pick][1]]
            assert sorted(summed) == sorted((id_, job.scale(id_)) for id_ in bag)
        asked = [(rank, ids) for (number, rank), ids in requests.values() if number == lookup]
        assert all(job.owner(lookup, id_) == rank for rank, ids in asked for id_, *_ in ids)
        flat = [id_ for bag in own for id_ in bag]
        assert sorted(i for _, ids in asked for i, _, n in ids for _ in range(n)) == sorted(flat)
        parts = sum(len({job.owner(lookup, id_) for id_ in bag}) for bag in own)
        per_request = 4 + 8 * job.dims[lookup]
        by_id = len(set(flat)) * (per_request + 8) <= parts * per_request + 8 * len(flat)
        if target.backend == "numba" or form in (Form.BY_PART, Form.SINGLY):
            distinct, cheaper = len(set(flat)), len(set(flat)) if by_id else parts
            assert len(asked) == [cheaper, distinct, parts, len(flat)][form]
    return terms, extent


def check_sums(target, job, terms, extent):
    """The three kernels, against autograd."""
    device, counts = target.device, list(map(len, job.bags))
    replies = torch.randn(extent, requires_grad=True)
    factors = torch.ones(len(terms.picks)) if terms.scales is None else terms.scales.cpu().clone()
    wanted, columns = torch.zeros(max(counts), job.dims.sum()), edges_of(job.dims)
    offsets, picks = terms.offsets.tolist(), terms.picks.tolist()
    places = [(lookup, line) for lookup, count in enumerate(counts) for line in range(count)]
    for (lookup, line), (first, stop) in zip(places, pairwise(offsets), strict=True):
        for term in (term for term in range(first, stop) if picks[term] >= 0):
            reply = factors.requires_grad_()[term] * replies[picks[term] :][: job.dims[lookup]]
            wanted[line, columns[lookup] : columns[lookup + 1]] += reply

    def parts(rows, sums):
        starts = sums.data_ptr() + FLOAT_BYTES * columns[:-1]
        return parts_of(rows.data_ptr(), 1, starts, columns[-1], job.dims, edges_of(counts))

    given, sums = replies.detach().to(device), torch.zeros_like(wanted, device=device)
    target.kernels.sum_rows(parts(given, sums), terms, device)
    torch.testing.assert_close(sums.cpu(), wanted.detach(), rtol=1e-4, atol=1e-3)
    if wanted.requires_grad:
        gradient = torch.randn_like(sums)
        totals, dots = torch.zeros_like(given), torch.zeros_like(factors, device=device)
        target.kernels.spread_sums(parts(totals, gradient), terms, device)
        target.kernels.dot_rows(parts(given, gradient), terms, dots)
        expected = torch.autograd.grad(wanted, (replies, factors), gradient.cpu())
        torch.testing.assert_close((totals.cpu(), dots.cpu()), expected, rtol=1e-4, atol=1e-3)


def test_requests_add_up_to_the_batch_and_replies_to_its_sums(target):
    @settings(
        max_examples=12 if target.is_interpreted else 40 if target.backend == "numba" else 100
    )
    @given(jobs(), st.sampled_from(Form))
    def check(job, form):
        check_sums(target, job, *check_requests(target, job, form))

    check()


def several_blocks():
    """A hot id, long bags, and segments that end inside a block of ids and at its edge."""
    hot = [[7]] * 200 + [[id_] for id_ in range(56)]
    long = [list(range(start, start + 12)) for start in range(20)]
    return Job([hot, [], long], [7, 1, 0], [[0, 3], [0, 0], [0, 20]], [4, 4, 8], weighted=True)


@pytest.mark.parametrize("form", [Form.CHEAPER, Form.SINGLY])
def test_a_batch_of_several_blocks(target, form):
    check_requests(target, several_blocks(), form)


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_a_gpu_asks_by_part_for_long_bags_and_no_kernel_races(target, trace):  # noqa: F811
    job = several_blocks()
    job.bags[0] = job.bags[0][190:]
    terms, extent = check_requests(target, job, Form.CHEAPER)
    check_sums(target, job, terms, extent)
    assert len(set(trace.kernels)) == 6 and trace.hazards == set()
    assert job.count(target, Form.CHEAPER).counts[1].sum(1).tolist() == [56, 0, 31]


@pytest.mark.parametrize("row", [-1, 50, 2**62])
def test_a_value_that_is_no_row_of_an_unmanaged_table_is_flagged(target, row):
    job = Job([[[row]], [[3], [row, 4]], [[49, 0]]], [7, 0, 0], [[0, 3]] * 3, [4] * 3)
    assert job.count(target, Form.CHEAPER).is_bad.tolist() == [0, 1, 0]
