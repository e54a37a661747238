"""What the tests of the log reader share."""

import io

import pyarrow as pa
from pyarrow import parquet

from mc_modules.cli.logs import LogOptions, reader


def read_log(path, ids, numbers=(), time=None, **options):
    return reader.read_log([str(path)], ids, numbers, time, LogOptions(**options))


def as_parquet(**columns):
    parquet.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=3)
    return buffer.getvalue()
