"""The `mc-modules` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from ..files import shown
from . import doctor, inspect, size
from .arguments import Parser
from .console import CommandError

# A command is a module with a docstring for its help, `add_arguments(parser)` and `run(args)`.
# It imports torch, numba and pyarrow inside `run` only, which keeps `--help` instant.
COMMANDS = {"size": size, "inspect": inspect, "doctor": doctor}


class _UsageError(Exception):
    """The arguments do not parse."""


class _Parser(Parser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{self.prog}: {message} (see {self.prog} --help)")


def _version() -> str:
    try:
        return metadata.version("mc-modules")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mc-modules", description="Tools for managed-collision tables.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary, _, details = str(command.__doc__).partition("\n\n")
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=details)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = sys.argv[1:] if argv is None else argv

    def fail(message: str, status: int = 1) -> int:
        values = (each.partition("=")[2] for each in arguments if each.startswith("-"))
        for typed in sorted([*arguments, *values], key=len, reverse=True):  # argparse quotes them
            message = message.replace(repr(typed), repr(shown(typed))).replace(typed, shown(typed))
        print(" ".join(message.splitlines()), file=sys.stderr)
        return status

    try:
        args = _parser().parse_args(arguments)
    except _UsageError as error:
        return fail(str(error), 2)
    if isinstance(sys.stdout, io.TextIOWrapper):  # reports quote cells, whatever the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`; Python would flush again at exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CommandError, OSError) as error:
        return fail(f"mc-modules {args.command}: {error}")
    except ImportError as error:
        return fail(
            f"mc-modules {args.command}: an import failed ({error}). Run: mc-modules doctor"
        )
    except MemoryError:
        return fail(f"mc-modules {args.command}: out of memory.")
    except KeyboardInterrupt:
        return 130
