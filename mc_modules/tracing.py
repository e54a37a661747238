"""Decides when the path of a batch enters a graph of `torch.compile` or `torch.export`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from .batch.select import is_traceable
from .core.guards import is_exporting
from .tables.table_set import TableSet

# In earlier releases, a graph takes sizes from tensors only if it has been told to.
_CAPTURES_SIZES = torch.__version__ >= "2.13"

Path = TypeVar("Path", bound=Callable[..., Any])


def eager_or_traced(path: Path) -> Path:
    """Evaluation is traced. A step that changes a map or reads a store is a graph break."""
    eager = torch.compiler.disable(path)

    @wraps(path)
    def choose(tables: TableSet, features: Any, *args: Any) -> Any:
        in_graph = (
            torch.compiler.is_compiling()
            and (_CAPTURES_SIZES or torch._dynamo.config.capture_scalar_outputs)
            and tables.is_traceable()
            and is_traceable(features)
        )
        return (path if in_graph or is_exporting() else eager)(tables, features, *args)

    return cast(Path, choose)
