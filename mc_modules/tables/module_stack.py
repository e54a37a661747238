"""The weights of an unsharded collection, which autograd and `torch.optim` train.

Each is a parameter of its own, so it takes an op of its own, as in a plain collection.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import compress
from operator import attrgetter, itemgetter
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.nn.functional import embedding

from ..batch.features import Outline, Reads, picked
from ..batch.pooling import by_lookup
from .optimizers import known_optimizers, state_addresses
from .row_access import fill_rows
from .weights import NEVER, Guarding, WeightStack

# Weights that no known optimizer trains, and that have not moved after this many backwards, are
# taken to have been left out of the optimizer. Their gradient, which nobody clears, holds no rows.
_MOST_STEPS_UNANSWERED = 64
_WEIGHT, _FORM = attrgetter("weight"), attrgetter("shape", "dtype")


class ModuleStack(WeightStack):
    """Those in `holders`, which their user can move or replace at any time."""

    def __init__(self, holders: nn.ModuleDict, outline: Outline) -> None:
        self.names = list(dict.fromkeys(map(itemgetter(0), outline.lookups)))
        super().__init__(len(self.names))
        self.holders, self._pooled = holders, outline.pooled
        self._table_of = [self.names.index(lookup.table) for lookup in outline.lookups]
        self.follows_lr = False  # whether a new row's optimizer state does
        self._versions = np.zeros(len(self.names), np.int64)  # at the latest backward
        self._latest = np.full(len(self.names), NEVER)  # that backward's step
        self._unanswered = np.zeros(len(self.names))  # backwards; -inf once any has been applied

    def _holders(self) -> list[Any]:
        return picked(self.holders._modules, self.names)  # type: ignore[arg-type]

    def _parameters(self) -> list[torch.Tensor]:
        return list(map(_WEIGHT, self._holders()))

    def fingerprint(self) -> object:
        weights = self._parameters()
        addresses = [*map(id, weights), *map(torch.Tensor.data_ptr, weights)]
        states = object() if self.follows_lr else state_addresses(weights)
        return addresses, [*map(_FORM, weights)], states

    def gradients(self) -> list[torch.Tensor | None]:
        return list(map(attrgetter("grad"), self._parameters()))

    def note_backward(self, steps: np.ndarray) -> None:
        noted = steps < NEVER
        self.earliest[noted] = np.minimum(self.pending_since(), steps)[noted]
        self._versions[noted] = self._versions_of(noted)
        self._unanswered += noted & (steps != self._latest)
        self._latest[noted] = steps[noted]

    def pending_since(self) -> np.ndarray:
        waiting = self.earliest < NEVER
        if not waiting.any():
            return self.earliest
        stepped = np.flatnonzero(waiting)[self._versions_of(waiting) != self._versions[waiting]]
        self.earliest[stepped], self._unanswered[stepped] = NEVER, -math.inf
        since, weights = self.earliest.copy(), self._parameters()
        for index in np.flatnonzero(since < NEVER):
            is_left_out = self._unanswered[index] > _MOST_STEPS_UNANSWERED
            if (is_left_out and not known_optimizers(weights[index])) or _is_cleared(
                weights[index]
            ):
                since[index] = NEVER
        return since

    def _versions_of(self, wanted: np.ndarray) -> list[int]:
        """An optimizer's step changes them."""
        return list(map(attrgetter("_version"), compress(self._parameters(), wanted)))

    def read(self, reads: Reads, guard: Guarding | None) -> list[torch.Tensor]:
        holders = picked(self._holders(), self._table_of)
        weights = [holder.weight for holder in holders]
        rows, offsets, scales = cast(tuple[Any, ...], by_lookup(reads, self._pooled))
        vectors: list[Any]
        if reads.scales is not None:
            scales = [own.to(weight.dtype) for own, weight in zip(scales, weights, strict=True)]
        parts, bag = zip(weights, rows, offsets, scales, holders, strict=True), torch.embedding_bag
        if self._pooled:
            vectors = [bag(w, r, o, False, 0, h.sparse, s, True)[0] for w, r, o, s, h in parts]
        else:
            vectors = [_embed(weight, own, holder) for weight, own, _, _, holder in parts]
        if guard is not None:
            backward = _Backward(guard, self._parameters())
            lookups = zip(self._table_of, vectors, strict=True)
            for table, own in compress(lookups, map(attrgetter("requires_grad"), vectors)):
                own.grad_fn.register_hook(partial(backward.pass_on, table))
        return list(map(torch.Tensor.float, vectors))


class _Backward:
    """Comes between each lookup's backward and the gradient of its table."""

    def __init__(self, guard: Guarding, parameters: Sequence[torch.Tensor]) -> None:
        self._guard, self._learning = (
            guard,
            np.array([*map(attrgetter("requires_grad"), parameters)]),
        )
        self._task: int | None = None
        self._removed: dict[int, torch.Tensor] = {}

    def pass_on(self, table: int, gradients: tuple[Any, ...], _: object) -> tuple[Any, ...] | None:
        if self._task != (task := torch._C._current_graph_task_id()):
            self._removed, self._task = self._guard.admit(self._learning, waits=True), task
        return _without(gradients, self._removed[table]) if table in self._removed else None


def _without(gradients: tuple[Any, ...], rows: torch.Tensor) -> tuple[Any, ...] | None:
    if gradients[0] is None:
        return None
    own = gradients[0].clone()  # a sparse one shares its values with the output's gradient
    fill_rows(own, rows, 0.0)
    return own, *gradients[1:]


def _embed(weight: torch.Tensor, rows: torch.Tensor, holder: Any) -> torch.Tensor:
    by_frequency = holder.scale_grad_by_freq
    return embedding(rows, weight, holder.padding_idx, None, 2.0, by_frequency, holder.sparse)


def _is_cleared(weight: torch.Tensor) -> bool:
    gradient = weight.grad
    return gradient is None or not (gradient._values() if gradient.is_sparse else gradient).any()
