"""For scripts that test how processes exit."""

import ctypes
import json
import os

from benchmarks import waiting

PR_SET_CHILD_SUBREAPER = 36


def report_statuses(run, scenarios):
    """Run each scenario in a fork that ends by the interpreter's own shutdown.

    This process adopts their orphans, and prints the exit status of each process that it waits for.
    """
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    statuses = {}
    for scenario in scenarios:
        if os.fork() == 0:
            return run(scenario)
        with waiting.watchdog(f"the processes of {scenario} to end"):
            statuses[scenario] = statuses_of_descendants()
    print(json.dumps(statuses))


def statuses_of_descendants():
    statuses = []
    while True:
        try:
            _, status = os.wait()  # no deadline: the caller has a watchdog
            statuses.append(os.waitstatus_to_exitcode(status))
        except ChildProcessError:
            return statuses
