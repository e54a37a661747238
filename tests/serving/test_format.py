"""Format version 1 stays readable. The fixture is never regenerated.

Two ranks wrote it, as int8. Its base has the ids 0 to 29 and EXTREME_IDS in "products", and the
unmanaged "sizes". Its delta removes 10 to 14, changes 20 to 24 and adds 30 to 34. A row is
[0, 255, the id's last byte, the version that wrote it], and the fallback row of partition p is
[-p] * 4 in the base, and [9] * 4 for partition 3 in the delta.
"""

import shutil
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from safetensors import safe_open

from mc_modules import serving
from mc_modules.serving import kernels
from mc_modules.serving.describe import describe
from mc_modules.serving.kernels import _FLOAT16

from ..models import EXTREME_IDS, ids_only
from .helpers import data_files, filled, scanned

FIXTURE = Path(__file__).parents[1] / "fixtures" / "snapshot_v1"
VERSIONS = dict.fromkeys([*EXTREME_IDS, *range(10), *range(15, 30)], 1)
VERSIONS |= dict.fromkeys([*range(20, 25), *range(30, 35)], 2)


def key_of(id_):
    """SplitMix64, in Python's integers."""
    x = (id_ + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def expected_row(id_):
    if id_ in VERSIONS:
        return [0, 255, id_ % 256, VERSIONS[id_]]
    return [[0, -1, -2, 9][key_of(id_) >> 62]] * 4


def assert_is_the_fixture(snapshot):
    ids = [*EXTREME_IDS, *range(60)]
    vectors, found = snapshot["products"].lookup(torch.tensor(ids))
    assert found.tolist() == [id_ in VERSIONS for id_ in ids]
    assert vectors.tolist() == [expected_row(id_) for id_ in ids]
    assert len(snapshot["products"]) == len(VERSIONS)
    assert snapshot["sizes"].lookup(torch.arange(5))[0].tolist() == [
        [0, 255, r, 1] for r in range(5)
    ]


def test_the_committed_snapshot_has_its_values():
    snapshot = serving.load(FIXTURE)
    snapshot.verify()
    assert_is_the_fixture(snapshot)
    output = snapshot.module()(ids_only(item=[22], size=[3]))
    assert output.values().tolist() == [[0, 255, 22, 2, 0, 255, 3, 1]]
    assert [export["kind"] for export in describe(str(FIXTURE))["exports"]] == ["base", "delta"]


def test_the_committed_snapshot_can_be_compacted(folder):
    shutil.copytree(FIXTURE, folder)
    assert serving.compact(folder) == 3
    assert_is_the_fixture(serving.load(folder))


@pytest.mark.parametrize("version", [2, 3, 4])
def test_the_committed_snapshot_with_kept_versions_and_extra_has_its_values(version):
    """A base, a delta that sets id 2, its compaction, and a delta that sets id 4 and the extra."""
    snapshot = serving.load(FIXTURE.with_name("snapshot_v1_kept"), version=version)
    rows = {id_: [id_, -id_] for id_ in (1, 2, 4) if id_ <= version}
    assert scanned(snapshot["products"]) == rows
    assert snapshot.extra["bias"].dtype == torch.bfloat16
    assert snapshot.extra["bias"].tolist() == [[0.5, 4 if version == 4 else 1]]
    assert snapshot.changes("products", since=2)[0].tolist() == [4] * (version == 4)


def test_the_committed_snapshots_take_exports_and_remember_their_options(folder, tmp_path):
    sparse, kept = filled(5, name="products")[0], tmp_path / "kept"
    shutil.copytree(FIXTURE, folder)
    assert serving.export(sparse, folder) == 3
    assert describe(str(folder))["dtype"] == "int8"
    shutil.copytree(FIXTURE.with_name("snapshot_v1_kept"), kept)
    with pytest.raises(serving.SnapshotError, match="Version 4 was given tensors in extra"):
        serving.export(sparse, kept)
    serving.export(sparse, kept, extra={})
    assert describe(str(kept))["loadable_versions"] == [3, 4, 5]
    assert serving.load(kept, version=4).extra["bias"].tolist() == [[0.5, 4]]
    assert serving.compact(kept, version=4) == 6


@pytest.mark.parametrize("fresh", [False, True])
def test_directories_follow_the_documented_formula(folder, published, fresh):
    name, checked = "a" if fresh else "products", 0
    for path in data_files(folder if fresh else FIXTURE):
        with safe_open(path, "np") as file:
            start, stop = map(int, file.metadata()[f"{name}/positions"].split())
            for prefix in (f"{name}/", f"{name}/removed_"):
                if f"{prefix}ids" not in file.keys():  # noqa: SIM118
                    continue
                keys = [key_of(id_) for id_ in file.get_tensor(f"{prefix}ids").tolist()]
                assert keys == sorted(keys)
                count = min(max(len(keys) // 2, 1), stop - start)
                multiplier = (count << 32) // (stop - start)
                slots = [((key >> 32) - start) * multiplier >> 32 for key in keys]
                expected = [sum(slot < edge for slot in slots) for edge in range(count + 1)]
                assert file.get_tensor(f"{prefix}directory").tolist() == expected
                checked += 1
    assert checked >= 5


def test_float16_is_decoded_alike_on_processors_without_f16c(monkeypatch):
    monkeypatch.setattr(kernels, "_target_features", list)

    @numba.njit
    def decode(halves, vector, count):
        target, terms = (
            kernels.pointer(vector, numba.float32),
            (np.float32(0), np.float32(0), np.float32(1)),
        )
        for at in range(0, count, 8):
            kernels._decode_lanes(_FLOAT16, 8, target, halves, at, terms, False)

    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    floats = np.empty(len(halves), np.float32)
    decode(halves.ctypes.data, floats.ctypes.data, len(halves))
    assert floats.tobytes() == halves.astype(np.float32).tobytes()
