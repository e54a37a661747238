"""Ids stay exact, and numbers and dates are read in any spelling that is not ambiguous."""

import random
import uuid
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mc_modules import hash_ids
from mc_modules.cli.logs import files
from mc_modules.cli.logs.cells import LogError
from mc_modules.core.hashing import signed

from .logs import as_parquet, read_log


@pytest.fixture(scope="module", params=[1, files.BLOCK_CHARACTERS], ids=["by row", "at once"])
def column(request, write):
    """Writes cells as column `x`, beside their positions `at`."""

    def column(cells):
        return write("at\tx\n" + "".join(f"{at}\t{cell}\n" for at, cell in enumerate(cells)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "BLOCK_CHARACTERS", request.param)
        yield column


def ids(path):
    return read_log(path, ["x"]).ids[0].tolist()


def order(path, **options):
    return read_log(path, ["at"], [], "x", **options).ids[0].tolist()


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(
            st.integers(-(2**63), 2**64 - 1) | st.sampled_from([2**53 + 1, 2**63, 17_000]),
            st.sampled_from(["{}", "{}.0", "{},00", "{:,}", "{:+}", "{:025}", " {} ", "'{}"]),
        ),
        min_size=1,
        max_size=6,
    )
)
def test_every_64_bit_id_is_exact_in_every_spelling(column, spelled):
    path = column(spelling.format(id_) for id_, spelling in spelled)
    assert ids(path) == [signed(id_) for id_, _ in spelled]


@pytest.mark.parametrize("cell", ["85123A", "0x1F", "12e45", str(2**64), "1.2.3"])
def test_one_cell_of_text_sends_the_whole_column_through_hash_ids(column, cell):
    path = column(["17850", "17850.0", "007", "1.5", "NA", cell])
    assert ids(path) == hash_ids(["17850", "17850", "007", "1.5", "NA", cell]).tolist()


@pytest.mark.parametrize("first", ["5", "abc"])
@pytest.mark.parametrize("cell", ["1.23457E+17", "1,23457E+11", "1.2345678901234568e+16"])
def test_rounded_ids_are_refused(column, first, cell):
    with pytest.raises(LogError, match=r"data row 2, column 'x': .* has rounded"):
        ids(column([first, cell]))


def test_short_ids_with_an_exponent_are_read_and_noted(column):
    log = read_log(column(["1e+05", "100000"]), ["x"])
    assert log.ids[0].tolist() == [100_000, 100_000]
    assert "may have been rounded" in log.notes[0]


def test_ids_that_a_spreadsheet_padded_with_zeros_are_noted(column):
    padded = ["5", "1234567890123450000", "987654321098765000", "1111111111111110000"]
    assert "may have been rounded by a spreadsheet" in read_log(column(padded), ["x"]).notes[0]
    assert read_log(column([*padded, "1234567890123456789"]), ["x"]).notes == []


def test_ids_that_an_export_shielded_from_spreadsheets_are_numbers(column):
    assert ids(column([f'="{2**53 + 1}"', "5"])) == [2**53 + 1, 5]


def test_fractions_are_not_ids(column):
    with pytest.raises(LogError, match=r"holds '17\.850', and ids are whole numbers"):
        ids(column(["5", "17.850"]))


def test_parquet_ids_are_exact_or_refused(write):
    key = uuid.UUID(int=5).bytes
    for cells, expected in [
        (pa.array([2**64 - 1, None, 2**53 + 1], pa.uint64()), [-1, 2**53 + 1]),
        (pa.array([17850.0, float("nan"), None]), [17850]),
        (pa.array([Decimal(2**63 + 1)], pa.decimal128(24, 2)), [signed(2**63 + 1)]),
        (pa.array(["12", " 7"], pa.large_string()), [12, 7]),
        (pa.array([key], pa.binary(16)), hash_ids([key]).tolist()),
    ]:
        assert ids(write(as_parquet(x=cells))) == expected
    for cells in (pa.array([2.0**53]), pa.array([2.0**24], pa.float32())):
        with pytest.raises(LogError, match="has rounded"):
            ids(write(as_parquet(x=cells)))
    with pytest.raises(LogError, match="not a whole number"):
        ids(write(as_parquet(x=[1.5])))


@pytest.mark.parametrize(
    "cells",
    [
        ["1234", "2.5", "-3"],
        ["1,234", "2.5", "-3"],
        ["1.234", "2,5", "-3"],
        ["1\xa0234", "2,5", "\N{MINUS SIGN}3"],
        ["1.234E+03", "+2.5", "-3."],
    ],
)
def test_any_cell_settles_the_decimal_mark(column, cells):
    assert read_log(column(cells), ["at"], ["x"]).numbers[0].tolist() == [1234, 2.5, -3]


