import gc
import multiprocessing
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks import waiting

from .ranks import Ranks
from .s3 import s3_link, s3_server, s3_settings, s3_url  # noqa: F401 (fixtures)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

STDERR, WATCHDOG = pytest.StashKey(), pytest.StashKey()
GRACE_SECONDS = 30


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


def pytest_configure(config):
    config.stash[STDERR] = os.dup(2)  # while pytest is not capturing it


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or every full collection walks all that the imports made


def pytest_timeout_set_timer(item, settings):
    """pytest-timeout raises once, in Python code. That ends no wait in C, nor one in a clean-up."""
    if not item.config.getoption("usepdb"):
        seconds, stream = settings.timeout + GRACE_SECONDS, item.config.stash[STDERR]
        item.stash[WATCHDOG] = waiting.start_watchdog(item.nodeid, seconds, stream)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    try:
        return (yield)
    finally:
        if WATCHDOG in item.stash:
            item.stash[WATCHDOG].cancel()


def pytest_unconfigure(config):
    if not hasattr(config, "workerinput"):  # xdist kills a worker that does not exit
        waiting.start_watchdog("the threads that tests left", GRACE_SECONDS)


def pytest_runtest_teardown():
    for child in multiprocessing.active_children():
        if isinstance(child, multiprocessing.context.ForkProcess):  # the ranks are not, and stay
            child.kill()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
