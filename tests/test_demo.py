"""The logs that the demo reads, and how it refuses a bad one."""

import argparse
import gzip
import runpy
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

import mc_modules as mc
from examples import ratings

BY_NUMBER = "--user 1 --item 2 --rating 3 --time 4"


def read(path, options):
    ratings.add_options(parser := argparse.ArgumentParser())
    ids, labels = ratings.read(path, parser.parse_args(options.split()))
    return ids["user"].tolist(), labels.tolist()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("b::7::2::10\n01::7::5::9\n", BY_NUMBER),
        ("u\ti\tr\tt\nb\t7\t2\t1.5\n01\t7\t4.5\t1.25\n\t7\t5\t1\n", BY_NUMBER),
        (
            "user,item,rating,at\nb,7,2,2020-10-01T00:00:00Z\n01,7,5,2020-09-30T00:00:00Z\n",
            "--time at",
        ),
        ("user;item;rating;at\nb;7;2;01.02.2020\n01;7;5;31.01.2020 10:00\n", "--time at"),
        ("user,item,rating,at\nb,7,2,01/02/2020\n01,7,5,02/01/2020\n", "--time at --day-first"),
        ("user,item,rating,at\nb,7,2,02/01/2020\n01,7,5,01/02/2020\n", "--time at --month-first"),
        ("user,item,rating\n01,7,1\nb,7,0\n", "--liked 1"),
    ],
)
def test_a_text_log_is_read_in_the_order_of_time(tmp_path, text, options):
    (tmp_path / "log").write_text(text)
    (tmp_path / "log.gz").write_bytes(gzip.compress(text.encode()))
    users = mc.hash_ids(["01", "b"]).tolist()
    for name in ("log", "log.gz"):
        assert read(tmp_path / name, options) == (mc.hash_ids(map(str, users)).tolist(), [1, 0])


def test_parquet_is_read(tmp_path):
    columns = {"user": [2**63 - 1, 5], "item": ["x", "y"], "rating": [2, 5], "at": [2, 1]}
    parquet.write_table(pa.table(columns), tmp_path / "log")
    assert read(tmp_path / "log", "--time at") == (
        mc.hash_ids(["5", str(2**63 - 1)]).tolist(),
        [1, 0],
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("user,item,rating,at\n1,2,3,4\n", "both sides"),
        ("uid,item,rating,at\n1,2,3,4\n", "no column 'user'. The names are 'uid'"),
        ("user,item,rating,at\n1,2,good,4\n", "good"),
        ("user,item,rating,at\n1,2,3,4\n1,2,3\n", "has 3 cell"),
        ("user,item,rating,at\n1,2,3,noon\n", "noon"),
        ("user,item,rating,at\n1,2,3,01/02/2020\n1,2,5,02/01/2020\n", "--day-first"),
    ],
)
def test_a_bad_log_is_refused_by_its_cause(tmp_path, text, cause):
    (tmp_path / "log").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / "log", "--time at")


def test_the_demo_says_what_is_wrong_in_one_line(tmp_path, monkeypatch):
    demo, absent = Path(ratings.__file__).with_name("demo.py"), tmp_path / "absent.csv"
    monkeypatch.syspath_prepend(demo.parent)
    monkeypatch.setattr("sys.argv", [str(demo), "--events", str(absent)])
    with pytest.raises(SystemExit) as ended:  # with a string, Python prints it and exits with 1
        runpy.run_path(str(demo), run_name="__main__")
    (line,) = ended.value.code.splitlines()
    assert line.startswith(f"error: {absent}: ")
