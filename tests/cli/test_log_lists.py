"""Each id of a list is an event, and a column of lists is never hashed whole by accident."""

import csv
import io
import json

import pyarrow as pa
import pytest

from mc_modules import hash_ids
from mc_modules.cli.logs.cells import LogError

from .logs import as_parquet, read_log

LISTS, TIMES = [[7, 2**53 + 1, 7], [], [5], None, [101, 205]], [3, 0, 1, 0, 2]
IN_TIME_ORDER = [5, 101, 205, 7, 2**53 + 1, 7]


def as_csv(cells, times=None):
    writer = csv.writer(buffer := io.StringIO())
    writer.writerows([("time", "x"), *zip(times or range(len(cells)), cells, strict=True)])
    return buffer.getvalue()


@pytest.mark.parametrize(
    "separator, spell",
    [
        (" ", lambda ids: "  ".join(map(str, ids))),
        ("|", lambda ids: "".join(f"{id_}|" for id_ in ids)),
        (",", str),
        (",", lambda ids: json.dumps(list(map(str, ids)))),
        (",", lambda ids: "{" + ",".join(map(str, ids)) + "}"),
    ],
)
def test_text_is_split_at_the_separator(write, separator, spell):
    path = write(as_csv(["NULL" if ids is None else spell(ids) for ids in LISTS], TIMES))
    for column in ("x", 2):
        log = read_log(path, [column], [], 1, list_separator=separator)
        assert (log.ids[0].tolist(), log.skipped) == (IN_TIME_ORDER, 2)


@pytest.mark.parametrize(
    "content",
    [
        as_parquet(x=LISTS, time=TIMES),
        as_parquet(x=pa.array(LISTS, pa.large_list(pa.uint64())), time=TIMES),
        as_parquet(x=[ids and [[None], ids] for ids in LISTS], time=TIMES),
        "\n".join(json.dumps({"x": x, "time": t}) for x, t in zip(LISTS, TIMES, strict=True)),
    ],
    ids=["list", "large list", "nested, with nulls", "json"],
)
def test_typed_lists_need_no_option(write, content):
    log = read_log(write(content), ["x"], [], "time")
    assert (log.ids[0].tolist(), log.skipped) == (IN_TIME_ORDER, 2)


@pytest.mark.parametrize("separator", [" ", ",", "|"])
@pytest.mark.parametrize("header", ["", "x\n"])
def test_a_file_of_baskets_is_one_column(write, separator, header):
    path = write(header + "1 2 3\n4 5\n6 7\n8\n9 1 2 3\n".replace(" ", separator))
    log = read_log(path, [1], list_separator=separator)
    assert log.ids[0].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3]


def test_a_bad_id_in_a_list_is_reported_with_its_row(write):
    with pytest.raises(LogError, match=r"data row 3, column 'x': '1\.23457E\+17' .* rounded"):
        read_log(write(as_csv(["1 2 3", "4", "5 1.23457E+17"])), ["x"], list_separator=" ")


@pytest.mark.parametrize(
    "cells, separator",
    [
        (["N12 N7 N93", "N5 N6 N7"], " "),
        (["N12-1 N7-0", "N5-0 N6-0 N7-1"], " "),
        (["12 7 93", "5", "8 1"], " "),
        (["0 0 0 4 9", "0 1 2 3 4"], " "),
        (["B00004 0439136369", "B00ABC12"], " "),
        (["12,7,93", "5"], ","),
        (["[12, 7]", "[5, 6]"], ","),
        (["['red', 'blue']", "['green']"], ","),
        (["Drama", "War", "Drama|War", "Crime|Drama|War", "Crime"], "|"),
    ],
    ids=str,
)
def test_clear_lists_are_refused_with_the_option_that_reads_them(write, cells, separator):
    path = write(as_csv(cells))
    with pytest.raises(LogError) as error:
        read_log(path, ["x"])
    assert f"Split them with --list-separator {separator!r}" in str(error.value)
    assert read_log(path, ["x"], list_separator="").ids[0].tolist() == hash_ids(cells).tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ["Toy Story (1995)", "Apollo 13 (1995)", "Heat (1995)", "Good, the Bad, The (1966)"],
        ["red shoes", "red hat", "blue shoes", "blue hat", "red", "blue", "hat", "shoes"],
        ["Lee, Ann", "Roy, Ann", "Lee, Bo", "Roy, Bo", "Lee, Cy", "Roy, Cy"],
        ["[REC] 2", "[500] Days"],
        ["2024-01-31 13:45", "2024-02-01 09:00"],
        ["toys", "toys|cars", "toys|cars|red", "books"],
        [*(f"sku{at}" for at in range(99)), "sku1 sku2"],
    ],
    ids=lambda cells: cells[0],
)
def test_titles_and_keys_are_ids(write, cells):
    assert read_log(write(as_csv(cells)), ["x"]).ids[0].tolist() == hash_ids(cells).tolist()


@pytest.mark.parametrize("cells", [["12|7", "5|6"], ["101 205", "307"]], ids=str)
def test_cells_that_might_be_lists_are_noted(write, cells):
    log = read_log(write(as_csv(cells)), ["x"])
    assert len(log.ids[0]) == 2 and "--list-separator" in " ".join(log.notes)


def test_the_command_reads_a_history_column(command, write):
    path = write("1\tU1\t11/15/2019 9:05:58 AM\tN12 N7 N93\n2\tU2\t11/14/2019 1:00:00 PM\tN7\n")
    usual = ("size", path, "--column", 4, "--time-column", 3, "--rows", 2, "--json")
    assert "holds lists of ids, such as 'N12 N7 N93'" in command(*usual)[2]
    for separator, counts in [("space", (4, 3)), ("none", (2, 2))]:
        result = json.loads(command(*usual, "--list-separator", separator)[1])
        assert (result["events"], result["distinct_ids"]) == counts
