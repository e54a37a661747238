"""Gradients that wait for `step()`, summed by row, and the parameter that stands for them.

A rank has the gradient of its own rows only, and `GradScaler` and clipping must do the same on all.
So they get a parameter whose `grad` is the norm over all ranks, beside two tiny probes of
opposite signs. Scaling changes all three, a limit on values only the norm, and anything else parts
the probes. So what was done can be read off, and done again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from mc_modules.batch.features import Lookup, Reads, sum_bags
from mc_modules.core.bags import edges_of
from mc_modules.core.memory import repeat, upload
from mc_modules.tables.ranks import Ranks

from ..torchrec_internals import allow_foreach, mark_as_fused

STAND_IN = "waiting_gradients"
_PROBE = 2.0**-60
_WHAT = "The gradients that wait in a managed collection"
_NORMS = torch._foreach_norm, torch.linalg.vector_norm, torch.norm, torch.Tensor.norm


@allow_foreach
class _Norm(torch.Tensor):
    """The stand-in's `grad`. It can tell the 2-norm only, and only until values are clipped."""

    is_clipped = False

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        ours = [own for own in tree_leaves(args[:1]) if isinstance(own, cls)]
        if func in _NORMS:
            kind = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p", 2))
            if kind not in (2, "fro"):
                raise ValueError(
                    f"{_WHAT} can be clipped by value or with norm_type=2, not {kind}."
                )
            if any(own.is_clipped for own in ours):
                raise ValueError(f"{_WHAT} have no norm once clipped by value. Take it before.")
        for own in ours if "clamp" in name and name.endswith("_") else ():
            own.is_clipped = True
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


@dataclass
class _Sums:
    """Those of one width. The tensors have room to grow."""

    keys: torch.Tensor  # int64: rows, counted over all tables; -1 where one was dropped
    gradients: torch.Tensor
    count: int = 0


