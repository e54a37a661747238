"""Opens a log, whatever its compression and its encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import pyarrow as pa

from .log import LogError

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
_FORMATS = "Save the log as CSV, TSV or Parquet."


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """The file's content, decompressed."""
    if os.path.isdir(path):
        raise LogError("this is a folder. Name one file.")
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
        raise LogError(f"this is a spreadsheet or a document. {_FORMATS}")
    if len(names) != 1:
        raise LogError(f"this archive holds {len(names)} files. Unpack it and name one.")
    if archive.getinfo(names[0]).flag_bits & 1:
        raise LogError("this archive has a password. Unpack it first.")
    return names[0]


def first_bytes(path: str) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(4096)


@contextmanager
def open_text(path: str) -> Iterator[IO[str]]:
    """The file's text, with every line end as a line feed. Pass what is read to `repaired`."""
    encoding = _encoding(first_bytes(path))
    errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
    with open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, encoding, errors)


def repaired(text: str) -> str:
    """`text` without the marks of joined files, and with stray bytes read as Windows-1252."""
    if text.isascii():
        return text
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
        raise LogError(f"this is neither text nor Parquet. {_FORMATS}")
    if re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', start):
        raise LogError(f"this is JSON. {_FORMATS}")
    return "utf-8-sig"
