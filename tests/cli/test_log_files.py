"""Files as people save them give the same answer as clean ones, or name what is wrong."""

import bz2
import csv
import gzip
import io
import lzma
import re
import tarfile
import tracemalloc
import zipfile
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mc_modules import hash_ids
from mc_modules.cli.logs import files
from mc_modules.cli.logs.cells import LogError

from .logs import as_parquet, read_log

HEADER = "user,item id,rating,time\n"
ROWS = "1,Café,4.5,30\n2,b,1,10\n3,c,2,20\n1,b,3,20\n"
CLEAN = HEADER + ROWS


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


PARQUET = as_parquet(
    User=pa.array([1, 2, 3, 1], pa.int16()),
    item_id=pa.array(["Café", "b", "c", "b"]).dictionary_encode(),
    rating=[4.5, 1, 2, 3],
    time=pa.array([30, 10, 20, 20], pa.timestamp("ms", "UTC")),
)
JSON_LINES = """\
{"user": 1, "item id": "Caf\\u00e9", "rating": 4.5, "time": 30}
{"time": 10, "user": "2", "item id": "b", "rating": 1, "unused": {"a": [true]}}

{"user": 3.0, "item id": "c", "rating": 2, "time": 2e1}
{"user": 1, "item id": "b", "rating": 3, "time": 20}"""
SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "pipes": CLEAN.replace(",", "|"),
    "double colons": CLEAN.replace(",", "::"),
    "aligned with spaces": CLEAN.replace("m i", "m_i").replace(",", "   "),
    "spaces around cells": CLEAN.replace(",", " , "),
    "quotes after spaces": re.sub(r"[^,\n]+", r' "\g<0>"', CLEAN),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in the data only": HEADER + ROWS.replace("\n", ",\n"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n2", "\n\n  \n,,,\n2") + ",,,\n\n",
    "title": "Ratings, by user\n\n" + CLEAN,
    "padded title": "Ratings,,,\n,,,\n" + CLEAN,
    "total": CLEAN + "Total,,10.5,\n\n",
    "closing remark": CLEAN + "\nExported on Monday\n",
    "psql": (HEADER + "--+--+--+--\n" + ROWS).replace(",", " | ") + "(4 rows)\n",
    "units": HEADER + "id,id,stars,s\n" + ROWS,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "joined files": "\ufeff" + CLEAN.replace("\n3", f"\n\ufeff{HEADER}3"),
    "capitals": HEADER.upper() + ROWS,
    "typed names": "user:token,item_id:token,rating:float,time:float\n" + ROWS,
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    "json lines": JSON_LINES,
    "json lines with remarks": f"```json\n// exported\n{JSON_LINES}\n```\n",
    "parquet": PARQUET,
}
COMPRESSED = {
    "gz": gzip.compress(CLEAN.encode("utf-16")),
    "bz2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(log=CLEAN),
    "jsonl.gz": gzip.compress(JSON_LINES.replace("\n", "\r\n").encode("utf-16")),
    "parquet.gz": gzip.compress(PARQUET),
}


def assert_is_the_clean_log(log):
    assert log.ids[0].tolist() == [2, 3, 1, 1]
    assert log.ids[1].tolist() == hash_ids(["b", "c", "b", "Café"]).tolist()
    assert log.numbers[0].tolist() == [1, 2, 3, 4.5]
    assert [column.dtype for column in log.ids + log.numbers] == ["int64", "int64", "float64"]
    assert log.skipped == 0


@pytest.mark.parametrize("name", SAME)
def test_columns_are_found_by_name_and_by_number(write, name):
    path = write(SAME[name])
    assert_is_the_clean_log(read_log(path, ["user", "item id"], ["rating"], "time"))
    assert_is_the_clean_log(read_log(path, [1, "2"], [3], 4))


