"""Finds a log's files and opens them, whatever their compression and their encoding."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import pyarrow as pa

from .columns import LogError, quoted

LONGEST_LINE = BLOCK_CHARACTERS = 4_000_000
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, compression="zstd"),
}
# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A byte that is not UTF-8 is decoded to a lone surrogate, and then read as Windows-1252.
_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)
}
FORMATS = "Save the log as CSV, TSV, JSON Lines or Parquet."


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
    distinct = list({os.path.realpath(path): path for path in found}.values())
    return distinct, list(Counter(found) - Counter(distinct))


def _natural(name: str) -> str:
    """Sorts day_9 before day_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """The file's content, decompressed."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise LogError("a pipe cannot be read twice. Save the log to a file first.")
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(open(path, "rb"))
        magic = stream.read(10)
        stream.seek(0)
        if magic.startswith(b"PK\x03\x04"):
            archive = stack.enter_context(zipfile.ZipFile(stream))
            stream = stack.enter_context(archive.open(_only_member(archive)))
        for pattern, decompress in _DECOMPRESSORS.items():
            if re.match(pattern, magic):
                stream = stack.enter_context(decompress(path))
        yield stream


def _only_member(archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise LogError(f"this is a spreadsheet or a document. {FORMATS}")
    if len(names) != 1:
        raise LogError(f"this archive holds {len(names)} files. Unpack it first.")
    if archive.getinfo(names[0]).flag_bits & 1:
        raise LogError("this archive has a password. Unpack it first.")
    return names[0]


def blocks(path: str, size: int | None = None) -> Iterator[str]:
    """The file's text, in whole lines that end outside a quoted cell, with line feeds for ends."""
    with open_bytes(path) as stream:
        encoding = _encoding(stream.read(4096))
    with open_bytes(path) as stream:
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        text = io.TextIOWrapper(stream, encoding, errors)
        while block := text.read(size or BLOCK_CHARACTERS):
            head, end, line = block.rpartition("\n")
            parts, room = [head + end + _whole(line, text)], LONGEST_LINE
            quotes = parts[0].count('"')
            while quotes % 2 and room > 0 and (line := _whole("", text)):
                parts.append(line)
                quotes, room = quotes + line.count('"'), room - len(line)
            yield _repaired("".join(parts))


def _whole(start: str, text: IO[str]) -> str:
    """The line that begins with `start`. Never reads beyond the limit."""
    line = start + text.readline(LONGEST_LINE + 1 - len(start))
    if len(line.removesuffix("\n")) > LONGEST_LINE:
        raise LogError(
            f"the line {quoted(line)} is longer than {LONGEST_LINE:,} characters. Put each event "
            "on a line of its own."
        )
    return line


def _repaired(text: str) -> str:
    """`text` without byte-order marks, and with stray bytes read as Windows-1252."""
    try:
        text.encode()
    except UnicodeEncodeError:
        text = text.translate(_WINDOWS_1252)
    return text.replace("\ufeff", "")


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # UTF-16 without a mark: in mostly ASCII text, every other byte is zero.
    for encoding, low, high in (("utf-16-le", 0, 1), ("utf-16-be", 1, 0)):
        if start[high::2].count(0) > len(start) // 4 > 8 * start[low::2].count(0):
            return encoding
    controls = len(re.findall(rb"[\x00\x02-\x08\x0e-\x1a]", start))
    if controls > max(len(start) // 16, 1) or start[257:262] == b"ustar":
        raise LogError(f"this is neither text nor Parquet. {FORMATS}")
    return "utf-8"