class WaitingGradients:
    """The fused optimizer always has the stand-in, and the model only while gradients wait.

    So clipping finds it in both, and no dense optimizer gets it.

    Args:
        lookups: Those of a step's reads.
        tables: The number of each one's table.
        dims: Each one's width.
        rows: For each table, how many this rank has.
        ranks: The collection's.
    """

    def __init__(
        self,
        lookups: Sequence[Lookup],
        tables: np.ndarray,
        dims: np.ndarray,
        rows: list[int],
        ranks: Ranks,
    ) -> None:
        self._lookups, self._tables, self._dims, self._ranks = lookups, tables, dims, ranks
        # Keys follow the order of the lookups, and a table's first lookup gets all of its rows.
        self._first_lookups = np.unique(tables, return_index=True)[1]
        sizes = np.zeros_like(tables)
        sizes[self._first_lookups] = rows
        self._edges = edges_of(sizes)
        self._slots = torch.zeros(sum(rows), dtype=torch.int32, device=ranks.device)  # from 1 on
        self._by_width: dict[int, _Sums] = {}
        self._square = torch.zeros(1, dtype=torch.float64, device=ranks.device)
        self._shown: torch.Tensor | None = None  # the stand-in's grad, as it was set
        self.shown_in: dict[str, nn.Parameter | None] = {}  # a module's parameters
        self.stand_in = mark_as_fused(nn.Parameter(self._square.new_zeros(3, dtype=torch.float32)))

    def add(self, reads: Reads, gradient: torch.Tensor, learning: np.ndarray) -> None:
        """Add the `gradient` of the replies, for the lookups that are `learning`. All ranks do."""
        self._follow_stand_in()
        firsts = self._edges[self._first_lookups[self._tables]]
        wanted = learning & (np.array(reads.sizes) > 0)
        for width in np.unique(self._dims[wanted]).tolist():
            lookups = np.flatnonzero(wanted & (self._dims == width))
            own = reads.pick(lookups)
            keys = own.ids + repeat(firsts[lookups], own.sizes, gradient.device)
            keys, terms = keys.unique(return_inverse=True)
            with torch.enable_grad():  # this backward adds in a fixed order on any device
                rows = gradient.new_zeros((len(keys), width), requires_grad=True)
                bags = sum_bags(rows, terms, own.offsets, own.scales)
                lines = gradient.unfold(0, width, 1).index_select(0, own.places)  # type: ignore[arg-type]
                self._add_rows(keys, torch.autograd.grad(bags, rows, lines)[0])
        self._show()

    def _add_rows(self, keys: torch.Tensor, totals: torch.Tensor) -> None:
        sums = self._by_width.setdefault(totals.shape[1], _Sums(keys[:0], totals[:0]))
        new = keys[self._slots[keys] == 0]
        start, sums.count = sums.count, sums.count + len(new)
        if (room := sums.count - len(sums.keys)) > 0:
            room = max(room, len(sums.keys))
            sums.keys = torch.cat([sums.keys, keys.new_empty(room)])
            sums.gradients = torch.cat([sums.gradients, totals.new_zeros(room, totals.shape[1])])
        sums.keys[start : sums.count] = new
        self._slots[new] = torch.arange(start + 1, sums.count + 1, device=keys.device).int()
        slots = self._slots[keys].long() - 1
        before = sums.gradients.index_select(0, slots)
        sums.gradients.index_copy_(0, slots, totals.add_(before))
        self._square += _square_of(totals) - _square_of(before)

    def take(self) -> tuple[Reads, torch.Tensor] | None:
        """A bag for each row that has a gradient, and the flat gradient of those; or None."""
        if self._shown is None or self.was_cleared():
            return None
        self._follow_stand_in()
        keys, places, values = [self._slots[:0].long()], [self._slots[:0].long()], [self._shown[:0]]
        for width, sums in self._by_width.items():
            own = (sums.keys[: sums.count] >= 0).nonzero().view(-1)
            keys.append(sums.keys[own])
            places.append(sum(map(len, values)) + own * width)
            values.append(sums.gradients[: sums.count].view(-1))
        (rows, order), device = torch.cat(keys).sort(), self._slots.device
        sizes = torch.searchsorted(rows, upload(self._edges, device)).diff().tolist()
        rows -= repeat(self._edges[:-1], sizes, device)
        offsets = torch.arange(len(rows) + 1, device=device)
        reads = Reads(self._lookups, rows, sizes, offsets, sizes, None, torch.cat(places)[order])
        return reads, values[1] if len(values) == 2 else torch.cat(values)

    def drop(self, table: int, rows: torch.Tensor | None = None) -> None:
        """Forget the gradient of a table, or of some of its `rows`. `recount` should follow."""
        lookup = self._first_lookups[table]
        if (sums := self._by_width.get(self._dims[lookup])) is not None:
            keys, (first, end) = sums.keys[: sums.count], self._edges[lookup : lookup + 2].tolist()
            gone = (
                (keys >= first) & (keys < end) if rows is None else torch.isin(keys, rows + first)
            )
            self._slots[keys[gone]], sums.gradients[: sums.count][gone], keys[gone] = 0, 0, -1

    def clear(self) -> None:
        for sums in self._by_width.values():
            self._slots.index_fill_(0, sums.keys[: sums.count].clamp(min=0), 0)
            if sums.keys.is_cuda:  # a backward may have made them on another stream
                for tensor in (sums.keys, sums.gradients):
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
        if self._shown is not None:
            self._square.zero_()
        self._by_width, self._shown, self.stand_in.grad = {}, None, None
        self.shown_in[STAND_IN] = None

    def was_cleared(self) -> bool:
        """Whether the stand-in's gradient has been taken away, as by a model's `zero_grad()`."""
        gradient = self.stand_in.grad
        return self._shown is not None and (gradient is None or not gradient[1])

    def recount(self) -> None:
        """Show the norm of what is left. All ranks do."""
        self._follow_stand_in()
        self._square = self._count_square()
        self._show()

    def _count_square(self) -> torch.Tensor:
        squares = (_square_of(sums.gradients) for sums in self._by_width.values())
        return sum(squares, torch.zeros_like(self._square))

    def _show(self) -> None:
        square = self._square.clamp(min=0)
        dist.all_reduce(square, group=self._ranks.group)
        probes = upload(np.array([_PROBE, -_PROBE]), square.device)
        self._shown = torch.cat([square.sqrt(), probes]).float()
        self.stand_in.grad = self._shown.clone().as_subclass(_Norm)
        self.shown_in[STAND_IN] = self.stand_in

    def _follow_stand_in(self) -> None:
        """Do to the gradients what has been done to their stand-in."""
        if self._shown is None or self.stand_in.grad is None:
            return
        was, _, _, norm, probe, mirror = torch.cat([self._shown, self.stand_in.grad]).tolist()
        if abs(probe + mirror) > 0:
            raise RuntimeError(f"{_WHAT} can be scaled and clipped, and changed in no other way.")
        factor = probe / _PROBE
        is_cleaned = math.isnan(was) and not math.isnan(norm)  # by nan_to_num_
        is_limited = abs(norm) < abs(was * factor) * (1 - 1e-5)
        if factor != 1 or is_limited or is_cleaned:
            for sums in self._by_width.values():
                sums.gradients.mul_(factor)
                if is_cleaned:
                    sums.gradients.nan_to_num_()
                if is_limited:
                    sums.gradients.clamp_(-abs(norm), abs(norm))
            self._square = self._count_square()


def _square_of(values: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(values, dtype=torch.float64).square()
