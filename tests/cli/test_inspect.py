import argparse
import json
import pickle
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from mc_modules import IdMap, checkpoint, serving
from mc_modules.tables.table_set import tables_of

from ..models import Case, Spec, Trainer, draw_samples

TABLES = (
    Spec("a", ("x", "y"), rows=200),
    Spec("b", ("z",), rows=50, dim=8, partitions=2, place=1, half=True),
    Spec("plain", ("w",), partitions=None),
)
STEPS = 3


def trained(**options):
    trainer = Trainer(Case(**{"tables": TABLES, "optimizer": "sgd", **options}))
    trainer.train(draw_samples(trainer.case, STEPS))
    return trainer


def save_sharded(folder):
    trainer = trained()
    trainer.save(f"{folder}/whole")
    torch.save(trainer.model.state_dict(), f"{folder}/{torch.distributed.get_rank()}.pt")


def figures_of(trainer):
    """What `inspect` should say, from the live model."""
    figures = {}
    for name, table in tables_of(trainer.model).items():
        if (id_map := table.id_map) is not None:
            held = len(id_map.items()[0])
            figures[name] = {
                "rows": id_map.num_rows,
                "partitions": id_map.num_partitions,
                "occupancy": held,
                "percent_full": round(100 * held / id_map.stats().capacity, 1),
                "steps": STEPS,
                "dim": table.weight.shape[1],
                "dtype": str(table.weight.dtype).removeprefix("torch."),
                "map_bytes": sum(each.nbytes for each in id_map.state_dict().values()),
                "weights_bytes": table.weight.nbytes,
            }
    return figures


@pytest.fixture(scope="module")
def trainer():
    return trained()


@pytest.fixture
def folder(trainer, tmp_path):
    trainer.save(tmp_path / "folder")
    return tmp_path / "folder"


@pytest.fixture
def saved(tmp_path):
    def saved(content, **options):
        torch.save(content, tmp_path / "saved", **options)
        return tmp_path / "saved"

    return saved


@pytest.fixture
def described(command):
    def described(path):
        status, output, errors = command("inspect", path, "--json")
        assert (status, errors) == (0, "")
        return json.loads(output)

    return described


@pytest.fixture
def refusal(command):
    def refusal(*args):
        status, output, errors = command("inspect", *args)
        assert status != 0 and output == "" and errors.count("\n") == 1
        return errors

    return refusal


@pytest.fixture
def other_kinds(monkeypatch):
    """Puts two functions in place of the store's and the snapshot's `describe`."""

    def other_kinds(store=lambda path: None, serving=lambda path: None):
        for name, describe in (("store", store), ("serving", serving)):
            module = types.SimpleNamespace(describe=lambda path, verify, own=describe: own(path))
            monkeypatch.setitem(sys.modules, f"mc_modules.{name}.describe", module)

    return other_kinds


@pytest.mark.parametrize("zipped", [True, False])
def test_a_state_dict_is_described(trainer, saved, described, zipped):
    path = saved(trainer.model.state_dict(), _use_new_zipfile_serialization=zipped)
    assert described(path) == {
        "kind": "checkpoint",
        "saved_by": "torch.save",
        "format_version": 1,
        "tables": figures_of(trainer),
    }


def test_it_can_be_nested_among_other_objects(saved, described):
    trainer = trained(sequence=True, tables=TABLES[:1])
    content = {
        "run": [{"model": trainer.model.state_dict(), 0: trainer.optimizer.state_dict()}],
        "options": argparse.Namespace(folder=Path("x")),
        "loss": np.float64(0.5),
        "random": np.random.RandomState(0).get_state(),
        "clock": torch.zeros(2),
    }
    content["itself"] = content
    assert described(saved(content))["tables"] == figures_of(trainer)


def test_tables_of_one_name_are_told_apart(trainer, saved, described):
    state = trainer.model.state_dict()
    tables = described(saved({"model": state, "ema": state.copy()}))["tables"]
    assert list(tables) == ["ema.sparse.a", "ema.sparse.b", "model.sparse.a", "model.sparse.b"]


