"""A parser of arguments that drops none: argparse's own lets the last of a repeated option win."""

import argparse
from functools import partial
from typing import Any

_GIVEN = "_given"  # the namespace's record of the option that has set each destination


class _Once(argparse.Action):
    """Stores a value. A repeat adds to a list, and is refused for anything else."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        given = vars(namespace).setdefault(_GIVEN, {})
        if self.dest in given and self.nargs in ("+", "*"):
            values = [*getattr(namespace, self.dest), *values]
        elif given.get(self.dest) is self:
            raise argparse.ArgumentError(self, "it is given twice, and can be given once")
        elif self.dest in given:
            raise argparse.ArgumentError(self, f"not with {given[self.dest].option_strings[0]}")
        given[self.dest] = self
        setattr(namespace, self.dest, self.const if self.nargs == 0 else values)


class Parser(argparse.ArgumentParser):
    """An option that is given twice counts twice, or is refused."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, options in {
            None: {},
            "store_const": {"nargs": 0},
            "store_true": {"nargs": 0, "const": True, "default": False},
            "store_false": {"nargs": 0, "const": False, "default": True},
        }.items():
            self.register("action", name, partial(_Once, **options))  # type: ignore[arg-type]
