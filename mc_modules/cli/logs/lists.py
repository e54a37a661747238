"""Splits cells that hold lists of ids, and recognises such cells where no one asked for that."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import NO_TEXT, without
from .columns import LogError, quoted

ADVICE = "If the cells are lists of ids, give --list-separator."
_SEPARATORS = (",", ";", "|", "^", "\x02", " ")
_BRACKETS = r"^\[(.*)\]$|^\{(.*)\}$|^\((.*)\)$"
_CODE = re.compile(r"([A-Za-z_]*)[\w:.-]*\d[\w:.-]*", re.ASCII)  # N12, 17 or B00x9, and its prefix


def flattened(cells: pa.Array, separator: str | None) -> tuple[pa.Array, np.ndarray]:
    """The ids in `cells`, and the cell that each came from. Typed lists need no separator."""
    rows = np.arange(len(cells))
    if separator and pa.types.is_string((cells := without(cells, NO_TEXT)).type):
        bare = pc.replace_substring_regex(cells, f"(?s){_BRACKETS}", r"\1\2\3")
        cells = pc.split_pattern(bare, separator)
    while re.match(r"\w*list", str(cells.type)):
        rows = rows.repeat(pc.list_value_length(cells).fill_null(0).to_numpy())
        cells = cells.flatten()
    if separator and pa.types.is_string(cells.type):
        cells = pc.utf8_trim(cells, " '\"")
    return cells, rows


def sample(distinct: list[str]) -> list[str]:
    """The starts of a few of one batch's distinct cells, for `check`."""
    return [cell[:200] for cell in distinct[:: len(distinct) // 100 + 1]]


def check(cells: list[str], label: str) -> list[str]:
    """Refuse cells that are clearly lists of ids. Returns a note if they only might be."""
    cells = list(dict.fromkeys(cells[:: len(cells) // 1000 + 1]))
    notes: list[str] = []
    for separator in _SEPARATORS:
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
            notes.append(f"Took {quoted(example)} for one id. {ADVICE}")
    return notes
