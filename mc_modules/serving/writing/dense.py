"""A model's state outside its managed collections, which every version has in `extra`."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from ...core.shards import is_sharded, shards_of
from ...tables.wrappers import wrapped_by
from ..errors import SnapshotError
from ..manifest import Manifest
from ..storage.extra import fault_of


def dense_state(model: nn.Module) -> dict[str, Any]:
    """The state dict without the managed collections, under the plain, unsharded model's names."""
    from ...interface import ManagedEmbeddings  # imports TorchRec, which a model has loaded

    collections = {module for module in model.modules() if isinstance(module, ManagedEmbeddings)}
    parts = {
        part
        for own in collections
        for part in (own.embedding_module, own.managed_collision_collection, own.table_set)
    }
    # A model can have a table under a second name, such as that of the collection that it managed.
    parts |= {inner for part in parts for inner in part.modules()}

    def without_tables(module: Any) -> Any:
        """`module`, or a shallow copy with other children. Its hooks on the state dict stay."""
        if module in parts:
            return nn.Module()
        if module is None:
            return None
        if (inner := wrapped_by(module)) is not None:
            return without_tables(inner)
        children = {name: without_tables(child) for name, child in module._modules.items()}
        if all(child is module._modules[name] for name, child in children.items()):
            return module
        twin = object.__new__(type(module))
        vars(twin).update(vars(module), _modules=children)
        return twin

    return dict(without_tables(model).state_dict(keep_vars=True))


def check_dense(dense: Mapping[str, Any]) -> None:
    """Refuse what this rank holds of the state, unless it can be published."""
    for name, value in dense.items():
        for own in shards_of(value).local.values() if is_sharded(value) else [value]:
            if fault := fault_of(name, own):
                raise ValueError(
                    f"The model's '{name}' {fault}. If servers do not need it, export only the "
                    "managed collections, as a base, and pass what they need as extra."
                )


def with_extra(dense: Mapping[str, Any], extra: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Both. A module whose state dict is in `extra` is published under those names alone."""
    for name, given in extra.items():
        if name in dense and not is_sharded(dense[name]) and not _is_copy(given, dense[name]):
            raise ValueError(
                f"extra[{name!r}] differs from the model's own '{name}', which goes with its "
                "tables. Leave it out, or give it another name."
            )
    renamed = _module_in(extra, dense)
    own = {
        name: value
        for name, value in dense.items()
        if name not in renamed and (name not in extra or is_sharded(value))
    }
    return {**extra, **own}


def _module_in(extra: Mapping[str, torch.Tensor], dense: Mapping[str, Any]) -> Collection[str]:
    """The names in `dense` of the largest submodule whose whole state dict is in `extra`."""
    modules: dict[str, dict[str, str]] = {}  # by path: its own name for each of the model's
    for name in dense:
        for at in (at for at, letter in enumerate(name) if letter == "."):
            modules.setdefault(name[:at], {})[name] = name[at + 1 :]
    found = [
        names
        for names in modules.values()
        if all(own in extra and _is_copy(extra[own], dense[name]) for name, own in names.items())
    ]

    def fit(names: dict[str, str]) -> tuple[int, int]:  # a module can have an equal twin
        shared = sum(extra[own].data_ptr() == dense[name].data_ptr() for name, own in names.items())
        return len(names), shared

    return max(found, key=fit, default={})


def _is_copy(given: torch.Tensor, own: Any) -> bool:
    """Whether `given` has the values of `own`, on any device and in any dtype."""
    return isinstance(own, torch.Tensor) and not is_sharded(own) and given.equal(own.to(given))


def check_nothing_dropped(
    served: Manifest, dense: Collection[str], extra: Collection[str] | None, delta: bool
) -> None:
    """Refuse to leave out by accident what servers have loaded, and would go on using."""
    if extra is None and served.extra is not None:
        lost = [name for name in served.from_caller or () if name not in dense]
        if lost or served.from_caller is None:
            raise SnapshotError(
                f"Version {served.version} was given tensors in extra, and this export would "
                f"drop {lost or 'them'!s:.200}. Pass their current values as extra, or extra={{}} "
                "to publish only the model's own dense weights from now on."
            )
    lost = [name for name in served.from_model or () if name not in dense]
    if lost and (delta or (extra is None and not dense)):
        raise SnapshotError(
            f"Version {served.version} has the dense weights {lost!s:.200}, and this model lacks "
            "them. Export the whole model. To drop them, export a base with extra={}."
        )
