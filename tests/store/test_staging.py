"""The pool of staging buffers, alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks import waiting
from mc_modules.store.staging import StagingPool


class Event:
    """A copy that is complete when the test says so."""

    done = False

    def query(self):
        return self.done


def test_three_go_in_those_three_come_out_and_it_is_empty():
    pool = StagingPool(3)
    buffers = {pool.borrow() for _ in range(3)}
    assert len(buffers) == 3 and None not in buffers
    for _ in range(2):
        assert pool.borrow() is None
        for buffer in buffers:
            pool.give_back(buffer)
        assert {pool.borrow() for _ in range(3)} == buffers


def test_a_buffer_is_not_reused_before_its_copy_is_complete():
    pool = StagingPool(1)
    buffer = pool.borrow()
    buffer.event = Event()
    pool.give_back(buffer)
    assert pool.borrow() is None
    buffer.event.done = True
    assert pool.borrow() is buffer


def test_a_buffer_cannot_be_given_back_twice():
    pool = StagingPool(2)
    pool.give_back(buffer := pool.borrow())
    with pytest.raises(ValueError, match="not on loan"):
        pool.give_back(buffer)
    assert pool.borrow() is buffer and pool.borrow() is not buffer


def test_many_threads_never_share_a_buffer(busy_switching):
    pool = StagingPool(3)

    def work(number):
        used = set()
        for _ in range(200):
            if (buffer := pool.borrow()) is not None:
                copy = buffer.fill(torch.full((4, 16), number, dtype=torch.uint8))
                assert copy.eq(number).all()
                used.add(buffer)
                pool.give_back(buffer)
        return used

    with ThreadPoolExecutor(8) as threads:
        assert 1 <= len(set().union(*threads.map(work, range(8), timeout=waiting.SECONDS))) <= 3


@pytest.mark.gpu
def test_a_copy_from_a_gpu_is_pinned_and_has_one_event():
    buffer, events = StagingPool(1).borrow(), set()
    for number in range(3):
        copy = buffer.fill(torch.full((1024, 1024), number, dtype=torch.uint8, device="cuda"))
        buffer.wait()  # no deadline: CUDA's events take none
        assert copy.is_pinned() and buffer.is_complete() and copy.eq(number).all()
        events.add(buffer.event)
    assert len(events) == 1
