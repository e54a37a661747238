"""Replay a log of ids through tables of several sizes, and recommend one.

The log's format is told from its content. Files and folders are read as one log in the order given.
A folder is read with its subfolders in the order of their names, day=9 before day=10, without names
that start with . or _. The files can differ in format, and in the order of columns that you give by
name. A row is skipped and counted if its id or time is empty, NULL, \\N, NaN or #N/A, or, unless
the ids are text, NA, None or -. A line can have 4,000,000 characters, and a row 100,000 cells.
"""

import argparse
import json
import os
from collections.abc import Callable

from ...files.locations import FOLDER_HINT, is_url, shown
from ..console import CommandError, progress_bar, require_library
from ..logs import LogOptions, add_log_options

EVICTIONS = ("frequency", "lru", "lfu", "none")
ADMISSIONS = ("auto", "always", "contested")
_LIMIT = 1 << 39


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log",
        metavar="LOG",
        nargs="+",
        type=_local,
        help="CSV, TSV, JSON Lines or Parquet files, or folders",
    )
    parser.add_argument(
        "--column", required=True, help="the ids: a name in the header, or a number from 1"
    )
    parser.add_argument(
        "--time-column", metavar="COLUMN", help="orders the events; ties keep the log's order"
    )
    add_log_options(parser)

    replay = parser.add_argument_group("the replay").add_argument
    replay(
        "--target",
        type=_hit_rate,
        metavar="RATE",
        help="the hit rate to reach, as 0.9 or 90%% (default: 99%% of the best possible)",
    )
    replay(
        "--batch-size",
        type=_count(1),
        metavar="N",
        help="ids in one training step, over all ranks (default: 4096, less under 819,200 events)",
    )
    replay(
        "--hold-steps",
        type=_count(1),
        default=2,
        metavar="N",
        help="the steps for which a row that was used cannot be evicted (default: 2)",
    )
    replay(
        "--rows",
        type=_count(2),
        nargs="+",
        metavar="N",
        help="sizes to try in place of the search; one that holds every id is always added",
    )
    replay(
        "--eviction",
        choices=EVICTIONS,
        nargs="+",
        default=EVICTIONS[:3],
        metavar="POLICY",
        help=f"any of {', '.join(EVICTIONS)} (default: the first three)",
    )
    replay(
        "--admission",
        choices=ADMISSIONS,
        default=ADMISSIONS[0],
        help="as in IdMap (default: auto)",
    )

    output = parser.add_argument_group("output").add_argument
    output("--dim", type=_count(1), default=64, help="float32 weights in a row (default: 64)")
    output(
        "--plot", type=_local, metavar="FILE", help="draw the curves to a .png, .svg or .pdf file"
    )


def run(args: argparse.Namespace) -> int:
    require_library("pyarrow", "Reading a log")
    require_library("dateutil", "Reading a log", "python-dateutil")
    require_library("tqdm", "Showing progress")
    from ..logs.reader import read_log

    if args.day_first is not None and args.time_column is None:
        raise CommandError("--day-first and --month-first need --time-column, which has the dates.")
    if args.plot:
        _check_plot(args.plot)
    with progress_bar("Reading") as bar:
        options = LogOptions.from_args(args)
        log = read_log(args.log, [args.column], [], args.time_column, options, bar.update)

    # After the log, whose errors need not wait for torch.
    from . import report
    from .replay import Replayer, compile_kernels, find_size

    compile_kernels()
    with progress_bar("Replaying") as bar:
        replayer = Replayer(
            log.ids[0], bar, args.batch_size, args.hold_steps, args.dim, args.admission
        )
        sizing = find_size(replayer, list(dict.fromkeys(args.eviction)), args.rows, args.target)
    if args.json:
        print(json.dumps(report.as_dict(sizing, log), indent=2))
    else:
        print(report.as_text(sizing, log))
    if args.plot:
        report.draw(sizing).savefig(args.plot, dpi=150)
    return 0


def _check_plot(path: str) -> None:
    """Fail before the replay, not after it."""
    require_library("matplotlib", "--plot")
    if not path.lower().endswith((".png", ".svg", ".pdf")):
        raise CommandError(f"--plot {path}: the name must end in .png, .svg or .pdf.")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise CommandError(f"--plot {path}: there is no folder {folder}.")


def _local(path: str) -> str:
    if is_url(path):
        raise argparse.ArgumentTypeError(
            f"{shown(path)} is a URL, and not a local path. {FOLDER_HINT}"
        )
    return path


def _hit_rate(text: str) -> float:
    try:
        rate = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        rate = 0
    if not 0 < rate <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 0.9 or 90%")
    return rate


def _count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.replace("_", "").isdecimal() or not least <= int(text) < _LIMIT:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to 2^39 - 1"
            )
        return int(text)

    return parse
