"""Reads columns of ids from event logs: delimited text, JSON Lines or Parquet."""

from .columns import LogError
from .reader import Log, read_log

__all__ = ["Log", "LogError", "read_log"]
