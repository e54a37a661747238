"""Runs random jobs against a dict, and shrinks the first failure of each kind to a short program.

`tests/jobs/` has the jobs and the oracle. The bar is no failure in 1,000 jobs.
"""

import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from mc_modules.cli.arguments import Parser
from tests.jobs import programs, trials
from tests.store.conftest import RedisServer


def main() -> None:
    parser = Parser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first one's seed")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--shrink", type=float, default=120, help="seconds for each failure")
    parser.add_argument("--stop", action="store_true", help="end at the first failure")
    parser.add_argument("--replay", type=Path, help="run the program in this file instead")
    args = parser.parse_args()
    jobs = {seed: programs.draw_job(seed) for seed in range(args.first, args.first + args.jobs)}
    if args.replay:
        jobs = {args.replay: programs.parse(args.replay.read_text())}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # which stops Redis and the workers
    start, kinds, calls, done = time.monotonic(), Counter(), Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(folder, "--databases", str(args.workers))
        try:
            with trials.workers(args.workers, server.url) as pool:
                for name, job, failure in trials.outcomes(pool, jobs, 2 * args.workers):
                    done += 1
                    calls.update(type(call).__name__ for call in job.calls)
                    if failure is not None:
                        kinds[failure.kind] += 1
                        print(f"Job {name} fails: {failure.kind}", flush=True)
                        if kinds[failure.kind] == 1:
                            shrinking = pool.submit(trials.shrunk, failure, args.shrink)
                            print(shrinking.result(trials.JOB_SECONDS + args.shrink), flush=True)
                        if args.stop:
                            break
                    if done % 50 == 0:
                        print(f"{done} jobs, {time.monotonic() - start:.0f} s", flush=True)
        finally:
            server.kill()
    print(", ".join(f"{count:,} {name}" for name, count in calls.most_common()))
    print(f"{kinds.total()} of {done:,} jobs failed (bar: 0), in {time.monotonic() - start:.0f} s")
    sys.exit(bool(kinds))


if __name__ == "__main__":
    main()