@pytest.mark.parametrize("suffix", COMPRESSED)
def test_compression_follows_from_the_name_or_the_option(write, suffix):
    assert_is_the_clean_log(read_log(write(COMPRESSED[suffix], suffix.upper()), [1, 2], [3], 4))
    path, kind = write(COMPRESSED[suffix]), suffix.split(".")[-1]
    with pytest.raises(LogError, match=r"neither text nor Parquet.* give --compression"):
        read_log(path, [1])
    assert_is_the_clean_log(read_log(path, [1, 2], [3], 4, compression=kind))


def test_a_plain_file_can_have_the_name_of_a_compressed_one(write):
    assert_is_the_clean_log(read_log(write(PARQUET, "parquet.gz"), [1, 2], [3], 4))
    with pytest.raises(LogError, match=r"not compressed as \.gz.* --compression"):
        read_log(write(CLEAN, "gz"), [1])
    assert_is_the_clean_log(read_log(write(CLEAN, "gz"), [1, 2], [3], 4, compression="none"))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zip"])
def test_a_truncated_archive_is_refused(write, suffix):
    with pytest.raises(LogError, match="cut short"):
        read_log(write(COMPRESSED[suffix][:-5], suffix), [1])


def test_an_archive_that_has_to_be_unpacked_says_so(write):
    with tarfile.open(path := write("", "tar.gz"), "w:gz") as archive:
        archive.add(write(CLEAN * 100))
    deflate64 = bytearray(zipped(log=CLEAN))  # as Windows packs large files
    deflate64[deflate64.index(b"PK\x01\x02") + 10] = 9
    for each in (path, write(zipped(a=CLEAN, b=CLEAN), "zip"), write(deflate64, "zip")):
        with pytest.raises(LogError, match="Unpack"):
            read_log(each, [1])


@pytest.mark.parametrize("text", [CLEAN, JSON_LINES.replace("\\u00e9", "é")], ids=["csv", "json"])
def test_another_encoding_is_asked_for_only_where_it_matters(write, text):
    path = write(text.encode("cp1252"))
    assert read_log(path, ["user"], [], "time").ids[0].tolist() == [2, 3, 1, 1]
    with pytest.raises(LogError, match=r"data row 1, column 2: 'Caf\?' .* give --encoding"):
        read_log(path, [2])
    assert_is_the_clean_log(read_log(path, [1, 2], [3], 4, encoding="cp1252"))


def test_utf_16_without_a_byte_order_mark_is_asked_for(write):
    path = write(CLEAN.encode("utf-16-be"))
    with pytest.raises(LogError, match="give --encoding utf-16-be"):
        read_log(path, [1])
    assert_is_the_clean_log(read_log(path, [1, 2], [3], 4, encoding="utf-16-be"))


def test_a_name_in_another_encoding_asks_for_it(write):
    with pytest.raises(LogError, match=r"no column 'größe'.* give --encoding"):
        read_log(write("größe,x\n1,2\n".encode("cp1252")), ["größe"])


def test_a_replacement_character_is_text_like_any_other(write):
    assert (
        read_log(write("id\na\ufffd\n"), ["id"]).ids[0].tolist() == hash_ids(["a\ufffd"]).tolist()
    )


@pytest.mark.parametrize("separator", [",", "\t", "::", " ", ";"])
@pytest.mark.parametrize("title", ["", "Ratings\n"])
def test_a_file_without_a_header_keeps_its_first_row(write, separator, title):
    assert_is_the_clean_log(read_log(write(title + ROWS.replace(",", separator)), [1, 2], [3], 4))


def test_a_separator_can_be_given(write):
    path = write(CLEAN.replace(",", "<>"))
    assert_is_the_clean_log(read_log(path, [1, 2], [3], 4, separator="<>"))


@pytest.mark.parametrize("column", ["item", 1])
def test_one_column_of_numbers_can_have_a_title_and_repeat_its_header(write, column):
    path = write("My items\n\nitem\n5\n6\n7\nitem\n5\n(4 rows)\n")
    assert read_log(path, [column]).ids[0].tolist() == [5, 6, 7, 5]


