"""The interpreter runs one program at a time, so it shows no race. Its trace of accesses does."""

from collections import defaultdict

import pytest
import torch

import mc_modules as mc
from mc_modules.core.backends import Pool, RowReset, Uniform, backend_for

from .twins import random_ids, skewed_batches


class Trace:
    """Names the kernels in which the order of programs, or of one program's threads, matters."""

    def __init__(self, interpreter, monkeypatch):
        from triton.runtime.interpreter import interpreter_builder

        self.builder, self.hazards, self.kernels = interpreter_builder, set(), []
        interpreter.on_launch = self._start
        self._watch(monkeypatch, "create_masked_load", lambda at, mask, *_: ("load", at, mask))
        self._watch(monkeypatch, "create_masked_store", lambda at, _, m, *r: ("store", at, m))
        self._watch(monkeypatch, "create_atomic_rmw", lambda _, at, v, m, *r: ("atomic", at, m))
        monkeypatch.setattr(self.builder, "create_barrier", self._barrier)

    def _start(self, kernel):
        self.kernels.append(kernel)
        self.accesses, self.barriers = defaultdict(set), 0

    def _barrier(self):
        self.barriers += 1

    def _watch(self, monkeypatch, name, pick):
        original = getattr(self.builder, name)

        def watched(*args, **kwargs):
            kind, pointers, mask = pick(*args)
            self._record(kind, pointers.data[mask.data.astype(bool)].tolist())
            return original(*args, **kwargs)

        monkeypatch.setattr(self.builder, name, watched)

    def _record(self, kind, addresses):
        kernel, program = self.kernels[-1], self.builder.grid_idx[0]
        if kind == "store" and len(set(addresses)) < len(addresses):
            self.hazards.add((kernel, "lanes"))
        for address in set(addresses):
            for earlier, other, barriers in self.accesses[address]:
                if "store" in (kind, earlier) and other != program:
                    self.hazards.add((kernel, "programs"))
                elif "store" in (kind, earlier) and barriers == self.barriers:
                    self.hazards.add((kernel, "threads"))
            self.accesses[address].add((kind, program, self.barriers))


@pytest.fixture
def trace(interpreter, monkeypatch):
    return Trace(interpreter, monkeypatch)


def filled(rows, ids):
    """A map on Triton's kernels, after a step that Numba's took."""
    quick, id_map = (
        mc.IdMap(rows, num_partitions=2, hold_steps=1, backend=own) for own in ("numba", "triton")
    )
    quick(ids)
    id_map.load_state_dict(quick.state_dict())
    return id_map


def evicting_step(size):
    batches, id_map = skewed_batches(1500, size, 9), filled(300, random_ids(280, seed=1))
    batch = torch.cat([batches[0].repeat(3), random_ids(40, seed=1)])
    id_map(batch)
    assert id_map.stats().evictions > 0
    return id_map, batch


def test_no_kernel_stores_where_another_program_or_unsynchronised_thread_looks(trace):
    id_map, ids = evicting_step(50)
    id_map.eval()(ids)
    kernels = backend_for("triton", ids.device)
    table, rows = torch.zeros(50, 100), torch.arange(-1, 49).flip(0)
    sources = Uniform(0, 0.0, 1.0), Pool(0, table[:2]), 0.0
    kernels.reset_rows([RowReset(table.clone(), rows, source, ids[:50]) for source in sources])
    kernels.scatter_rows(table, rows, kernels.gather_rows(table, rows))
    assert len(set(trace.kernels)) == 10
    assert trace.hazards == set()


def test_nor_does_any_in_a_contest(trace):
    id_map = filled(40, random_ids(40))
    id_map(torch.cat([random_ids(10, seed=1).repeat(7), random_ids(5, seed=2)]))
    assert id_map.stats().evictions > 0
    assert trace.hazards == set()


def test_the_trace_notices_missing_barriers(trace, monkeypatch):
    monkeypatch.setattr(trace.builder, "create_barrier", lambda: None)
    evicting_step(15)
    assert trace.hazards == {("place_kernel", "threads")}


def test_the_trace_notices_two_programs_or_lanes_writing_one_row(trace):
    table, rows = torch.zeros(1), torch.zeros(300, dtype=torch.int64)
    backend_for("triton", table.device).reset_rows([RowReset(table, rows, 1.0)])
    assert trace.hazards == {("_reset_kernel", "programs"), ("_reset_kernel", "lanes")}
