"""Parses ids, never through a float. One cell of text makes the whole column text."""

import re
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...string_ids import hash_to_array
from .cells import NO_TEXT, CellError, Parser, cast, first_where, plain_digits, without
from .log import Column, LogError, quoted

_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([ ,'])\d{3}(\1\d{3})*(\.00?)?|[1-9]\d{0,2}(\.\d{3}){2,}")
_NUMBER = re.compile(r"[-+]?\d{1,40}([.,]\d{0,40})?(?P<exponent>[eE][-+]?\d{1,2})?", re.ASCII)
_ZERO_DECIMALS = r"^(-?\d+)(\.0+|,00?|,0{4,})$"  # 17,000 is not 17
_KEPT_AS_TEXT = r"""^(?:="(-?\d+)"|'(-?\d+))$"""  # how exports stop a spreadsheet from rounding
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


class HoldsText(Exception):
    """A column that was read as integers has to be read again, as text."""

    def __init__(self, column: Column, example: str | bytes) -> None:
        super().__init__(column, example)
        self.column, self.example = column, example


class IntegerIds(Parser):
    """Whole numbers from -2^63 to 2^64 - 1, as the int64 with the same 64 bits."""

    def __init__(self, column: Column) -> None:
        super().__init__(column)
        self._column = column
        self._chunks: list[np.ndarray] = []
        self._fraction: str | None = None
        self._padded: set[str] | None = set()  # a few long ids, while all of them end in zeros

    def add(self, cells: pa.Array) -> None:
        if pa.types.is_integer(cells.type):
            self._chunks.append(cells.to_numpy().astype(np.int64))
        elif pa.types.is_floating(cells.type):
            self._chunks.append(_from_floats(cells.to_numpy()))
        elif pa.types.is_string(cells.type):
            self._chunks.append(self._from_strings(cells))
            self._watch_for_padding(cells)
        elif pa.types.is_binary(cells.type):
            raise HoldsText(self._column, cells[0].as_py())
        else:
            raise self.wrong_type(cells, "one id a row")

    def finish(self) -> np.ndarray:
        if self._fraction:  # only now, since a later cell could have made the column text
            raise LogError(
                f"{self.label} holds {quoted(self._fraction)}, and ids are whole numbers or text. "
                "Name another column, or remove the thousands separators."
            )
        if self._padded and len(self._padded) >= _FEWEST_PADDED:
            self.notes.append(
                f"The ids of {self.label} may have been rounded by a spreadsheet: all the long "
                f"ones end in zeros after 15 digits, like {min(self._padded)}."
            )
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
        if (ids := _cast_digits(cells)) is not None:
            return ids
        cells = pc.replace_substring_regex(plain_digits(cells), _ZERO_DECIMALS, r"\1")
        if (ids := _cast_digits(cells)) is not None:
            return ids
        cells = pc.replace_substring_regex(cells, _KEPT_AS_TEXT, r"\1\2")
        if (ids := _cast_digits(cells)) is not None:
            return ids
        encoded = cells.dictionary_encode()
        distinct = [self._exact(cell) % 2**64 for cell in encoded.dictionary.to_pylist()]
        return np.array(distinct, np.uint64).view(np.int64)[encoded.indices.to_numpy()]

    def _exact(self, cell: str) -> int:
        digits = re.sub(r"\.00?$|[ ,'.]", "", cell) if _GROUPED.fullmatch(cell) else cell
        if not (match := _NUMBER.fullmatch(digits)):
            raise HoldsText(self._column, cell)
        number = Decimal(digits.replace(",", "."))
        if match["exponent"]:
            if not re.search("[-+.,]", cell):  # as 12e45, which is also a hexadecimal id
                raise HoldsText(self._column, cell)
            self._check_exponent(cell, number)
        if number != int(number):
            self._fraction = self._fraction or cell
        if not -(2**63) <= number < 2**64:
            raise HoldsText(self._column, cell)
        return int(number)

    def _check_exponent(self, cell: str, number: Decimal) -> None:
        lacks_digits = int(number.as_tuple().exponent) > 0
        if abs(number) >= (_ROUNDED_FROM if lacks_digits else 2**53):
            raise CellError(cell, _ROUNDED)
        if lacks_digits and not self.notes:
            self.notes.append(
                f"The ids of {self.label} may have been rounded: some are written like {cell}."
            )


class TextIds(Parser):
    """Strings or bytes, through `hash_ids`."""

    def __init__(self, column: Column, example: str | bytes) -> None:
        super().__init__(column)
        self._chunks: list[np.ndarray] = []
        self.notes.append(
            f"The ids of {self.label} are text, such as {quoted(example)}, and go through "
            "mc_modules.hash_ids."
        )

    def clean(self, cells: pa.Array) -> pa.Array:
        return without(cells, NO_TEXT)

    def add(self, cells: pa.Array) -> None:
        encoded = cells.dictionary_encode()
        distinct = encoded.dictionary
        strings = _spellings(distinct) if pa.types.is_string(cells.type) else distinct.to_pylist()
        self._chunks.append(hash_to_array(strings)[encoded.indices.to_numpy()])

    def finish(self) -> np.ndarray:
        chunks, self._chunks = self._chunks, []
        return np.concatenate(chunks)


def _spellings(cells: pa.Array) -> list[str]:
    """Each id as it was before a program saved it in its own way."""
    if cell := first_where(cells, pc.match_substring_regex(cells, _ROUNDED_TEXT)):
        raise CellError(cell, _ROUNDED)
    strings = pc.replace_substring_regex(cells, r"^(\d+)\.0$", r"\1").to_pylist()
    if pc.all(pc.string_is_ascii(cells)).as_py():
        return strings
    return [unicodedata.normalize("NFC", string).replace("\xa0", " ") for string in strings]


def _cast_digits(cells: pa.Array) -> np.ndarray | None:
    # Arrow would also take 0x1F, and make it the same id as 31.
    if not pc.all(pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-"))).as_py():
        return None
    for type_ in (pa.uint64(), pa.int64()):
        if (ids := cast(cells, type_)) is not None:
            return ids.view(np.int64)
    return None


def _from_floats(values: np.ndarray) -> np.ndarray:
    exact_below = 2.0 ** (np.finfo(values.dtype).nmant + 1)
    for wrong, problem in (
        (np.abs(values) >= exact_below, _ROUNDED),
        (values != np.floor(values), "is not a whole number. Name another column."),
    ):
        if wrong.any():
            raise CellError(values[wrong.argmax()].item(), problem)
    return values.astype(np.int64)
