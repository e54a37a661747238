"""Parses ids and lists of ids, never through a float. One cell of text makes the column text.

17850, 17850.0, 017850, 17,850 and ="17850" are one id. Text is trimmed and put in form NFC.
"""

import re
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...string_ids import hash_to_array
from .cells import (
    NO_TEXT,
    NO_VALUE,
    UNDECODED,
    CellError,
    LogError,
    cast,
    cleaned,
    plain_digits,
    quoted,
    refuse,
)

_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([ ,'])\d{3}(\1\d{3})*(\.00?)?|[1-9]\d{0,2}(\.\d{3}){2,}")
_NUMBER = re.compile(r"[-+]?\d{1,40}([.,]\d{0,40})?(?P<exponent>[eE][-+]?\d{1,2})?", re.ASCII)
# 17.0, 17,00 but not 17,000, and the two ways in which exports stop a spreadsheet from rounding.
_DRESSED = r"""^(?:(-?\d+)(?:\.0+|,00?|,0{4,})|="(-?\d+)"|'(-?\d+))$"""
# Spreadsheets write numbers of twelve digits and more with an exponent, and drop digits.
_ROUNDED_FROM = 10**11
_ROUNDED_TEXT = r"^\d[.,]\d+[eE]\+(1[1-9]|[2-9]\d)$"
# Told to show every digit, they keep fifteen and pad with zeros.
_LONG, _PADDED = r"^-?[1-9]\d{16}", r"^-?\d{15}0+(\.0+)?$"
_FEWEST_PADDED = 3
_ROUNDED = (
    "is an id that a spreadsheet or a float has rounded, so different ids may have merged. "
    "Export the column again as text or as integers."
)
_IF_LISTS = "If the cells are lists of ids, give --list-separator."
_FRACTION = f"and ids are whole numbers or text. Remove any thousands separators. {_IF_LISTS}"
_THOUSANDS = f"were read as numbers with thousands separators. {_IF_LISTS}"
_EXPONENT = "may have been rounded, since they have an exponent."
_ALL_PADDED = "may have been rounded by a spreadsheet: all long ones end in zeros after 15 digits."
_LIST_SEPARATORS = (",", ";", "|", "^", "\x02", " ")
_BRACKETS = r"^\[(.*)\]$|^\{(.*)\}$|^\((.*)\)$"
_CODE = re.compile(r"([A-Za-z_]*)[\w:.-]*\d[\w:.-]*", re.ASCII)  # N12, 17 or B00x9, and its prefix


class HoldsText(Exception):
    """A column has this cell of text, and has to be read again."""

    def __init__(self, label: str, cell: str | bytes) -> None:
        self.label, self.cell = label, cell


class IntegerIds:
    """Whole numbers from -2^63 to 2^64 - 1, as the int64 with the same 64 bits."""

    empty = NO_VALUE

    def __init__(self, label: str) -> None:
        self.label = label
        self.notes: list[str] = []
        self._chunks: list[np.ndarray] = []
        self._examples: dict[str, str] = {}  # the first cell of each doubtful kind
        self._padded: set[str] | None = set()  # a few long ids, while all of them end in zeros

    def add(self, cells: pa.Array) -> None:
        cells = _checked(cells)
        if pa.types.is_binary(cells.type):
            raise HoldsText(self.label, cells[0].as_py())
        if pa.types.is_string(cells.type):
            self._chunks.append(self._from_strings(cells))
            self._watch_for_padding(cells)
        else:
            self._chunks.append(cells.to_numpy().astype(np.int64))

    def finish(self) -> np.ndarray:
        if cell := self._examples.get(_FRACTION):  # at the end: a later cell could have been text
            raise LogError(f"{self.label} holds {quoted(cell)}, {_FRACTION}")
        if self._padded and len(self._padded) >= _FEWEST_PADDED:
            self._examples[_ALL_PADDED] = min(self._padded)
        for doubt, cell in self._examples.items():
            self.notes.append(f"The ids of {self.label}, such as {quoted(cell)}, {doubt}")
        chunks, self._chunks = self._chunks, []
        return np.concatenate(chunks)

    def _watch_for_padding(self, cells: pa.Array) -> None:
        if self._padded is None or pc.max(pc.binary_length(cells)).as_py() <= 16:
            return
        long = cells.filter(pc.match_substring_regex(cells, _LONG))
        if pc.match_substring_regex(long, _PADDED).false_count:
            self._padded = None
        else:
            self._padded.update(long.unique()[:_FEWEST_PADDED].to_pylist())

    def _from_strings(self, cells: pa.Array) -> np.ndarray:
        if (ids := _cast_digits(cells)) is None:
            cells = pc.replace_substring_regex(plain_digits(cells), _DRESSED, r"\1\2\3")
            ids = _cast_digits(cells)
        if ids is None:
            encoded = cells.dictionary_encode()
            distinct = [self._exact(cell) % 2**64 for cell in encoded.dictionary.to_pylist()]
            ids = np.array(distinct, np.uint64)[encoded.indices.to_numpy()]
        return ids.view(np.int64)

    def _exact(self, cell: str) -> int:
        digits = cell
        if _GROUPED.fullmatch(cell):
            digits = re.sub(r"\.00?$|[ ,'.]", "", cell)
            self._examples.setdefault(_THOUSANDS, cell)
        match = _NUMBER.fullmatch(digits)
        if not match or (match["exponent"] and cell.isalnum()):  # 12e45 is also a hexadecimal id
            raise HoldsText(self.label, cell)
        number = Decimal(digits.replace(",", "."))
        lacks_digits = int(number.as_tuple().exponent) > 0
        if match["exponent"] and abs(number) >= (_ROUNDED_FROM if lacks_digits else 2**53):
            raise CellError(cell, _ROUNDED)
        if lacks_digits or number != int(number):
            self._examples.setdefault(_EXPONENT if lacks_digits else _FRACTION, cell)
        if not -(2**63) <= number < 2**64:
            raise HoldsText(self.label, cell)
        return int(number)


class TextIds:
    """Strings or bytes, through `hash_ids`. If `may_be_lists`, lists of ids are refused."""

    empty = NO_TEXT

    def __init__(self, label: str, example: str | bytes, may_be_lists: bool) -> None:
        self.label, self._may_be_lists = label, may_be_lists
        self.notes = [
            f"The ids of {label} are text, such as {quoted(example)}, and go through "
            "mc_modules.hash_ids."
        ]
        self._chunks: list[np.ndarray] = []
        self._sample: list[str] = []

    def add(self, cells: pa.Array) -> None:
        encoded = _checked(cells).dictionary_encode()
        if pa.types.is_binary(cells.type):
            distinct = encoded.dictionary.to_pylist()
        else:
            distinct = _spellings(encoded.dictionary.cast(pa.string()))
            if self._may_be_lists:
                self._sample += [cell[:200] for cell in distinct[:: len(distinct) // 100 + 1]]
        self._chunks.append(hash_to_array(distinct)[encoded.indices.to_numpy()])

    def finish(self) -> np.ndarray:
        self.notes += _check_for_lists(self._sample, self.label)
        chunks, self._chunks = self._chunks, []
        return np.concatenate(chunks)


def _checked(cells: pa.Array) -> pa.Array:
    """`cells` as integers, strings or bytes. Floats have to be exact."""
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy()
        refuse(cells, np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1), _ROUNDED)
        refuse(cells, values != np.floor(values), "is not a whole number. Name another column.")
        return pa.array(values.astype(np.int64))
    if not (pa.types.is_integer(cells.type) or cells.type in (pa.string(), pa.binary())):
        raise CellError(cells[0].as_py(), f"is {cells.type}, not an id. Name another column.")
    return cells


def _spellings(cells: pa.Array) -> list[str]:
    """Each id as it was before a program saved it in its own way."""
    refuse(cells, pc.match_substring_regex(cells, _ROUNDED_TEXT), _ROUNDED)
    strings = pc.replace_substring_regex(cells, r"^(\d+)\.0$", r"\1").to_pylist()
    if not pc.string_is_ascii(cells).false_count:
        return strings
    refuse(cells, pc.match_substring(cells, UNDECODED), "cannot be told from other ids.")
    return [unicodedata.normalize("NFC", string).replace("\xa0", " ") for string in strings]


def _cast_digits(cells: pa.Array) -> np.ndarray | None:
    # Arrow would also take 0x1F, and make it the same id as 31.
    if pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-")).false_count:
        return None
    return cast(cells, pa.uint64(), pa.int64())


def flattened(cells: pa.Array, separator: str | None) -> tuple[pa.Array, np.ndarray]:
    """The ids in `cells`, and the cell that each came from. Typed lists need no separator."""
    rows = np.arange(len(cells))
    if separator and pa.types.is_string((cells := cleaned(cells, NO_TEXT)).type):
        bare = pc.replace_substring_regex(cells, f"(?s){_BRACKETS}", r"\1\2\3")
        cells = pc.split_pattern(bare, separator)
    while re.match(r"\w*list", str(cells.type)):
        rows = rows.repeat(pc.list_value_length(cells).fill_null(0).to_numpy())
        cells = cells.flatten()
    if separator and pa.types.is_string(cells.type):
        cells = pc.utf8_trim(cells, " '\"")
    return cells, rows


def _check_for_lists(cells: list[str], label: str) -> list[str]:
    """Refuse cells that are clearly lists of ids. Returns a note if they only might be."""
    cells = list(dict.fromkeys(cells[:: len(cells) // 1000 + 1]))
    notes: list[str] = []
    for separator in _LIST_SEPARATORS:
        parts = [re.sub(r"""[][(){}'"]""", "", cell).split(separator) for cell in cells]
        if not (example := next((cell for cell in cells if separator in cell), None)):
            continue
        ids, lengths = [id_.strip() for each in parts for id_ in each], set(map(len, parts))
        prefixes = [code[1] for code in map(_CODE.fullmatch, ids) if code]
        codes = len(prefixes) >= 0.9 * len(ids)
        # A key of a few numbers, such as 12|7, always has as many. The words of titles are no ids.
        if 20 * sum(len(each) > 1 for each in parts) >= len(cells) and (
            all(re.match(r"""\[([]'"]|[-\d., ]+(]|$))""", cell) for cell in cells)
            or (codes and (len(lengths) > 1 or min(lengths) > 4))
            or (codes and len(set(prefixes)) == 1 and prefixes[0])
            or (separator != " " and len(lengths) > 1 and len(set(ids)) < len(cells))
        ):
            raise LogError(
                f"{label} holds lists of ids, such as {quoted(example)}. Split them with "
                f"--list-separator {separator!r}, or keep them whole with --list-separator none."
            )
        if codes and not notes:
            notes.append(f"Took {quoted(example)} for one id. {_IF_LISTS}")
    return notes
