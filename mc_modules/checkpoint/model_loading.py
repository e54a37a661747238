"""Decides which of a model's entries a checkpoint has values for, and reads those."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch.nn.parameter import is_lazy

from ..core.shards import Shards, is_sharded, shards_of
from ..core.state_dicts import CheckpointError, check_contents, check_steps
from ..core.state_keys import has_torchrecs_maps, table_in_model
from ..store.keys import pieces
from ..tables.moving import refuse_other_hash
from .manifest import FORMAT_VERSION
from .model import EXTRA_STATE, Model, PlacedTable, is_object
from .saved import SavedModel

_LACKING, _CHECKED_ROWS = "The checkpoint lacks", 1 << 18


class ModelLoader:
    """Building it changes nothing. A table's ids and vectors are loaded together, or not at all."""

    def __init__(self, model: Model, saved: SavedModel, strict: bool) -> None:
        self._model, self._saved, self._strict = model, saved, strict
        self._tensors: dict[str, str] = {}  # the saved key of each that is read in place
        self._objects: dict[str, object] = {}  # the saved value of each other entry
        self.tables: list[PlacedTable] = []
        self.resized: list[PlacedTable] = []  # those of `tables` whose maps have another layout
        self.keys: set[str] = set()  # all that are loaded, under their first names
        self._left_out: dict[str, str] = {}  # by key, why
        self._read: set[str] = set()  # the saved model's keys that are pieces of an object
        self._observed = {  # quantization's observers take buffers of any shape
            prefix + name
            for prefix, module in model.modules
            if type(module).__module__.startswith("torch.ao.quantization")
            for name in module._buffers
        }
        rest = dict.fromkeys(filter(model.is_first, model.state))
        for prefix in model.maps:
            for key in self._take_map(prefix):
                rest.pop(key, None)
        for placed in model.tables:
            if placed.table.id_map is None:
                is_managed = any(key.startswith(placed.map_prefix) for key in saved.keys)
                why = "The checkpoint manages, and the model does not," if is_managed else None
                if self._take([placed.weight_key], why):
                    self.tables.append(placed)
                rest.pop(placed.weight_key, None)
        for key in rest:
            self._take([key])
        self.tables.sort(key=model.tables.index)
        # With no prefix, the other entries of `dcp.save` can be told from the model's only by name.
        roots = {key.partition(".")[0] for key in model.state}
        for key in saved.keys:
            is_of_model = saved.prefix or key.partition(".")[0] in roots or table_in_model(key)
            if is_of_model and key not in model.state and key not in self._read:
                self._left_out[key] = "The model lacks"
        for key in filter(self._is_tied_since, model.state):
            self._left_out[key] = "The model ties {} to another, and the checkpoint does not."

    @property
    def is_exact(self) -> bool:
        return not self._left_out

    def left_out(self) -> list[str]:
        """A sentence for each reason, which names all that is left out for it."""
        if self._left_out and has_torchrecs_maps(self._saved.keys):
            raise CheckpointError(
                f"{self._saved.folder} is a checkpoint of TorchRec's own managed-collision "
                "modules. Load it into those, and then call mc_modules.convert."
            )
        keys: dict[str, list[str]] = defaultdict(list)
        for key, why in self._left_out.items():
            keys[why].append(key)
        return [
            why.format(_in_words(own)) if "{}" in why else f"{why} {_in_words(own)}."
            for why, own in keys.items()
        ]

    def check_maps(self) -> None:
        """Refuse saved maps that contradict themselves. Our own saves have checked theirs."""
        saved, ranks = self._saved, self._model.ranks
        if saved.manifest is not None and saved.manifest.format_version == FORMAT_VERSION:
            return
        for prefix, id_map in self._model.maps.items():
            if prefix + "ids" not in self.keys or (layout := saved.layout(prefix)) is None:
                continue
            count = layout.num_partitions
            clock = saved.rows(prefix + "clock", range(count))
            check_steps(set(clock[:, 0].tolist()), id_map.label)
            share = range(ranks.rank * count // ranks.size, (ranks.rank + 1) * count // ranks.size)
            for group in pieces(share, max(_CHECKED_ROWS * count // layout.num_rows, 1)):
                names, rows = ("tag_bytes", "ids", "uses"), layout.rows(group)
                state = {name: saved.rows(prefix + name, rows) for name in names}
                check_contents(state | {"clock": clock}, "", layout, group, id_map.label)
            saved.tensors.forget_rows()

    def set_extra_states(self) -> None:
        """Offer modules their saved extra state. If one raises, all get their own back."""
        modules = {prefix + EXTRA_STATE: module for prefix, module in self._model.modules}
        with ExitStack() as undo:
            with self._model.ranks.together():
                for key in filter(modules.__contains__, self._objects):
                    own = copy.deepcopy(modules[key].get_extra_state())
                    undo.callback(modules[key].set_extra_state, own)
                    modules[key].set_extra_state(copy.deepcopy(self._objects[key]))
            undo.pop_all()

    def prepare(self) -> list[tuple[str, Shards]]:
        """The tensors to read into, with their saved keys. Tables of another size are left out."""
        state = self._model.state
        for key, found in self._tensors.items():
            if is_lazy(state[key]):
                state[key].materialize(self._saved.tensors.shape(found))
        return [(found, shards_of(state[key])) for key, found in self._tensors.items()]

    def finish(self) -> None:
        """Tell the modules, once all of their tensors have been read."""
        model, state = self._model, copy.copy(self._model.state)
        # A table that is left out can share a map that is not, and no collection takes a map alone.
        behind_maps = {
            own.weight_key for own in model.tables if own.map_prefix + "ids" in self.keys
        }
        kept = self.keys | behind_maps
        ours = {own.weight_key for own in model.tables}.union(*map(model.keys_of, model.maps))
        for key in model.state:
            first = model.names(key)[0]
            # TorchRec's own sharded EmbeddingCollection must be given all of its tables.
            if first not in kept and (first in ours or not is_sharded(state[key])):
                del state[key]
        state.update(self._objects)
        model.finish_load(state)

    def _is_tied_since(self, key: str) -> bool:
        """Whether it was saved with other values than the name under which it is loaded."""
        tensors, own, first = self._saved.tensors, self._saved.keys.get(key), self._saved.key(key)
        if own is None or first is None or tensors.entries[own] is tensors.entries[first]:
            return False
        if not (shape := tensors.shape(own)) or shape != tensors.shape(first):
            return repr(tensors.value(own)) != repr(tensors.value(first))
        spans = pieces(range(shape[0]), max(_CHECKED_ROWS // max(shape[1:].numel(), 1), 1))
        pairs = ((tensors.rows(own, rows), tensors.rows(first, rows)) for rows in spans)
        differs = not all(((a == b) | (a != a) & (b != b)).all() for a, b in pairs)
        tensors.forget_rows()
        return differs

    def _take_map(self, prefix: str) -> Iterator[str]:
        """Decide on a map and the weights behind it, and yield their keys."""
        model, layout = self._model, self._saved.layout(prefix)
        tables = [own for own in model.tables if own.table.id_map is model.maps[prefix]]
        keys, any_rows = model.keys_of(prefix), bool(tables) and layout != model.maps[prefix].layout
        why = next(filter(None, (self._misfit(key, any_rows) for key in keys)), None)
        if why == _LACKING and any(self._saved.key(own.weight_key) for own in tables):
            why = "The checkpoint has no ids for"
        taken = [
            own
            for own in tables
            if self._take([own.weight_key], why or self._other_hash(own), any_rows)
        ]
        if taken or not tables:
            self._take(keys, why, any_rows)
        self.tables += taken
        self.resized += taken if any_rows else []
        yield from (*keys, *(own.weight_key for own in tables))

    def _other_hash(self, placed: PlacedTable) -> str | None:
        try:
            if (signature := self._saved.table_field(placed, "input_hash")) is not None:
                refuse_other_hash(placed.table, signature)
        except ValueError:
            if self._strict:
                raise
            return "The checkpoint has another input_hash_func for"
        return None

    def _take(self, keys: list[str], why: str | None = None, any_rows: bool = False) -> bool:
        """Load all of `keys`, unless there is a reason `why` not, or one of them does not fit."""
        if why := why or next(filter(None, (self._misfit(key, any_rows) for key in keys)), None):
            self._left_out |= dict.fromkeys(keys, why)
            return False
        for key in keys:
            found = self._saved.key(key)
            if is_object(key, value := self._model.state[key]) or key in self._observed:
                self._objects[key] = self._object(key, value)
            elif found is None or self._saved.tensors.shape(found) is None:
                continue  # a lazy layer's, on both sides
            elif not any_rows:
                self._tensors[key] = found
            self.keys.add(key)
        return True

    def _misfit(self, key: str, any_rows: bool) -> str | None:
        value, found = self._model.state[key], self._saved.key(key)
        if key.endswith(EXTRA_STATE) or key in self._observed or not torch.is_tensor(value):
            return None if self._has_object(key, value) else _LACKING
        if found is not None and is_object(key, value):
            own = self._saved.tensors.value(found)
            is_alike = torch.is_tensor(own) and _form(own) == _form(value)
            return None if is_alike else "The checkpoint has another shape or layout for"
        theirs = None if found is None else self._saved.tensors.shape(found)
        if found is None or (theirs is None and not is_lazy(value)):
            return _LACKING
        if theirs is None or is_lazy(value):
            return None
        if (ours := shards_of(value).shape)[any_rows:] != theirs[any_rows:]:
            shapes = f"{list(theirs)} in the checkpoint and {list(ours)} in the model"
            return f"The shape of {{}} is {shapes}."
        return None

    def _has_object(self, key: str, value: object) -> bool:
        """A folder of `dcp.save` has the dicts of `get_extra_state` in pieces."""
        if self._saved.key(key) or self._saved.manifest or not isinstance(value, dict):
            return self._saved.key(key) is not None
        return all(self._has_object(f"{key}.{name}", own) for name, own in value.items())

    def _object(self, key: str, value: object) -> object:
        if (found := self._saved.key(key)) is not None:
            self._read.add(key)
            return self._saved.tensors.value(found)
        assert isinstance(value, dict)
        return {name: self._object(f"{key}.{name}", own) for name, own in value.items()}


def _in_words(keys: list[str]) -> str:
    """Each table is named once: by its weights if those are among `keys`, and else by its map."""
    weights, names = {table_in_model(key) for key in keys if key.endswith(".weight")}, []
    for key in keys:
        if (table := table_in_model(key)) is None:
            names.append(f"'{key}'")
        elif key.endswith(".weight") or table not in weights:
            names.append(f"the table '{table}' ({key.partition('.id_map.')[0]})")
    return ", ".join(dict.fromkeys(names))


def _form(tensor: torch.Tensor) -> object:
    return tensor.layout, tensor.is_quantized, tensor.is_nested or tensor.shape