def test_reading_again_as_text_finds_the_same_header(write):
    path = write("item\nitem\nitem\n5-1\n6-2\n")
    assert read_log(path, [1]).ids[0].tolist() == hash_ids(["5-1", "6-2"]).tolist()


def test_words_that_could_be_ids_are_kept(write):
    for content, words in [
        ("id\nen\nid\nfr\ntotal\n", ["en", "id", "fr", "total"]),
        ("id,x\na,1\ntotal,2\nb c,3\n", ["a", "total", "b c"]),
    ]:
        assert read_log(write(content), ["id"]).ids[0].tolist() == hash_ids(words).tolist()


def test_one_column_of_words_is_not_split_at_spaces(write):
    expected = hash_ids(["Ann Lee", "Ann Roy"]).tolist()
    assert read_log(write("name\nAnn Lee\nAnn Roy\n"), ["name"]).ids[0].tolist() == expected
    assert read_log(write("Ann Lee\nAnn Roy\n"), [1]).ids[0].tolist() == expected


@pytest.mark.parametrize(
    "content, note",
    [
        ("Title\n1,2\n3,4\n", "Ignored 1 line(s) above the data: 'Title'"),
        ("a,b\n1,2\n3,4\n", "Took 'a,b' for a header"),
        ("a,b\nc,d\n", "Took the first row for data"),
        ("1,2\n3,4\nTotal,6\n", "Ignored the last line: 'Total,6'"),
        ("a 1\nb 2\n", "Spaces were taken"),
        ('1,"a\nb\nc"\n4,d\n5,e\n6,f\n', "2 line break(s) are inside quoted cells"),
    ],
)
def test_guesses_are_noted(write, content, note):
    assert note in " ".join(read_log(write(content), [1]).notes)


def test_rows_with_an_empty_cell_are_skipped_and_counted(write):
    path = write("id,x,t,unused\n1,1,1,\n,2,2,\n3,NaN,3,\n4,4, ,\nNULL,5,5,\n6,6,6,\n#REF!,7,7,\n")
    log = read_log(path, ["id"], ["x"], "t")
    assert (log.ids[0].tolist(), log.numbers[0].tolist(), log.skipped) == ([1, 6], [1, 6], 5)


REFUSED = [
    ("", "there are no rows"),
    (",,\n", "the file is empty"),
    ("1," * 100_001, "over 100,000 cells"),
    ("id,x\n", "no rows of data"),
    ("id,x\n,1\n", "each of its 1 rows has an empty cell"),
    ("a,b\n1,2\n", "no column 'id'. .* 'a', 'b'"),
    ("1,2\n3,4\n", "no header .* from 1 to 2"),
    ("Id,ID\n1,2\n", "columns 1 and 2 are all named"),
    ("id,x\n1,2\n3,4\n5\n", "the row '5' has 1 cell"),
    ("id\n1\n2\n3,4\n5\n", "the row '3,4' has 2 cell"),
    ("id,x\na,1,2\nb,3,4\n", "header on line 1 has 2 names and most rows have 3"),
    ('id,x\n1,a\n2,"b\n3,c\n', "never closed"),
    ('id,x\n1,a\n4,d\n"2,b\n3,c\n', "never closed"),
    ('id\tx\n1\t"red shoes\n2\tboots\n3\ttv 55"\n4\that\n', "would swallow the rows"),
    ('[{"id": 1},\n{"id": 2}]\n', "not one whole JSON object"),
    ('{"id": 1}\n{"id": 2', "the line '{.id.: 2' is not one whole JSON object"),
    ('{"id": {"a": 1}}\n', "'id' holds more than numbers, text and their lists"),
    ('{"id": true}\n', "holds more than"),
    ('{"id": 1}\n' + "[" * 100_000, "not one whole JSON"),
    (b"\x89PNG" + bytes(range(256)), "neither text nor Parquet"),
    (b"".join(id_.to_bytes(4, "big") for id_ in range(999)), "neither text"),
    (zipped(**{"[Content_Types].xml": ""}), "Save the log as CSV"),
    (PARQUET[:-20], "cut short"),
    (as_parquet(id=[{"a": 1}]), "is struct.*not an id"),
]


