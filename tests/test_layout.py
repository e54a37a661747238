"""Imports point one way, and a broken stack gets an error that repairs it."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch

import mc_modules as mc
from benchmarks import waiting
from mc_modules import environment

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for folder in ("mc_modules", "sharding")
    for path in (ROOT / folder).rglob("*.py")
}
# A file may import from its own folder, and from the lines below its own.
LAYERS = [
    ["sharding"],
    ["__main__"],
    ["cli"],
    ["__init__"],
    ["adoption"],
    ["serving", "checkpoint"],
    ["the public modules"],
    ["inference"],
    ["settings"],
    ["tables"],
    ["batch", "store"],
    ["core"],
    ["files", "environment", "string_ids"],
    ["legacy"],  # each of its files stands beside the one whose old data it reads
]
# Names of ours that named tuples, PyTorch and TorchRec's optimizers have too.
OTHERS = {"_replace", "_optimizer", *dir(torch), *dir(torch.Tensor), *dir(torch.nn.Module())}


def imports_of(file):
    """The full name of all that a file imports, inside functions and for types too."""
    for node in ast.walk(SOURCES[file]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = resolve_name("." * node.level + (node.module or ""), file.rpartition(".")[0])
            yield from (f"{home}.{alias.name}" for alias in node.names)


def our_imports_of(file):
    for name in imports_of(file):
        homes = (name, f"{name}.__init__", (home := name.rpartition(".")[0]), f"{home}.__init__")
        if found := next((each for each in homes if each in SOURCES), None):
            yield found


def folder_of(file):
    package, name = file.split(".")[:2]
    known = any(name in layer for layer in LAYERS)
    return package if package == "sharding" else name if known else "the public modules"


def test_imports_point_one_way():
    depth = {folder: index for index, layer in enumerate(LAYERS) for folder in layer}
    assert [
        (file, other)
        for file in SOURCES
        for other in our_imports_of(file)
        if folder_of(file) not in (folder_of(other), "legacy")
        and depth[folder_of(other)] <= depth[folder_of(file)]
    ] == []


def test_imports_have_no_cycle():
    graph = {file: set(our_imports_of(file)) - {file} for file in SOURCES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(SOURCES)


@pytest.mark.parametrize(
    ("folder", "is_forbidden"),
    [
        ("mc_modules.core", lambda name: name.startswith(("torchrec", "fbgemm"))),
        ("mc_modules", lambda name: name.startswith("torchrec.distributed")),
        ("", lambda name: name.startswith("torchrec") and "mc_" in name),
    ],
)
def test_torchrec_is_imported_only_where_it_is_needed(folder, is_forbidden):
    files = [file for file in SOURCES if file.startswith(folder)]
    assert [(f, name) for f in files for name in imports_of(f) if is_forbidden(name)] == []


def private_names(tree):
    """Those that a file defines, and those that it takes from any object but `self`."""
    defined, taken = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.alias):
            taken.add(node.name)
        elif isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            (defined if is_own else taken).add(node.attr)
    return [{name for name in names if re.match("_[^_]", name)} for names in (defined, taken)]


def test_no_file_uses_the_private_names_of_another():
    names = {file: private_names(tree) for file, tree in SOURCES.items()}
    ours = set().union(*(defined for defined, _ in names.values())) - OTHERS
    del names["sharding.torchrec_internals"]  # all of those are TorchRec's
    assert {f: used for f, (own, taken) in names.items() if (used := (taken - own) & ours)} == {}


def test_every_public_name_exists():
    assert [getattr(mc, name).__name__ for name in mc.__all__] == mc.__all__


def test_without_torchrec_the_engine_works_and_the_rest_says_what_to_install():
    program = """
import sys
sys.modules["torchrec"] = sys.modules["fbgemm_gpu"] = None
import torch, mc_modules as mc
print(mc.IdMap(9).find(torch.arange(1)).tolist())
mc.manage
"""
    result = waiting.run([sys.executable, "-c", program])
    assert result.stdout == "[-1]\n"
    assert "ImportError: mc-modules needs a working TorchRec" in result.stderr
    assert "pip install" in result.stderr and "torchrec==" in result.stderr


@pytest.mark.parametrize(
    ("versions", "cause"),
    [
        ({"torch": "2.13.0+cpu", "fbgemm-gpu-cpu": "1.8.0", "torchrec": "1.8.0"}, None),
        ({"torch": "2.15.0.dev1", "fbgemm-gpu": "2026.1.1"}, None),
        ({"torch": "2.14.1", "fbgemm-gpu": "1.8.0"}, "fbgemm-gpu 1.8.0 is built for torch 2.13"),
    ],
)
def test_versions_that_do_not_belong_together_are_named(versions, cause):
    found = environment.mismatch(versions)
    assert (found and found.split(",")[0]) == cause


def test_a_repair_keeps_the_installed_torch_and_picks_fbgemm_by_the_driver():
    versions = {"torch": "2.14.1", "fbgemm-gpu": "1.8.0"}
    uninstall, install, torchrec = environment.repair_commands(versions, driver=False)
    assert uninstall == "pip uninstall -y fbgemm-gpu"
    assert install.startswith("pip install fbgemm-gpu-cpu==1.9.0 ")
    assert torchrec == "pip install --no-deps torchrec==1.9.2"
    with_driver = environment.repair_commands(versions, driver=True)
    assert with_driver == [uninstall, "pip install fbgemm-gpu==1.9.0 torchrec==1.9.2"]
