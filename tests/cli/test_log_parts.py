"""Several files, or a folder of parts, are one log."""

import gzip
import json

import pyarrow as pa
import pytest

from mc_modules import hash_ids
from mc_modules.cli.logs.cells import LogError

from .logs import as_parquet, read_log


@pytest.fixture
def folder(tmp_path):
    def folder(parts):
        for name, content in parts.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return folder


@pytest.mark.parametrize("column", ["id", 1])
def test_a_folder_is_read_in_the_order_of_its_names_without_markers(folder, column):
    path = folder(
        {
            "day=1/part-0.csv": "id,x\n",
            "day=10/part-0.csv.gz": gzip.compress(b"id,x\n4,a\n"),
            "day=9/part-0.csv": "id,x\n1,a\n2,a\n,a\n",
            "day=9/part-1.csv.gz": "",
            "day=9/part-2.csv": "ID;x\n3;a",
            "day=9/.part-0.csv.crc": bytes(range(256)),
            "_temporary/part-0.csv": "id,x\n99,a\n",
            "_SUCCESS": "done",
        }
    )
    log = read_log(path, [column])
    assert (log.ids[0].tolist(), log.skipped) == ([1, 2, 3, 4], 1)
    assert log.notes[0].startswith("Read 5 files, from ")


def test_times_are_compared_across_formats_and_units(folder):
    path = folder(
        {
            "a": as_parquet(id=[4], t=pa.array([4 * 10**9], pa.timestamp("ns"))),
            "b": as_parquet(t=pa.array([5000], pa.timestamp("ms", "Asia/Tokyo")), id=[5]),
            "c": "id,t\n3,1970-01-01 00:00:03\n",
            "d": '{"id": 2, "t": "1970-01-01T01:00:02+01:00"}',
            "e": as_parquet(id=[6], t=pa.array([1], pa.date32())),
        }
    )
    assert read_log(path, ["id"], [], "t").ids[0].tolist() == [2, 3, 4, 5, 6]


def test_one_part_settles_the_kind_of_ids_and_the_order_of_dates_for_all(folder):
    path = folder(
        {
            "a": as_parquet(id=[7, 8], t=["01/02/2024", "02/01/2024"]),
            "b": "id,t\nx,13/02/2024\n7,14/02/2024\n",
        }
    )
    assert read_log(path, ["id"], [], "t").ids[0].tolist() == hash_ids(list("87x7")).tolist()


@pytest.mark.parametrize(
    "second, columns, cause",
    [
        ("t,id\n5,6\n", (1, 2), "column 1 is 't' here, and 'id' in another file"),
        ("item,t\n5,6\n", ("id", "t"), "there is no column 'id'"),
        ("id,t\n5,6\n7,soon\n", ("id", "t"), "data row 2, column 't': 'soon'"),
        ("id,t\n5,2024-01-31\n", ("id", "t"), "is not a finite number"),
    ],
)
def test_a_part_that_does_not_fit_is_named(folder, second, columns, cause):
    path = folder({"a": "id,t\n" + "1,2\n" * 9, "b": second})
    with pytest.raises(LogError, match=f"^{path}/b: .*{cause}"):
        read_log(path, columns[:1], [], columns[1])


def test_the_command_takes_several_files_and_reads_each_once(command, folder):
    path = folder({"a": "id\n1\n2\n", "b": "id\n2\n3\n"})
    output = command("size", path / "b", path, "--column", "id", "--rows", 2, "--json")[1]
    assert (json.loads(output)["events"], json.loads(output)["distinct_ids"]) == (4, 3)
