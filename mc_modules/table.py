"""One table as a rank sees it: its map, and every tensor that has one entry for each row."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import nn

from .core.backends import Backend
from .core.id_map import IdMap
from .core.state import STEP
from .initializer import Initializer
from .row_access import fill_rows

if TYPE_CHECKING:
    from torchrec.modules.embedding_configs import BaseEmbeddingConfig

# On a GPU, looking for evictions waits for the device.
_STEPS_BETWEEN_SYNCS = 64


class RowState(NamedTuple):
    """An optimizer's state for each row, and the value that it starts from."""

    tensor: torch.Tensor
    initial: float


class StoredRows(NamedTuple):
    """Rows that have left a table, on the CPU."""

    ids: torch.Tensor  # int64[n]
    stamps: torch.Tensor  # int64[n]: the map's step when each was stored
    vectors: torch.Tensor  # [n, dim], in the table's dtype


class Stored(Protocol):
    """A table's rows in a store."""

    def scan(self, chunk_rows: int) -> Iterator[StoredRows]:
        """Flush, then yield each id that this rank owns once. The map may have a newer row."""


class Table(ABC):
    """Rows are counted from `rows.start` here, as in the map and in the local tensors."""

    def __init__(self, config: "BaseEmbeddingConfig", id_map: IdMap | None) -> None:
        self.config = config
        self.name: str = config.name
        self.id_map = id_map  # None for a table that is not managed
        self.stored: Stored | None = None
        self.group: dist.ProcessGroup | None = None
        # For each rank of `group`: its partitions, or its rows if the table is not managed.
        self.owners = [range(id_map.num_partitions if id_map else config.num_embeddings)]
        self.rows = range(config.num_embeddings)  # those that this rank holds
        if id_map is not None:
            seed = id_map._seed
            self._initializer = Initializer(self.name, config.embedding_dim, config.init_fn, seed)
            self._refreshed_calls: int | None = id_map._activity.calls

    @property
    @abstractmethod
    def weight(self) -> torch.Tensor:
        """The local rows. Writes to it do not trip autograd's version check."""

    @abstractmethod
    def optimizer_state(self) -> dict[str, RowState]:
        """The state that exists now, by the names that `torch.optim` uses."""

    def check(self) -> None:  # noqa: B027  (optional)
        """Refuse weights that the kernels cannot write, before anything changes."""

    def drop_gradient(self) -> None:  # noqa: B027  (optional)
        """Forget a gradient that has not been applied, since the rows have new owners."""

    def can_adopt_optimizer_state(self, source: "Table") -> bool:
        """Whether `adopt_optimizer_state` would give this table state like `source`'s."""
        return False

    def adopt_optimizer_state(self, source: "Table") -> None:  # noqa: B027  (optional)
        """Take over step counts, and create the row state that an optimizer makes lazily."""

    @property
    def managed_map(self) -> IdMap:
        if self.id_map is None:
            raise ValueError(f"Table '{self.name}' is not managed: its values are rows already.")
        return self.id_map

    def zero_fallback_rows(self) -> None:
        """Unless the table has been trained."""
        if self.id_map is not None and self.rows and not self.id_map.clock[:, STEP].any():
            self.weight[self.id_map._fallback_rows().to(self.weight.device)] = 0

    def refresh(self) -> None:
        """Make the rows that the latest step admitted ids to fresh."""
        id_map = self.managed_map
        activity = id_map._activity
        if activity.admissions:
            rows, ids = activity.admissions.rows, activity.admissions.ids
            kernels = id_map._kernels(rows)
            self._initializer.write(kernels, self.weight, rows, ids)
            self._clear(kernels, rows)
        if self._refreshed_calls is not None:
            self._refreshed_calls += 1

    def warn_of_misuse(self) -> None:
        """Called once all tables are refreshed, so that a warning may be an error."""
        if self._refreshed_calls not in (None, self.managed_map._activity.calls):
            self._refreshed_calls = None
            warnings.warn(
                f"Table '{self.name}': its map was trained apart from its embedding collection, so "
                "the ids admitted then did not get fresh rows. Use find() to look at a map.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _clear(self, kernels: Backend, rows: torch.Tensor) -> None:
        for tensor, initial in self.optimizer_state().values():
            fill_rows(kernels, tensor, rows, initial)


class HasTables(nn.Module):
    """Marks the module that holds a collection's tables."""

    tables: dict[str, Table]


def tables_of(model: nn.Module) -> dict[str, Table]:
    """The tables of every managed embedding collection in `model`, by name."""
    tables: dict[str, Table] = {}
    for module in model.modules():
        if isinstance(module, HasTables):
            if repeated := sorted(tables.keys() & module.tables.keys()):
                raise ValueError(f"Two collections have the tables {repeated}. Pass one at a time.")
            tables |= module.tables
    if not tables:
        raise ValueError(f"{type(model).__name__} holds no embedding collection of mc_modules.")
    return tables


def plain_optimizers(optimizer: Any) -> Iterator[torch.optim.Optimizer]:
    """The optimizers inside TorchRec's wrappers."""
    if hasattr(optimizer, "optimizers"):
        for _, inner in optimizer.optimizers:
            yield from plain_optimizers(inner)
    elif hasattr(optimizer, "_optimizer"):
        yield from plain_optimizers(optimizer._optimizer)
    else:
        yield optimizer


def _has_rows(value: Any, weight: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:1] == weight.shape[:1]


def _initial_value(name: str, group: dict[str, Any]) -> float:
    if name == "sum":  # Adagrad and row-wise Adagrad
        return float(group.get("initial_accumulator_value", 0.0))
    return float(group["lr"]) if name == "step_size" else 0.0  # Rprop


class UnshardedTable(Table):
    """A table in an `nn.EmbeddingBag` or `nn.Embedding`, trained by `torch.optim` optimizers."""

    def __init__(self, config: "BaseEmbeddingConfig", id_map: IdMap | None, holders: Any) -> None:
        super().__init__(config, id_map)
        self.holders = holders  # the collection's ModuleDict, in which a user can replace ours
        self.attached: list[torch.optim.Optimizer] = []
        self._warned = False

    def __getstate__(self) -> dict[str, Any]:
        # A copy gets an optimizer of its own; a copy of the old one would only hide the warning.
        return {**vars(self), "attached": [], "_warned": False}

    @property
    def parameter(self) -> nn.Parameter:
        return self.holders._modules[self.name].weight

    @property
    def weight(self) -> torch.Tensor:
        return self.parameter.data

    def check(self) -> None:
        if self.id_map is None:
            return
        weight, device = self.parameter, self.id_map.device
        own = self.holders._modules[self.name]._parameters.get("weight")
        if weight is not own or type(weight) not in (nn.Parameter, torch.Tensor):
            raise RuntimeError(
                f"Table '{self.name}' writes to its weights in place, so they must be a plain "
                "nn.Parameter. Remove any parametrization, and shard it only with "
                "sharding.default_sharders()."
            )
        shape = (self.config.num_embeddings, self.config.embedding_dim)
        if weight.device != device or weight.shape != shape or not weight.is_contiguous():
            raise RuntimeError(
                f"Table '{self.name}' needs contiguous weights of shape {list(shape)} on its map's "
                f"device, {device}, but they are {list(weight.shape)} on {weight.device}. Move the "
                "whole collection with .to(), and shard it only with sharding.default_sharders()."
            )

    def drop_gradient(self) -> None:
        self.parameter.grad = None

    def optimizers(self) -> list[tuple[torch.optim.Optimizer, dict[str, Any]]]:
        """Those that train this table, each with the table's parameter group."""
        weight = self.parameter
        return [
            (optimizer, group)
            for optimizer in (*self.attached, *getattr(weight, "_in_backward_optimizers", ()))
            for group in optimizer.param_groups
            if any(parameter is weight for parameter in group["params"])
        ]

    def optimizer_state(self) -> dict[str, RowState]:
        weight = self.parameter
        states: dict[str, RowState] = {}
        for index, (optimizer, group) in enumerate(self.optimizers()):
            for name, value in optimizer.state.get(weight, {}).items():
                if _has_rows(value, weight):
                    key = f"{name}.{index}" if name in states else name
                    states[key] = RowState(value, _initial_value(name, group))
        return states

    def can_adopt_optimizer_state(self, source: Table) -> bool:
        return isinstance(source, UnshardedTable) and (
            [type(o) for o, _ in source.optimizers()] == [type(o) for o, _ in self.optimizers()]
        )

    def adopt_optimizer_state(self, source: Table) -> None:
        if not isinstance(source, UnshardedTable) or not self.can_adopt_optimizer_state(source):
            return
        for (theirs, _), (ours, _) in zip(source.optimizers(), self.optimizers(), strict=True):
            for name, value in theirs.state.get(source.parameter, {}).items():
                if _has_rows(value, source.parameter):
                    value = self.weight.new_zeros((len(self.rows), *value.shape[1:]))
                ours.state[self.parameter][name] = copy.deepcopy(value)

    def warn_of_misuse(self) -> None:
        super().warn_of_misuse()
        if self._warned or not self.parameter.requires_grad or self.optimizers():
            return
        activity = self.managed_map._activity
        if not self.parameter.is_cpu and activity.calls % _STEPS_BETWEEN_SYNCS:
            return
        if activity.admissions and activity.admissions.reused.any():
            self._warned = True
            warnings.warn(
                f"Table '{self.name}' is reusing rows, and cannot reset their optimizer state. "
                "Call attach_optimizer(optimizer) on the collection.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _clear(self, kernels: Backend, rows: torch.Tensor) -> None:
        super()._clear(kernels, rows)
        if (gradient := self.parameter.grad) is not None:
            fill_rows(kernels, gradient, rows, 0.0)
