"""Every wait in the tests, benchmarks and examples ends, and leaves nothing running."""

import ast
import multiprocessing
import os
import re
import select
import sys
import time
from pathlib import Path

import pytest

from benchmarks import waiting

ROOT = Path(__file__).parents[1]
ENDLESS = re.compile(
    r".*\.(join|result|exception|recv|get|communicate|acquire|readline)\(\)"
    r"|os\.wait(pid|id|3|4)?\(.*"
    r"|(subprocess\.(run|call|check_\w+)|.*init_process_group)\((?!.*(timeout|TIMEOUT)).*"
)
# TorchRec's awaitables have a `wait()` too, which gives a value and has its group's deadline.
ENDLESS_STATEMENT = re.compile(r"[\w.]+\.wait\(\)")
FAMILY = """
import os, time
if not os.fork():
    time.sleep(100)
if {stays} and not os.fork():
    os.setsid()  # as torchrun's ranks do
    time.sleep(100)
print("started", flush=True)
time.sleep(100 * {stays})
"""


def endless_waits(text):
    lines = text.splitlines()
    for node in ast.walk(ast.parse(text)):
        pattern = {ast.Call: ENDLESS, ast.Expr: ENDLESS_STATEMENT}.get(type(node))
        is_endless = pattern and pattern.fullmatch(ast.unparse(node))
        if is_endless and "# no deadline: " not in lines[node.end_lineno - 1]:
            yield node.lineno


def test_every_wait_has_a_deadline_or_says_why_not():
    sample = "a.join()\nb.gate.wait()\nsubprocess.run(c)\na.join(1)\nsubprocess.run(c, timeout=1)"
    assert sorted(endless_waits(sample)) == [1, 2, 3]
    paths = [p for name in ("tests", "benchmarks", "examples") for p in (ROOT / name).rglob("*.py")]
    assert [f"{path}:{line}" for path in paths for line in endless_waits(path.read_text())] == []


@pytest.fixture
def held():
    """A pipe's end for processes to inherit. After the test, none may be alive to hold it."""
    reading, writing = os.pipe()
    yield writing
    os.close(writing)
    assert select.select([reading], [], [], 10)[0], "a process was left running"
    os.close(reading)


def test_a_late_command_is_named_and_killed_with_all_that_it_started(held):
    with pytest.raises(TimeoutError, match=r"(?s)1 s in vain for `.*setsid.*` to end"):
        waiting.run([sys.executable, "-c", FAMILY.format(stays=True)], 1, pass_fds=[held])


def test_what_a_command_leaves_behind_is_killed(held):
    result = waiting.run([sys.executable, "-c", FAMILY.format(stays=False)], pass_fds=[held])
    assert (result.returncode, result.stdout) == (0, "started\n")


def test_a_late_process_is_killed(held):
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,), name="a")
    process.start()
    with pytest.raises(TimeoutError, match="in vain for <ForkProcess name='a'"):
        waiting.join(process, 0.05)
    assert process.exitcode == -9


def test_a_watchdog_ends_a_wait_in_c_and_the_children(held):
    program = """
import ctypes, os, time
from benchmarks import waiting
if not os.fork():
    os.setsid()  # out of the reach of `run`, once its parent has gone
    time.sleep(100)
with waiting.watchdog("the lock", 0.2):
    lock = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(lock)
"""
    result = waiting.run([sys.executable, "-c", program], cwd=ROOT, pass_fds=[held])
    assert result.returncode == 1
    assert "in vain for the lock" in result.stderr and 'File "<string>", line 10' in result.stderr
