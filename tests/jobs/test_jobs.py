"""Whole jobs do as a dict does. `python -m benchmarks.jobs` runs a thousand, and replays one."""

import ast
from pathlib import Path
from unittest import mock

import pytest

from mc_modules import ManagedCollisionEmbeddingBagCollection

from ..store.conftest import RedisServer
from . import programs, trials
from .programs import Cluster, Data, Job, Remove, Table, Train, Write, draw_job

SEEDS = range(19, 27)


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """Calls a function in a worker."""
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    try:
        with trials.workers(1, server.url) as pool:
            yield lambda *arguments: pool.submit(*arguments).result(trials.JOB_SECONDS)
    finally:
        server.kill()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_job_does_as_the_oracle_says(call, seed):
    if failure := call(trials.failure_of, draw_job(seed)):
        pytest.fail(f"{call(trials.shrunk, failure)}", pytrace=False)


def test_those_jobs_make_every_call_on_every_store_and_world_size():
    jobs = [draw_job(seed) for seed in SEEDS]
    calls = [call for job in jobs for call in job.calls]
    others = {Job, Table, Cluster, programs.Capacity}
    assert {type(call) for call in calls} == set(Data.__subclasses__()) - others
    starts = [*jobs, *(call for call in calls if isinstance(call, programs.Restart))]
    assert {own.cluster.ranks for own in starts} == {0, 1, 2, 3}
    stores = {own.capacity.store for own in starts if own.capacity}
    assert stores == {None, "memory", "lmdb", "redis", "own"}
    assert {job.has_input_hash for job in jobs} == {False, True}


def shrunk_with_a_fault(job):
    """Here, `remove` tells which ids it would remove, and removes none."""

    def remove(collection, table, ids):
        return collection.read_vectors(table, ids)[1]

    with mock.patch.object(ManagedCollisionEmbeddingBagCollection, "remove", remove):
        failure = trials.shrunk(trials.failure_of(job))
        return failure, trials.failure_of(programs.parse(str(failure.job)))


def test_a_fault_is_found_and_shrinks_to_a_program_that_replays_it(call):
    calls = Train((1, 2)), Write("a", 7), Train((3,)), Remove("a", 7), Train((4,))
    job = Job((Table("a", dim=8),), calls, "adagrad", capacity=programs.Capacity(700))
    failure, replayed = call(shrunk_with_a_fault, job)
    assert len(failure.job.calls) == 2 and failure.job.calls[-1] == Remove("a", 7)
    assert failure.job == Job((Table("a"),), failure.job.calls)
    assert replayed.error == failure.error
    assert call(trials.failure_of, failure.job) is None


def test_the_oracle_shares_no_code_with_the_library():
    for name in ("oracle.py", "programs.py"):
        nodes = list(ast.walk(ast.parse(Path(__file__).with_name(name).read_text())))
        modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        modules |= {
            own.name for node in nodes if isinstance(node, ast.Import) for own in node.names
        }
        assert modules <= {"collections", "dataclasses", "numpy", "programs", "random"}
