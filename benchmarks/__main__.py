"""Runs the named benchmarks, or all that need no GPU, each in a process of its own."""

import subprocess
import sys

from mc_modules.cli.arguments import Parser

from . import waiting
from .measuring import machine

NAMES = (
    "remap",
    "step",
    "host",
    "traffic",
    "growth",
    "footprint",
    "hit_rate",
    "quality",
    "store",
    "lifecycle",
    "checkpoint",
    "kills",
    "adoption",
    "serving",
    "served_module",
    "sizing",
    "jobs",
)
MOST_SECONDS = 2 * 3600  # for each


def main() -> None:
    parser = Parser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--traces", help="the folder of id streams for hit_rate and quality")
    parser.add_argument("--plots", help="a folder for the plots that some of them draw")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]}, only {', '.join(NAMES)}")
    print(machine(), flush=True)
    failed = []
    for name in args.names or NAMES:
        command = [sys.executable, "-W", "ignore", "-m", f"benchmarks.{name}"]
        if args.plots and name in ("growth", "hit_rate", "quality"):
            command += ["--plots", args.plots]
        if args.traces and name in ("hit_rate", "quality"):
            command += ["--traces", args.traces]
        print(f"\n== {name}", flush=True)
        try:
            waiting.run(command, MOST_SECONDS, capture=False).check_returncode()
        except (subprocess.CalledProcessError, TimeoutError) as error:
            print(error, file=sys.stderr)
            failed.append(name)
    if failed:
        sys.exit(f"These stopped with an error: {', '.join(failed)}")


if __name__ == "__main__":
    main()