@pytest.mark.parametrize(
    "cells, cause",
    [
        (["1,234", "5"], "decimals or thousands"),
        (["1.5", "2,5"], "do not fit one format"),
        (["1", "about 4"], "data row 2, column 'x': 'about 4' is not a finite number"),
        (["inf"], "not a finite number"),
    ],
)
def test_doubtful_numbers_are_refused(column, cells, cause):
    with pytest.raises(LogError, match=cause):
        read_log(column(cells), ["at"], ["x"])


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%f%z",
        "%Y-%m-%d %H:%M:%S,%f UTC",
        "%Y/%m/%d %H:%M:%S",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%y %I:%M:%S %p",
        "%d %b %Y %H.%M.%S",
        "%Y%m%dT%H%M%S%z",
        "%a %b %d %Y %H:%M:%S GMT%z (Local Time)",
        "%A, %B %d, %Y %H:%M:%S",
        "%d/%b/%Y:%H:%M:%S %z",
        "%a %b %d %H:%M:%S %z %Y",
        "%a %d.%m.%Y %H:%M:%S",
        "%Y年%m月%d日 %H:%M:%S",
    ],
)
def test_dates_sort_as_their_instants(column, spelling):
    draw = random.Random(spelling).randrange
    drawn = [(draw(span), draw(-20, 21)) for span in (10**8, 10**5, 10**5, 100) for _ in range(4)]
    drawn.append((20 * 86_400, 0))  # a day past the twelfth
    start = datetime(2023, 1, 1, tzinfo=timezone.utc)
    zones = [timezone(timedelta(minutes=30 * half * ("%z" in spelling))) for _, half in drawn]
    times = [start + timedelta(seconds=seconds) for seconds, _ in drawn]
    cells = [
        time.astimezone(zone).strftime(spelling) for time, zone in zip(times, zones, strict=True)
    ]
    assert order(column(cells)) == sorted(range(len(times)), key=times.__getitem__)


def test_day_or_month_first_is_asked_only_where_it_changes_the_order(column):
    assert order(column(["2/1/2024", "1/1/2024"])) == [1, 0]
    path = column(["01/02/2024", "02/01/2024"])
    with pytest.raises(LogError, match=r"'01/02/2024' .* --day-first or --month-first"):
        order(path)
    assert (order(path, day_first=True), order(path, day_first=False)) == ([1, 0], [0, 1])


def test_no_date_is_read_in_another_order_than_its_column(column):
    with pytest.raises(LogError, match="do not fit one format"):
        order(column(["13/01/2024", "01/14/2024"]))
    with pytest.raises(LogError, match="'01/14/2024' is not a date"):
        order(column(["01/14/2024"]), day_first=True)
    assert order(column(["2024/02/01", "2024/01/02"]), day_first=True) == [1, 0]


def test_a_short_year_is_never_placed_silently(column):
    with pytest.raises(LogError, match="several orders"):
        order(column(["24-02-13", "24-01-14"]))
    assert order(column(["24-02-13", "24-01-14"]), day_first=True) == [0, 1]
    assert order(column(["99-02-13", "99-01-14"])) == [1, 0]
    notes = read_log(column(["24/02/13", "24/01/14"]), ["at"], [], "x").notes
    assert notes == ["Took the year to come last in '24/02/13'."]


def test_named_zones_order_the_hour_that_clocks_repeat(column):
    cells = ["2024-11-03 01:10 EST", "2024-11-03 01:50 EDT", "2024-11-03 06:00 UTC"]
    assert order(column(cells)) == [1, 2, 0]


def test_numeric_times_sort_by_value_to_the_nanosecond(column):
    assert order(column([1_700_000_000_000_000_001, 1_700_000_000_000_000_000, 9])) == [2, 1, 0]
    assert order(column(["45322,75", "45322,5", "9"])) == [2, 1, 0]


@pytest.mark.parametrize(
    "cell",
    [
        "yesterday",
        "2024-02-30",
        "2024-01-01 25:00",
        "13:15:00",
        "Jan 31 13:45",
        "240131",
        "2024-01-31 13:45 XYZ",
    ],
)
def test_a_cell_that_is_no_date_is_named(column, cell):
    with pytest.raises(LogError, match=f"data row 2, column 'x': '{cell}' is not a date"):
        order(column(["2024-01-31", cell]))
