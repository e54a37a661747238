"""For scripts that test how processes exit."""

import ctypes
import json
import os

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
        statuses[scenario] = statuses_of_descendants()
    print(json.dumps(statuses))


def statuses_of_descendants():
    statuses = []
    while True:
        try:
            statuses.append(os.waitstatus_to_exitcode(os.wait()[1]))
        except ChildProcessError:
            return statuses