def test_a_map_alone_has_no_weights(saved, described):
    id_map = IdMap(11)
    id_map(torch.tensor([4, 4, -1]))
    table = described(saved(id_map.state_dict()))["tables"]["id_map"]
    assert (table["occupancy"], table["percent_full"], table["dim"]) == (2, 20, None)


def test_the_text_has_a_line_for_each_table(trainer, saved, command):
    _, output, _ = command("inspect", saved(trainer.model.state_dict()))
    lines, b = [line.split() for line in output.splitlines()], figures_of(trainer)["b"]
    assert ["format", "version", "1"] in lines and lines[-3][:3] == ["table", "rows", "partitions"]
    assert lines[-1][:5] == ["b", "50", "2", str(b["occupancy"]), str(b["percent_full"])]
    assert lines[-1][-2:] == ["800", "B"]


def test_a_folder_is_described_without_reading_its_weights(trainer, folder, described):
    for index, item in dcp.FileSystemReader(folder).read_metadata().storage_data.items():
        if index.fqn.endswith(".weight"):
            with (folder / item.relative_path).open("r+b") as file:
                file.seek(item.offset)
                file.write(bytes(item.length))
    for path in (folder, folder / ".metadata", folder / "__0_0.distcp"):
        assert described(path)["tables"] == figures_of(trainer)


def test_ranks_are_added_up_and_one_ranks_file_is_refused(
    trainer, ranks, tmp_path, described, refusal
):
    ranks(2, save_sharded, tmp_path)
    assert described(tmp_path / "whole")["tables"] == figures_of(trainer)
    assert "one rank's part" in refusal(tmp_path / "1.pt")
    (tmp_path / "whole/__1_0.distcp").unlink()
    assert "__1_0.distcp is missing" in refusal(tmp_path / "whole")


@pytest.mark.parametrize(
    "name, change, cause",
    [
        (".metadata", None, "its save did not finish"),
        (".metadata", lambda data: data[:-50], "is damaged: .metadata cannot be read"),
        (".metadata", lambda data: pickle.dumps([]), "is damaged: .metadata cannot be read"),
        ("__0_0.distcp", lambda data: data[:-1], "__0_0.distcp has"),
        ("__0_0.distcp", lambda data: bytes(len(data)), "cannot be read"),
    ],
)
def test_a_damaged_folder_is_refused(folder, refusal, name, change, cause):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if change:
        (folder / name).write_bytes(change(data))
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"format_v1": None, "format_v2": torch.zeros(3)}, "format version 2"),
        ({"format_v1": None}, "'format_v1' is missing"),
        ({"uses": None}, "'uses' is missing"),
        ({"ids": torch.zeros(64)}, "'ids' is torch.float32[64], not torch.int64[64]"),
        ({"clock": torch.full((1, 3), 64)}, "counts 64 ids in 64 rows"),
        ({"clock": None, "format_v1": None, "a._mch_slots": torch.zeros(1)}, "mc_modules.convert"),
    ],
)
def test_a_state_dict_that_would_not_load_is_refused(saved, refusal, changes, cause):
    state = {**IdMap(64).state_dict(), **changes}
    assert cause in refusal(saved({k: v for k, v in state.items() if v is not None}))


def test_other_files_of_torch_are_refused(saved, refusal):
    assert "none of the checkpoint's 2 tensors" in refusal(
        saved(torch.nn.Linear(1, 1).state_dict())
    )
    assert "state_dict()" in refusal(saved(IdMap(64)))
    assert "default pickle protocol" in refusal(saved(IdMap(64).state_dict(), pickle_protocol=4))
    path = saved(IdMap(64).state_dict())
    path.write_bytes(path.read_bytes()[:-100])
    assert "damaged or cut short" in refusal(path)


class Copies:
    """Copies a file when it is unpickled."""

    def __init__(self, target):
        self.target = str(target)

    def __reduce__(self):
        return shutil.copy, (__file__, self.target)


def test_no_code_in_a_checkpoint_is_run(trainer, folder, saved, described, tmp_path):
    hook = Copies(tmp_path / "ran")
    metadata = dcp.FileSystemReader(folder).read_metadata()
    metadata.planner_data = hook
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    for path in (folder, saved({"model": trainer.model.state_dict(), "hook": hook})):
        assert described(path)["tables"] == figures_of(trainer)
    assert not (tmp_path / "ran").exists()


