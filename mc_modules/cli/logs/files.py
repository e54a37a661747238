"""Finds a log's files, and reads them as bytes or as blocks of lines."""

import bz2
import codecs
import glob
import gzip
import io
import json
import lzma
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO

import pyarrow as pa

from . import LogOptions
from .cells import UNDECODED, LogError, quoted

LONGEST_LINE = BLOCK_CHARACTERS = 4_000_000
FORMATS = "Save the log as CSV, TSV, JSON Lines or Parquet."
NOT_TEXT = (
    "this is neither text nor Parquet. If it is compressed, and its name does not say how, give "
    f"--compression. Unpack a tar archive first. Or else: {FORMATS}"
)

# Bytes that do not decode are marked, and refused only in a column that is read.
codecs.register_error("mc_modules.mark", lambda error: (UNDECODED, error.end))


def listed(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """The files at `paths`, each once, and the repeats. A folder's come in order of name."""
    found = []
    for path in paths:
        parts = [path]
        if os.path.isdir(path):  # Spark and its like keep their own files under . and _
            names = glob.glob("**", root_dir=path, recursive=True)
            parts = [os.path.join(path, name) for name in names if "/_" not in f"/{name}"]
            parts = sorted((part for part in parts if not os.path.isdir(part)), key=_natural)
        if not parts or not os.path.exists(path):
            raise LogError(f"{path}: {'No such file or folder' if parts else 'it has no files'}.")
        found += parts
    for path in found:
        if os.path.exists(path) and not os.path.isfile(path):
            raise LogError(f"{path}: a pipe cannot be read twice. Save the log to a file first.")
    distinct = list({os.path.realpath(path): path for path in found}.values())
    return distinct, list(Counter(found) - Counter(distinct))


def _natural(name: str) -> str:
    """Sorts day_9 before day_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _open_only_member(path: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise LogError(f"this archive holds {len(names)} files. Unpack it first.")
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # a password, or a method that Python lacks
            raise LogError(f"this archive cannot be opened ({error}). Unpack it first.") from None


_OPENERS: dict[str, Callable] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": partial(pa.input_stream, compression="zstd"),
    "zip": _open_only_member,
}


@contextmanager
def open_bytes(path: str, options: LogOptions) -> Iterator[IO[bytes]]:
    """The file's content, decompressed as the options say, or else as its name does."""
    kind = options.compression or path.rpartition(".")[2].lower()
    opener = _OPENERS.get(kind if os.path.getsize(path) else "none", partial(open, mode="rb"))
    try:
        with opener(path) as stream:
            yield stream
    except (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        if getattr(error, "errno", None):  # the system's, and not the decompressor's
            raise
        raise LogError(
            f"the file is damaged or cut short ({error}). If it is not compressed as .{kind}, say "
            "how it is with --compression."
        ) from error


def blocks(path: str, options: LogOptions, size: int | None = None) -> Iterator[str]:
    """The file's text, in whole lines that end outside a quoted cell, with line feeds for ends."""
    with open_bytes(path, options) as stream:
        encoding = options.encoding or json.detect_encoding(stream.read(4))  # UTF-8, 16 or 32
    if not options.encoding and encoding.endswith(("-le", "-be")):  # no byte-order mark says so
        raise LogError(f"{NOT_TEXT} If it is {encoding} text, give --encoding {encoding}.")
    with open_bytes(path, options) as stream:
        text = io.TextIOWrapper(stream, encoding, "mc_modules.mark")
        while block := text.read(size or BLOCK_CHARACTERS):
            head, end, line = block.rpartition("\n")
            parts, room = [head + end + _whole(line, text)], LONGEST_LINE
            quotes = parts[0].count('"')
            while quotes % 2 and room > 0 and (line := _whole("", text)):
                parts.append(line)
                quotes, room = quotes + line.count('"'), room - len(line)
            yield "".join(parts).replace("\ufeff", "")  # joined files each bring a byte-order mark


def _whole(start: str, text: IO[str]) -> str:
    """The line that begins with `start`. Never reads beyond the limit."""
    line = start + text.readline(LONGEST_LINE + 1 - len(start))
    if len(line.removesuffix("\n")) > LONGEST_LINE:
        raise LogError(
            f"the line {quoted(line)} is longer than {LONGEST_LINE:,} characters. Put each event "
            "on a line of its own."
        )
    return line
