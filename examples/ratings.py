"""Reads a log of ratings for the examples, with the reader of `mc-modules size`."""

import argparse
from pathlib import Path

import torch

import mc_modules as mc
from mc_modules.cli.logs import LogOptions, add_log_options
from mc_modules.cli.logs.reader import read_log


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--events", help="a CSV, TSV or Parquet file (default: MovieLens 100K)")
    for name in ("user", "item", "rating"):
        parser.add_argument(f"--{name}", default=name, help="a column's name, or its number from 1")
    parser.add_argument("--time", help="a column that orders the events")
    parser.add_argument("--liked", type=float, default=4, help="the lowest good rating")
    add_log_options(parser)


def read(path: Path, args: argparse.Namespace) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """User and item ids, and labels of 0 or 1, in the order of time. Skips incomplete lines."""
    options = LogOptions.from_args(args)
    log = read_log([str(path)], [args.user, args.item], [args.rating], args.time, options)
    labels = torch.from_numpy(log.numbers[0] >= args.liked).float()
    if len(labels.unique()) < 2:
        raise ValueError(f"{path}: it needs ratings on both sides of {args.liked:g}. Set --liked")
    # Ids that count up from 1 would hardly collide under `id % rows`, so all are scattered.
    users, items = (mc.hash_ids(map(str, ids.tolist())) for ids in log.ids)
    return {"user": users, "item": items}, labels