def test_other_kinds_print_whatever_fields_they_give(other_kinds, command, described, tmp_path):
    tables = {"a": {"ids": 1234, "disk_bytes": 2500}, "b": {"ids": 0, "features": ["x", "y"]}}
    exports = [{"base": True, "bytes": 7}]
    description = {"kind": "snapshot", "format_version": 3, "exports": exports, "tables": tables}
    other_kinds(serving=lambda path: description)
    assert described(tmp_path) == description
    assert command("inspect", tmp_path)[1].splitlines() == [
        "kind            snapshot",
        "format version  3",
        "",
        "exports:",
        "base  size",
        " yes   7 B",
        "",
        "table    ids    disk  features",
        "    a  1,234  2.5 kB         -",
        "    b      0       -       x,y",
    ]


def test_a_path_of_no_kind_is_refused(other_kinds, refusal, write, tmp_path):
    other_kinds()
    assert "no such file or folder" in refusal(tmp_path / "absent")
    for path in (tmp_path, write(""), write("a,b\n"), write(b"PK\x03\x04")):
        assert f"{path}: this is no checkpoint" in refusal(path)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@store.invalid:6379/0",
        "rediss://me:hunter2%21@store.invalid",
        "redis://me:hunter2@hunter2@store.invalid",
        "redis://hunter2@store.invalid",
        "redis://store.invalid?db=1&password=hunter2",
    ],
)
def test_a_password_is_never_printed(other_kinds, command, refusal, url):
    def fail(path):
        raise ConnectionError(f"no answer from {path}\nTry again.")

    other_kinds(store=fail)
    printed = [refusal(url), refusal("path", url), command(url)[2]]
    assert all("store.invalid" in text and "hunter2" not in text for text in printed)


def test_a_password_that_would_break_its_url_is_not_printed_either(refusal):
    errors = refusal("redis://:hun/ter2@store.invalid")
    assert "percent-encode" in errors and "hun" not in errors and "ter2" not in errors
    assert "redis:/*** looks like a mistyped URL" in refusal("redis:/:hunter2@store.invalid")


def test_a_real_store_and_snapshot_are_described_in_the_same_words(tmp_path, command):
    trainer = Trainer(
        Case((Spec("a", ("x",), rows=21, partitions=1),), options={"store": tmp_path / "store"})
    )
    trainer.sparse.write_vectors("a", torch.arange(50), torch.ones(50, 4))
    serving.export(trainer.model, tmp_path / "snapshot")
    trainer.sparse.close()
    for kind, version in (("store", 3), ("snapshot", 1)):
        result = json.loads(command("inspect", tmp_path / kind, "--json", "--verify")[1])
        assert (result["kind"], result["format_version"], result["verified"]) == (
            kind,
            version,
            True,
        )
        assert (
            result["tables"]["a"].items() >= {"occupancy": 50, "dim": 4, "dtype": "float32"}.items()
        )


@pytest.mark.parametrize("kind", ["ours", "stock", "file", "store"])
def test_only_verify_finds_a_flipped_weight(tmp_path, command, kind):
    spec = Spec("a", ("x",), rows=21, partitions=1)
    trainer = Trainer(Case((spec,), options={"store": tmp_path / "store"}))
    mark = torch.full((1, 4), 1234.5)
    trainer.sparse.write_vectors("a", torch.tensor([1]), mark)
    trainer.sparse.table_set["a"].weight[0] = mark
    checkpoint.save(tmp_path / "ours", trainer.model)
    trainer.save(tmp_path / "stock")
    torch.save(trainer.model.state_dict(), tmp_path / "file")
    trainer.sparse.close()
    path = tmp_path / kind
    status, printed, _ = command("inspect", path, "--verify")
    assert (
        status == 0
        and "verified" in printed
        and ("store" in printed) == (kind in ("ours", "store"))
    )
    for file in [path] if path.is_file() else path.rglob("*.rows" if kind == "ours" else "*"):
        file.write_bytes(file.read_bytes().replace(mark.numpy().tobytes(), bytes(16)))
    assert command("inspect", path)[0] == 0
    status, _, errors = command("inspect", path, "--verify")
    assert status != 0 and "checksum" in errors
