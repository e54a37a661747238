"""Reads columns of ids from event logs: delimited text, JSON Lines or Parquet.

Start at `reader.read_log`. This file has only its options, so that `--help` imports no pyarrow.
"""

import argparse
import io
from dataclasses import dataclass, fields


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    """What a user can say about a log, where its files do not tell."""

    separator: str | None = None
    list_separator: str | None = None  # "" keeps cells whole, even if they look like lists
    encoding: str | None = None
    compression: str | None = None
    day_first: bool | None = None

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "LogOptions":
        """The options of a parser that was given to `add_log_options`."""
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})


def add_log_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the log").add_argument
    add(
        "--separator",
        type=_separator,
        help="between the cells: any string, tab or space (default: the best fit of a comma, a "
        "tab, ';', '|', '::', \\x01 and runs of spaces, or what Excel's sep= line names)",
    )
    add(
        "--list-separator",
        type=lambda text: "" if text == "none" else _separator(text),
        metavar="SEPARATOR",
        help="between the ids of a cell that holds a list: space for N12 N7, '|' for 12|7, and ',' "
        "for [12, 7] or {12,7}; none keeps cells whole",
    )
    add(
        "--encoding",
        type=_encoding,
        help="such as cp1252 (default: UTF-8, or what a byte-order mark says)",
    )
    add(
        "--compression",
        choices=("gz", "bz2", "xz", "zst", "zip", "none"),
        help="of every file (default: what its name ends in)",
    )
    for flag, day_first, month in (("--day-first", True, "Feb"), ("--month-first", False, "Jan")):
        meaning = f"01/02/2024 is in {month}; needed only if no date settles it"
        add(flag, dest="day_first", action="store_const", const=day_first, help=meaning)


def _separator(text: str) -> str:
    if not text or set(text) & set('"\r\n'):
        raise argparse.ArgumentTypeError(f"{text!r} cannot separate cells")
    return {"\\t": "\t", "tab": "\t", "space": " "}.get(text, text)


def _encoding(name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(), name).encoding
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding, such as cp1252") from None