@pytest.mark.parametrize("content, cause", REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_refusal_is_one_line_with_the_file_and_the_cause(write, content, cause):
    path = write(content)
    with pytest.raises(LogError, match=cause) as error:
        read_log(path, ["id"])
    assert str(error.value).startswith(f"{path}: ") and "\n" not in str(error.value)


def test_wrong_paths_and_column_numbers_are_named(write, tmp_path):
    for path, column, cause in [
        (tmp_path, 1, "it has no files"),
        (tmp_path / "absent", 1, "No such file"),
        (write(ROWS), 0, "numbered from 1 to 4"),
    ]:
        with pytest.raises(LogError, match=cause):
            read_log(path, [column])


def test_json_ids_are_exact_and_a_missing_field_is_an_empty_cell(write):
    log = read_log(
        write(f'{{"x": 1}}\n{{"id": {2**64 - 2}}}\n{{"id": null}}\n{{"id": -3}}'), ["id"]
    )
    assert (log.ids[0].tolist(), log.skipped) == ([-2, -3], 2)


@pytest.mark.parametrize("row", [0, 300])
@pytest.mark.parametrize(
    "cell", ["a" * 140_000, '"' + "a line\n" * 20_000 + '"'], ids=["one line", "many lines"]
)
def test_a_long_cell_drops_no_row(write, monkeypatch, cell, row):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 10_000)
    rows = "".join(f"{at},{cell if at == row else 'a'},1\n" for at in range(400))
    for content, column in [("id,review,x\n" + rows, "id"), (rows, 1)]:
        assert read_log(write(content), [column]).ids[0].tolist() == list(range(400))


@pytest.mark.parametrize("start", ["", "id\n" + "1\n" * 300, '{"id": 1}\n', 'id\n"a\n'], ids=len)
def test_a_line_beyond_the_limit_is_refused_without_being_read(write, start):
    path = write(gzip.compress(start.encode()) + gzip.compress(b"a," * 5_000_000) * 100, "gz")
    tracemalloc.start()
    try:
        with pytest.raises(LogError, match="is longer than 4,000,000 characters"):
            read_log(path, ["id"])
        assert tracemalloc.get_traced_memory()[1] < 50e6  # of a line of 1,000 MB
    finally:
        tracemalloc.stop()


def test_the_limit_on_a_line_is_exact(write):
    longest = "5," + "a" * (files.LONGEST_LINE - 2)
    assert read_log(write(f"id,x\n{longest}\n6,b\n"), ["id"]).ids[0].tolist() == [5, 6]
    with pytest.raises(LogError, match=r"the line '5,aaa.* is longer"):
        read_log(write(f"id,x\n{longest}a\n6,b\n"), ["id"])


@settings(max_examples=25)
@given(
    rows=st.lists(
        st.tuples(st.integers(-(2**63), 2**63 - 1), st.text('ab ,;\t"\né'), st.integers(0, 5)),
        min_size=1,
    ),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    block=st.integers(1, 200),
)
def test_what_csv_writes_is_read_back_in_blocks_of_any_size(
    write, rows, delimiter, quoting, encoding, block
):
    writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("id", "remark", "time"), *rows])
    with mock.patch.object(files, "BLOCK_CHARACTERS", block):
        log = read_log(write(buffer.getvalue().encode(encoding)), ["id"], [], "time")
    assert log.ids[0].tolist() == [row[0] for row in sorted(rows, key=lambda row: row[2])]


@settings(max_examples=50)
@given(st.text('01.,;:"\n\t -ae\0é', max_size=40) | st.binary(max_size=40))
def test_any_content_gives_columns_or_a_log_error(write, content):
    try:
        log = read_log(write(content), [1], [1], 1)
    except LogError as error:
        assert "\n" not in str(error)
    else:
        assert len(log.ids[0]) == len(log.numbers[0]) > 0
