"""Keeps a module's call whole in an fx graph, whichever tracer meets it."""

from typing import Any, NoReturn

import torch
from torch import nn


class Leaf(nn.Module):
    """A module whose methods give their arguments to `record` when those are traced."""

    @property
    def as_attribute(self) -> nn.Module:
        """A graph can name only attributes of its root, so this stands for a root itself."""
        holder = nn.Module()
        vars(holder)["module"] = self  # not a child, whose state would be listed twice
        if self._buffers:  # ... unless the root's own buffers would not be listed at all
            holder.module = self
        return holder

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"TorchScript cannot hold mc_modules' {type(self).__name__}. Pass the model of a "
            "managed embedding collection to TorchRec's quantize_inference_model or "
            "quantize_embeddings before you trace it, or use torch.export."
        )


def proxy_in(argument: object) -> torch.fx.Proxy | None:
    """`argument`, or one of its values if it is a dict, if that is being traced."""
    candidates = argument.values() if isinstance(argument, dict) else (argument,)
    for candidate in candidates:
        if isinstance(candidate, torch.fx.Proxy):
            return candidate
    return None


def record(module: Leaf, method: str, argument: object) -> Any:
    """Add `module.method(argument)` to the graph that `argument` is part of."""
    tracer: torch.fx.Tracer = proxy_in(argument).tracer  # type: ignore[union-attr, assignment]
    if tracer.root is not module:
        return call_method(module, method, argument, *module.children())
    holder = tracer.create_proxy("get_attr", "as_attribute", (), {})
    return call_root(holder, method, argument, *module.children())


def kept_by_graph(root: nn.Module, argument: object) -> list[nn.Module]:
    """If `argument` is being traced, more arguments for a leaf: the innermost modules of `root`.

    A graph deletes the submodules that it does not name, and shares them with the traced model.
    """
    if not isinstance(argument, torch.fx.Proxy):
        return []
    return [module for module in root.modules() if not module._modules]


@torch.fx.wrap
def call_method(module: nn.Module, method: str, argument: Any, *kept: nn.Module) -> Any:
    """Pickles of traced modules name this function."""
    return getattr(module, method)(argument)


@torch.fx.wrap
def call_root(holder: Any, method: str, argument: Any, *children: nn.Module) -> Any:
    """Given the root's `children`, a traced module keeps them and sets their mode.

    Pickles of traced modules name this function.
    """
    return getattr(holder.module, method)(argument)
