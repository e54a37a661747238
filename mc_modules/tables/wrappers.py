"""Looks through the modules that trainers put around a model, so that its names stay the same."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

# The child that torch.compile, DistributedModelParallel and Lightning's Fabric call.
_WRAPPED = ("_orig_mod", "_dmp_wrapped_module", "_forward_module")
# FSDP and activation checkpointing take their own names out of a state dict.
_HIDDEN = re.compile(
    r"(?:_orig_mod|_dmp_wrapped_module(?:\.module)?|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def plain_name(name: str) -> str:
    """The name of a module or a tensor, without the parts that only wrappers have."""
    return _HIDDEN.sub("", name)


def is_sharded_module(module: object) -> bool:
    """Whether it is one of TorchRec's sharded modules, or such a class. It imports none of them."""
    return hasattr(module, "input_dist")


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, it does not skip a repeat."""
    return {name: child for name, child in module._modules.items() if child is not None}


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """What is inside `module`, if that has no state of its own."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return module.module
    children = _children(module)
    return next((children[name] for name in _WRAPPED if name in children), None)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module if (inner := wrapped_by(module)) is None else _unwrapped(inner)


def by_prefix(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module under each of its names, with what goes before its keys without wrappers."""
    yield prefix, module
    if (inner := wrapped_by(module)) is not None:
        yield from by_prefix(inner, prefix)
        return
    for name, child in _children(module).items():
        yield from by_prefix(child, plain_name(f"{prefix}{name}."))


@contextmanager
def without_wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """The model, in which what each wrapper holds takes its place until the block ends.

    DistributedModelParallel garbles the keys of any module around it, so renaming would not do.
    """
    places = [
        (parent, name, child)
        for _, parent in by_prefix(model)
        if wrapped_by(parent) is None
        for name, child in _children(parent).items()
        if wrapped_by(child) is not None
    ]
    try:
        for parent, name, child in places:
            parent._modules[name] = _unwrapped(child)
        yield _unwrapped(model)
    finally:
        for parent, name, child in places:
            parent._modules[name] = child
