"""A model's state outside its managed collections, which every version has in `extra`."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ...core.shards import is_sharded, shards_of
from ...tables.ranks import Ranks
from ...tables.wrappers import wrapped_by
from .. import encoding
from ..extra import TensorStream, fault_of
from ..manifest import Manifest, SnapshotError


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

    def without_tables(module: nn.Module) -> nn.Module:
        """`module`, or a shallow copy with other children. Its hooks on the state dict stay."""
        if module in parts:
            return nn.Module()
        if (inner := wrapped_by(module)) is not None:
            return without_tables(inner)
        children = {
            name: None if child is None else without_tables(child)
            for name, child in module._modules.items()
        }
        if all(child is module._modules[name] for name, child in children.items()):
            return module
        twin = object.__new__(type(module))
        vars(twin).update(vars(module), _modules=children)
        return twin

    return dict(without_tables(model).state_dict(keep_vars=True))


def check_dense(dense: Mapping[str, object]) -> None:
    """Refuse what this rank holds of the state, unless it can be published."""
    for name, value in dense.items():
        for own in shards_of(value).local.values() if is_sharded(value) else [value]:
            if fault := fault_of(name, own):
                raise ValueError(
                    f"The model's '{name}' {fault}. If servers do not need it, export only the "
                    "managed collections, as a base, and pass what they need as extra."
                )


def with_extra(dense: Mapping[str, object], extra: Mapping[str, torch.Tensor]) -> dict[str, object]:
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


def _is_copy(given: torch.Tensor, own: object) -> bool:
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


class _Box(NamedTuple):
    """Where a piece lies in the whole tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def within(self, start: int, stop: int) -> "_Box":
        """Its part of the rows from `start` to `stop`, which may be empty."""
        first, end = max(self.offsets[0], start), min(self.offsets[0] + self.sizes[0], stop)
        return _Box((first, *self.offsets[1:]), (max(end - first, 0), *self.sizes[1:]))


def gathered(name: str, value: object, ranks: Ranks) -> TensorStream:
    """A sharded tensor, such as one of TorchRec's plain tables, on its way to rank 0.

    Every rank must call it, and then exhaust the chunks, of which only rank 0 gets any.
    """
    shape, dtype, local, _ = shards_of(value)
    pieces = {  # a scalar counts as one row
        _Box(at or (0,), tuple(own.shape) or (1,)): own if at else own.view(1)
        for at, own in local.items()
    }
    holders = {box: rank for rank, own in enumerate(ranks.gather(list(pieces))) for box in own}
    if sum(math.prod(box.sizes) for box in holders) != math.prod(shape):
        raise ValueError(
            f"The model's '{name}' is sharded over other ranks than its managed collections. "
            "Export a base of only those, and pass the rest, gathered on rank 0, as extra."
        )
    return TensorStream(dtype, shape, _bands(pieces, holders, tuple(shape) or (1,), dtype, ranks))


def _bands(
    pieces: dict[_Box, torch.Tensor],
    holders: dict[_Box, int],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    ranks: Ranks,
) -> Iterator[torch.Tensor]:
    """A few whole rows at a time, each put together from the ranks' parts of it."""
    step = max(encoding.CHUNK_BYTES // max(math.prod(shape[1:]) * dtype.itemsize, 1), 1)
    boxes = sorted(holders, key=holders.__getitem__)  # the order in which their values arrive
    for start in range(0, shape[0], step):
        stop = min(start + step, shape[0])
        parts = {box: part for box in boxes if (part := box.within(start, stop)).sizes[0]}
        own, counts = [torch.empty(0, dtype=dtype, device=ranks.device)], [0] * ranks.size
        for box, part in parts.items():
            counts[holders[box]] += math.prod(part.sizes) * dtype.itemsize
            if holders[box] == ranks.rank:
                rows = pieces[box].narrow(0, part.offsets[0] - box.offsets[0], part.sizes[0])
                own.append(rows.reshape(-1).to(ranks.device))
        data, nothing = torch.cat(own).view(torch.uint8), [0] * ranks.size
        if ranks:
            data = ranks.all_to_all(
                data, [len(data), *nothing[1:]], nothing if ranks.rank else counts
            )
        if ranks.rank:
            continue
        band = torch.empty((stop - start, *shape[1:]), dtype=dtype, device="cpu")
        sizes = [math.prod(part.sizes) for part in parts.values()]
        for part, values in zip(parts.values(), data.view(dtype).split(sizes), strict=True):
            offsets = (part.offsets[0] - start, *part.offsets[1:])
            place = tuple(slice(at, at + n) for at, n in zip(offsets, part.sizes, strict=True))
            band[place] = values.view(part.sizes)
        yield band
