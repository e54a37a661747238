"""Reads a log of ratings for the demo: Parquet, or text with any of a few separators."""

import argparse
import io
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import torch
from pyarrow import csv, parquet

import mc_modules as mc

SEPARATORS = (b"\t", b",", b";", b"|", b" ")
CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--events", help="a CSV, TSV or Parquet file (default: MovieLens 100K)")
    for name in ("user", "item", "rating"):
        parser.add_argument(f"--{name}", default=name, help="a column's name, or its number from 1")
    parser.add_argument("--time", help="a column that orders the events")
    parser.add_argument("--liked", type=float, default=4, help="the lowest good rating")
    parser.add_argument("--day-first", action="store_true", default=None, help="01/02 is February")
    parser.add_argument("--month-first", action="store_false", default=None, dest="day_first")


def _table(path: Path, rating: str) -> pa.Table:
    """Text cells stay strings, so that no id is rounded or loses its leading zeros."""
    if path.is_dir():
        return parquet.read_table(path)
    data = pa.input_stream(path).read()  # it decompresses by the file's extension
    if data.startswith(b"PAR1"):
        return parquet.read_table(io.BytesIO(data))
    if b"::" in data.partition(b"\n")[0]:
        data = data.replace(b"::", b"\t")
    line = data.partition(b"\n")[0] + b"\n"
    parsing = csv.ParseOptions(delimiter=next((s for s in SEPARATORS if s in line), b",").decode())
    names = csv.read_csv(io.BytesIO(line), parse_options=parsing).column_names
    cell = names[int(rating) - 1] if rating.isdigit() and 0 < int(rating) <= len(names) else ""
    headless = re.fullmatch(r"\s*-?[\d.]+\s*", cell) is not None
    names = [str(number + 1) for number in range(len(names))] if headless else names
    reading = csv.ReadOptions(column_names=names, skip_rows=0 if headless else 1)
    strings = dict.fromkeys(names, pa.string())
    converting = csv.ConvertOptions(
        column_types=strings, strings_can_be_null=True, null_values=[""]
    )
    return csv.read_csv(io.BytesIO(data), reading, parsing, converting)


def _column(table: pa.Table, name: str) -> pa.ChunkedArray:
    if name in table.column_names:
        return table[name]
    if name.isdigit() and 0 < int(name) <= table.num_columns:
        return table[int(name) - 1]
    raise ValueError(f"it has no column {name!r}, only {', '.join(table.column_names)}")


def _readings(times: pa.ChunkedArray, day_first: bool | None) -> Iterator[pa.ChunkedArray]:
    """Each way in which all of these strings can be dates such as 31/12/2020 23:59."""
    times = pc.replace_substring_regex(times, "[.-]", "/")
    orders = {True: ["%d/%m/%Y"], False: ["%m/%d/%Y"], None: ["%d/%m/%Y", "%m/%d/%Y"]}[day_first]
    for order in ("%Y/%m/%d", *orders):
        tries = [pc.strptime(times, order + clock, "s", error_is_null=True) for clock in CLOCKS]
        if not (reading := pc.coalesce(*tries)).null_count:
            yield reading


def _sortable(times: pa.ChunkedArray, day_first: bool | None) -> pa.ChunkedArray:
    if times.type not in (pa.string(), pa.large_string()):
        return times
    for kind in (pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        try:
            return times.cast(kind)
        except pa.ArrowInvalid:
            continue
    readings = list(_readings(times, day_first))
    if not readings:
        raise ValueError(f"its times, such as '{times[0]}', are not all numbers or all dates")
    if readings[0] != readings[-1]:
        raise ValueError("its dates can be read in two ways. Pass --day-first or --month-first")
    return readings[0]


def read(path: Path, args: argparse.Namespace) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """User and item ids, and labels of 0 or 1, in the order of time. Skips incomplete lines."""
    table, roles = _table(path, args.rating), ("user", "item", "rating", "time")
    wanted = {role: getattr(args, role) for role in roles if getattr(args, role)}
    events = pa.table({role: _column(table, name) for role, name in wanted.items()}).drop_null()
    if args.time:
        events = events.take(pc.sort_indices(_sortable(events["time"], args.day_first)))
    labels = (torch.tensor(events["rating"].cast(pa.float64()).to_numpy()) >= args.liked).float()
    if len(labels.unique()) < 2:
        raise ValueError(f"it needs ratings on both sides of {args.liked:g}. Set --liked")
    return {role: mc.hash_ids(map(str, events[role].to_pylist())) for role in roles[:2]}, labels
