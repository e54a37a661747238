"""Tables with an `input_hash_func` store hashed ids, so a server must be given that function."""

from collections.abc import Mapping

import torch

from ..core.checks import as_ids
from ..core.hashing import InputHashFunc
from .manifest import InputHash, Manifest


def sample_ids(size: int) -> torch.Tensor:
    """The ids whose hashes tell one function from another."""
    return torch.tensor([(7**power - 1) % size for power in range(0, 23, 2)], device="cpu")


def hashed(ids: torch.Tensor, function: InputHashFunc, spec: InputHash, table: str) -> torch.Tensor:
    result = as_ids(function(ids.reshape(-1), spec.size), f"Table '{table}': its input_hash_func")
    return result.to(ids.device).view(ids.shape)


def _specs(manifest: Manifest) -> dict[str, InputHash]:
    return {name: table.input_hash for name, table in manifest.tables.items() if table.input_hash}


def refuse_unused(manifest: Manifest, functions: Mapping[str, InputHashFunc]) -> None:
    if extra := sorted(functions.keys() - (specs := _specs(manifest)).keys()):
        raise ValueError(f"input_hash_funcs names {extra}, but only {list(specs)} have one.")


def check_functions(manifest: Manifest, functions: Mapping[str, InputHashFunc]) -> None:
    """Refuse unless each table that was trained with a function is given that one."""
    for name, spec in _specs(manifest).items():
        if name not in functions:
            raise ValueError(
                f"Table '{name}' was trained with an input_hash_func, and a snapshot holds no "
                f"code. Pass it: serving.load(folder, input_hash_funcs={{'{name}': function}})."
            )
        if hashed(sample_ids(spec.size), functions[name], spec, name).tolist() != spec.samples:
            raise ValueError(
                f"Table '{name}': this input_hash_func gives other ids than the one that the table "
                "was trained with. Pass the same function."
            )
