import json
import os
import random
from functools import reduce
from operator import getitem
from unittest import mock

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from mc_modules import serving
from mc_modules.serving.describe import describe

from .helpers import (
    STEPS,
    answers,
    assert_equal,
    assert_serves,
    data_files,
    filled,
    rewrite_manifest,
)


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 4]))


def offsets_of(path, tensor):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return [start + offset for offset in json.loads(content[8:start])[tensor]["data_offsets"]]


def test_a_flipped_bit_anywhere_is_refused_by_name(folder, published):
    draw = random.Random(0)
    for path in data_files(folder):
        size = path.stat().st_size
        for offset in [*range(10), size - 1, *draw.sample(range(size), 20)]:
            flip(path, offset)
            with pytest.raises(serving.SnapshotError, match=path.name):
                answers(serving.load(folder))
            flip(path, offset)
    assert_serves(serving.load(folder), published.sparse)


def test_a_flipped_bit_in_the_manifest_is_refused(folder, published):
    path = folder / "snapshot.json"
    for offset in random.Random(0).sample(range(path.stat().st_size), 150):
        flip(path, offset)
        with pytest.raises(serving.SnapshotError, match=r"snapshot\.json"):
            serving.load(folder)
        flip(path, offset)


@pytest.mark.parametrize("tensor", ["t/vectors", "t/ids", "t/directory"])
def test_a_block_is_checked_when_it_is_first_read(folder, tensor):
    sparse, ids, vectors = filled(100_000)
    serving.export(sparse, folder)
    (path,) = data_files(folder)
    flip(path, sum(offsets_of(path, tensor)) // 2)
    snapshot, refused = serving.load(folder), 0
    for i in range(100):
        try:
            assert_equal(snapshot["t"].lookup(ids[i])[0], vectors[i])
        except serving.SnapshotError:
            refused += 1
    assert 0 < refused < 50
    for call in (
        lambda: snapshot["t"].lookup(ids),
        snapshot.verify,
        lambda: snapshot.module(frozen=True),
        lambda: serving.export(sparse, folder, delta=True),
    ):
        with pytest.raises(serving.SnapshotError, match=f"{path.name} is corrupt: block"):
            call()
    serving.export(sparse, folder)  # a new base mends the folder
    assert snapshot.refresh()
    assert_equal(snapshot["t"].lookup(ids)[0], vectors)


@pytest.mark.parametrize("delta", [False, True])
def test_refresh_keeps_the_old_version_if_the_new_one_is_corrupt(folder, published, delta):
    snapshot = serving.load(folder)
    before = answers(snapshot)
    published.train(STEPS[10:11])
    serving.export(published.model, folder, delta=delta)
    path = data_files(folder)[-1]
    flip(path, offsets_of(path, "b/vectors")[0])
    with pytest.raises(serving.SnapshotError, match=path.name):
        snapshot.refresh()
    assert snapshot.version == 3
    assert_equal(answers(snapshot), before)


@pytest.mark.parametrize(
    ("size", "descriptors"), [(0, 1 << 20), (100_000, 1 << 20), (5, 0), (4096, 0)]
)
def test_a_file_of_another_size_is_refused_also_while_in_use(folder, published, size, descriptors):
    with mock.patch("os.sysconf", return_value=descriptors):
        snapshot, path = serving.load(folder), data_files(folder)[0]
    answers(snapshot)
    os.truncate(path, size)
    for call in (answers, serving.Snapshot.verify, lambda _: serving.load(folder)):
        with pytest.raises(serving.SnapshotError, match=f"{path.name} has {size:,} bytes"):
            call(snapshot)
    with pytest.raises(serving.SnapshotError, match=path.name):
        describe(str(folder))


def test_a_file_overwritten_in_use_cannot_crash_a_lookup(folder):
    sparse, ids, _ = filled(5000)
    serving.export(sparse, folder)
    snapshot, (path,) = serving.load(folder), data_files(folder)
    snapshot.verify()
    with open(path, "r+b") as file:
        file.write(random.Random(0).randbytes(path.stat().st_size))
    assert not snapshot["t"].lookup(ids)[1].any()


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_something_else_under_a_files_name_is_refused(folder, published, make):
    path = data_files(folder)[1]
    path.unlink()
    make(path)
    with pytest.raises(serving.SnapshotError, match=path.name):
        serving.load(folder)


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"{}", b"\xff\xfe\x00", b"[" * 100_000])
def test_a_manifest_that_is_none_is_refused_and_not_overwritten(folder, published, text):
    (folder / "snapshot.json").write_bytes(text)
    files = sorted(folder.iterdir())
    for call in (serving.load, lambda path: serving.export(published.model, path)):
        with pytest.raises(serving.SnapshotError, match=r"snapshot\.json is damaged"):
            call(folder)
    assert sorted(folder.iterdir()) == files


