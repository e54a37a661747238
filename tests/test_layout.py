"""Imports point one way, and a broken stack gets an error that mends it."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import mc_modules as mc
from mc_modules import environment

ROOT = Path(__file__).parents[1]


def imports_under(folder):
    for path in (ROOT / folder).rglob("*.py"):
        package = ".".join(path.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                home = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path.name, f"{home}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "is_forbidden"),
    [
        ("mc_modules/core", lambda name: name.startswith(("torchrec", "fbgemm"))),
        ("mc_modules/core", lambda n: n.startswith("mc_modules.") and n.split(".")[1] != "core"),
        ("mc_modules", lambda name: name.startswith(("sharding", "torchrec.distributed"))),
        ("mc_modules", lambda name: name.startswith("torchrec") and "mc_" in name),
        ("sharding", lambda name: name.startswith("torchrec") and "mc_" in name),
    ],
)
def test_imports_point_one_way(folder, is_forbidden):
    assert [(file, name) for file, name in imports_under(folder) if is_forbidden(name)] == []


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
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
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


def test_mending_keeps_the_installed_torch_and_picks_fbgemm_by_the_driver():
    versions = {"torch": "2.14.1", "fbgemm-gpu": "1.8.0"}
    uninstall, install, torchrec = environment.mend_commands(versions, driver=False)
    assert uninstall == "pip uninstall -y fbgemm-gpu"
    assert install.startswith("pip install fbgemm-gpu-cpu==1.9.0 ")
    assert torchrec == "pip install --no-deps torchrec==1.9.2"
    with_driver = environment.mend_commands(versions, driver=True)
    assert with_driver == [uninstall, "pip install fbgemm-gpu==1.9.0 torchrec==1.9.2"]
