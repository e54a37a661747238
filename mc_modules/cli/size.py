"""Replay a log of ids through tables of several sizes, and recommend one."""

import argparse
import json
import os
from collections.abc import Callable

from ..files.locations import FOLDER_HINT, is_url, shown
from .errors import CommandError, require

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
    log = parser.add_argument_group("reading the log").add_argument
    log("--column", required=True, help="the ids: a name in the header, or a number from 1")
    log("--time-column", metavar="COLUMN", help="orders the events (default: the file's order)")
    log("--separator", type=_separator, help="between the cells (default: detected)")
    log(
        "--list-separator",
        type=lambda text: "" if text == "none" else _separator(text),
        metavar="SEPARATOR",
        help="between the ids of a cell that holds a list, as space or '|'; none keeps cells whole",
    )
    for flag, day_first, month in (("--day-first", True, "Feb"), ("--month-first", False, "Jan")):
        meaning = f"01/02/2024 is in {month}; needed only if no date settles it"
        log(flag, dest="day_first", action="store_const", const=day_first, help=meaning)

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
        help="ids in one training step, over all ranks (default: 4096, less for a short log)",
    )
    replay("--hold-steps", type=_count(1), default=2, metavar="N", help="as in IdMap (default: 2)")
    replay(
        "--rows",
        type=_count(2),
        nargs="+",
        metavar="N",
        help="the sizes to try (default: a range that fits the log)",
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
    output("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    require("pyarrow", "Reading a log")
    require("tqdm", "Showing progress")
    from .logs import read_log
    from .progress import progress_bar
    from .sizing import report

    if args.day_first is not None and args.time_column is None:
        raise CommandError("--day-first and --month-first need --time-column, which has the dates.")
    if args.plot:
        _check_plot(args.plot)
    with progress_bar("Reading") as bar:
        log = read_log(
            args.log,
            [args.column],
            time_column=args.time_column,
            separator=args.separator,
            list_separator=args.list_separator,
            day_first=args.day_first,
            progress=bar.update,
        )

    # After the log, whose errors need not wait for torch.
    from .sizing.replay import compile_kernels
    from .sizing.search import find_size

    compile_kernels()
    with progress_bar("Replaying") as bar:
        sizing = find_size(
            log.ids[0],
            evictions=list(dict.fromkeys(args.eviction)),
            admission=args.admission,
            sizes=args.rows,
            target=args.target,
            batch_size=args.batch_size,
            hold_steps=args.hold_steps,
            dim=args.dim,
            progress=bar,
        )
    if args.json:
        print(json.dumps(report.as_dict(sizing, log), indent=2))
    else:
        print(report.as_text(sizing, log))
    if args.plot:
        from .sizing.plot import draw

        draw(sizing).savefig(args.plot, dpi=150)
    return 0


def _check_plot(path: str) -> None:
    """Fail before the replay, not after it."""
    require("matplotlib", "--plot")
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


def _separator(text: str) -> str:
    if not text or set(text) & set('"\r\n'):
        raise argparse.ArgumentTypeError(f"{text!r} cannot separate cells")
    return {"\\t": "\t", "tab": "\t", "space": " "}.get(text, text)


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