def put(path, value):
    def edit(manifest):
        reduce(getitem, path[:-1], manifest)[path[-1]] = value

    return edit


FILE = ("exports", 0, "files", 0)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 2, "has format version 2, and this release reads version 1"),
        ([*FILE, "name"], "../other.safetensors", "'../other.safetensors' is not the name"),
        ([*FILE, "name"], "/absolute.safetensors", "is not the name of a file"),
        ([*FILE, "size"], 2**70, r"\.safetensors has [\d,]+ bytes, and the manifest says"),
        ([*FILE, "size"], "12", r"files\[0\].size cannot be '12'"),
        (["exports", 0, "files"], [], "its base has no files"),
        (["exports", 1, "files"], [], "says that version 2 writes"),
        (["dtype"], "int8", r"\.safetensors does not fit the manifest"),
        (["dtype"], "int4", "dtype cannot be 'int4'"),
        (["tables", "a", "dim"], 13, "'a/vectors' has rows of torch.float32"),
        (["tables", "a", "dim"], -1, "table 'a' has impossible sizes"),
        (["tables", "a", "num_partitions"], 5, "num_partitions of 'a' is not its files'"),
        (["tables", "a", "num_partitions"], 3, "num_partitions of 'a' is not its files'"),
        (["tables", "a", "num_partitions"], 0, "positions of 'a' that do not fit"),
        (["tables", "plain", "num_rows"], 32, "do not cover table 'plain'"),
        (["num_ids", "a"], 10**6, "num_ids of 'a' does not fit"),
        (["collections"], [], "do not name the same tables"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(folder, published, path, value, message):
    rewrite_manifest(folder, put(path, value))
    with pytest.raises(serving.SnapshotError, match=message):
        serving.load(folder)


def leaves(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))


def test_no_edit_of_the_manifest_changes_an_answer(folder, published):
    original, expected = (folder / "snapshot.json").read_text(), answers(serving.load(folder))
    paths = [path for path in leaves(json.loads(original)) if path and path != ("checksum",)]
    values = st.sampled_from([None, True, -1, 0, 1, 3, 7, 2**32, 2**64, 1.5, "", "a", [], {}, [0]])

    @settings(max_examples=120)
    @given(st.sampled_from(paths), values)
    def check(path, value):
        (folder / "snapshot.json").write_text(original)
        rewrite_manifest(folder, put(path, value))
        try:
            actual = answers(serving.load(folder))
        except serving.SnapshotError as error:
            assert str(folder) in str(error)
        else:
            assert_equal(actual, expected)

    check()


def test_a_directory_that_points_outside_is_refused_despite_valid_checksums(folder):
    serving.export(filled(50)[0], folder)
    (path,) = data_files(folder)
    content = bytearray(path.read_bytes())
    start, (sums, _) = 8 + int.from_bytes(content[:8], "little"), offsets_of(path, "checksums")
    np.frombuffer(content, "<u4", 1, offsets_of(path, "t/directory")[0] + 8)[0] = 2**31
    content[sums:] = xxhash.xxh3_64_intdigest(content[start:sums]).to_bytes(8, "little")
    path.write_bytes(content)
    checksum = xxhash.xxh3_64_hexdigest(content[:start] + content[sums:])
    rewrite_manifest(folder, put([*FILE, "checksum"], checksum))
    with pytest.raises(serving.SnapshotError, match=f"{path.name} has a directory that does not"):
        serving.load(folder)["t"].lookup(torch.arange(5))
