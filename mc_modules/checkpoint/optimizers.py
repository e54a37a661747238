"""Finds the optimizers of a model, under any wrapper, and lists them by each parameter's name."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..core.shards import Shards, is_sharded, shards_of
from ..core.state_dicts import CheckpointError
from ..tables.module_weights import ModuleWeights
from ..tables.optimizers import (
    inner_optimizers,
    is_keyed,
    nested_optimizers,
    note_optimizer,
    tensors_in,
)
from ..tables.wrappers import plain_name
from .model import FSDP, Model

if TYPE_CHECKING:
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        SplitTableBatchedEmbeddingBagsCodegen as FbgemmModule,
    )
    from torchrec.optim.keyed import KeyedOptimizer

State = dict[Any, Any]  # of a parameter: whatever its optimizer keeps, under whatever keys
Options = dict[str, Any]  # of a group of parameters

WRAPPER = "wrapper"  # the kind of state that one keeps under a parameter of its own making
# The kinds whose states of one name mean the same. FBGEMM's are in capitals.
_FAMILIES = {
    "EXACT_SGD": "SGD",
    "EXACT_ADAGRAD": "Adagrad",
    "EXACT_ROWWISE_ADAGRAD": "RowWiseAdagrad",
    **dict.fromkeys(["ADAM", "AdamW", "SparseAdam"], "Adam"),
}


@dataclass(eq=False)
class Slot:
    """One parameter in one optimizer. With no group, it is state that belongs to none."""

    names: list[str]  # its key, and then what else a checkpoint may call it
    parameter: torch.Tensor
    optimizer: Optimizer
    states: MutableMapping[torch.Tensor, State]  # the optimizer's, by parameter
    group: Options
    kind: str  # the optimizer's class, or FBGEMM's name for it
    is_given: bool  # whether the caller passed the optimizer, or we found it in the model
    is_fused: bool = False  # if so, its state exists from the start and is only written in place
    is_here: bool = True  # false where this rank has only its options
    whole: Shards | None = None  # if the parameter is a plain tensor of this rank's shards
    position: int = -1  # in the optimizer

    @property
    def key(self) -> str:
        return self.names[0]

    @property
    def state(self) -> State:
        """By the names that `torch.optim` uses."""
        state = self.state_in(self.states, self.parameter)
        return fused_state(state) if self.is_fused else state

    @property
    def package(self) -> str | None:
        """That of the optimizer's class, where that tells what its state is."""
        is_own = not self.is_fused and self.kind != WRAPPER
        return type(self.optimizer).__module__.partition(".")[0] if is_own else None

    @property
    def kernel(self) -> "FbgemmModule | None":
        """The FBGEMM module that updates the parameter on this rank, if one does."""
        module = getattr(self.optimizer, "_emb_module", None) if self.is_fused else None
        return module if isinstance(getattr(module, "iter", None), torch.Tensor) else None

    def state_in(self, states: Mapping[torch.Tensor, State], parameter: torch.Tensor) -> State:
        """What stands for this slot in an optimizer like its own, which trains `parameter`."""
        return states.get(parameter) or {}

    def assign(self, state: State) -> None:
        self.states.pop(self.parameter, None)
        if state:
            self.states[self.parameter] = state

    def columns(self, model: Model) -> dict[str, str]:
        """For each state of a table's rows, by its name here, what the table calls it."""
        if (table := model.table_at(self.key)) is None:
            return {}
        states, ours = table.weights.states().items(), list(tensors_in(self.state))
        if not self.is_fused:
            by_id = {id(own.tensor): column for column, own in states}
            return {name: by_id[id(own)] for name, own in ours if id(own) in by_id}
        by_address = {own.tensor.data_ptr(): column for column, own in states}
        shards = ((name, shard) for name, own in ours for shard in shards_of(own).local.values())
        return {name: by_address[shard.data_ptr()] for name, shard in shards}

    def shards(self, name: str, tensor: torch.Tensor) -> Shards:
        """One of the state's tensors, as a part of all ranks' state."""
        if self.whole is None or not tensor.dim():
            return shards_of(tensor)
        shape, _, local, _ = self.whole
        if tensor.shape != self.parameter.shape:
            if tensor.shape[1:].numel() > 1 or self.parameter.shape != (len(tensor), *shape[1:]):
                raise CheckpointError(
                    f"The state '{name}' that {self.kind} has for the sharded '{self.key}' is each "
                    "rank's own, so it cannot be saved. Give the table a fused optimizer."
                )
            shape = torch.Size([shape[0], *tensor.shape[1:]])
        parts = tensor.detach().split([len(own) for own in local.values()])
        offsets = (at[: tensor.dim()] for at in local)
        return Shards(shape, tensor.dtype, dict(zip(offsets, parts, strict=True)))


class _CommonSlot(Slot):
    """What an optimizer keeps for all of its parameters, under keys that are none of them."""

    def state_in(self, states: Mapping[torch.Tensor, State], parameter: torch.Tensor) -> State:
        return {key: own for key, own in states.items() if not torch.is_tensor(key)}

    def assign(self, state: State) -> None:
        for key in self.state:
            del self.states[key]
        self.states.update(state)


def family_of(kind: str) -> str:
    return _FAMILIES.get(kind, kind)


def fused_state(state: State) -> State:
    """TorchRec has `<table>.momentum1` for the first state, whatever that is."""
    names = {key.rpartition(".")[2].replace("momentum_", "momentum"): v for key, v in state.items()}
    first = "exp_avg" if names.keys() & {"exp_avg_sq", "momentum2"} else "sum"
    usual = {"momentum1": first, "momentum2": "exp_avg_sq"}
    return {usual.get(n, n): value for n, value in names.items() if n not in ("stateless", "iter")}


def given_optimizers(optimizer: object) -> list[Optimizer]:
    """The `optimizer` argument, which is None, one, or several in a list or a dict.

    A wrapper need not be an `Optimizer`. `Optimizers` refuses what does not act as one.
    """
    if isinstance(optimizer, Mapping):
        optimizer = list(optimizer.values())
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    return cast(list[Optimizer], [each for each in given if each is not None])


def all_within(optimizers: Iterable[object]) -> list[Optimizer]:
    """These and those that they wrap, each once."""
    real = (cast(Optimizer, own) for own in optimizers if hasattr(own, "param_groups"))
    return list({id(own): own for root in real for own in nested_optimizers(root)}.values())


def is_zero(optimizer: object) -> bool:
    """Importing ZeroRedundancyOptimizer compiles TorchScript, and a wrapper can pose as one."""
    return "_overlap_with_ddp" in vars(optimizer)


@dataclass
class FsdpState:
    """The state that an optimizer has under FSDP's first version, by whole parameter."""

    model: Model
    optimizer: Optimizer
    states: dict[torch.Tensor, State] = field(default_factory=dict)

    @property
    def is_flat(self) -> bool:
        """Whether several parameters have one step count, as without `use_orig_params`."""
        return any(
            hasattr(p, "_fqns") for own in self.optimizer.param_groups for p in own["params"]
        )

    def slots(self, is_given: bool) -> Iterator[Slot]:
        """Every rank calls it."""
        try:
            with self.model.unwrapped() as module:
                self._gathered = FSDP.optim_state_dict(module, self.optimizer)
        except RuntimeError as error:
            raise CheckpointError(
                f"FSDP cannot gather the state of {type(self.optimizer).__name__}, which must have "
                f"all parameters of a unit or none: {error}"
            ) from error
        self._parameters, own = {}, self.optimizer
        for group, listed in zip(own.param_groups, self._gathered["param_groups"], strict=True):
            for name in listed["params"]:
                key = self.model.own_name(name)
                parameter = self._parameters[name] = self.model.state[key]
                self.states[parameter] = self._gathered["state"].get(name, {})
                names = self.model.names(key)
                yield Slot(names, parameter, own, self.states, group, type(own).__name__, is_given)

    def write_back(self) -> None:
        """Every rank calls it. The optimizer's dicts stay those that its wrappers hold."""
        own = self.optimizer
        whole = {n: self.states[p] for n, p in self._parameters.items() if self.states.get(p)}
        with self.model.unwrapped() as module:
            state = FSDP.optim_state_dict_to_load(module, own, self._gathered | {"state": whole})
        (twin := copy.copy(own)).load_state_dict(state)
        own.state.clear()
        own.state.update(twin.state)


class Optimizers:
    """The `given` optimizers, the fused ones and the tables' own in `model`, and any `others`."""

    def __init__(
        self, model: Model, given: list[Optimizer], others: Iterable[Optimizer] = ()
    ) -> None:
        for each in given:
            if not hasattr(each, "param_groups"):
                raise TypeError(
                    f"Expected an optimizer or a list of them, not {type(each).__name__}. Put "
                    "anything else, such as a scheduler's state_dict(), in extra."
                )
        self._model, self.given = model, all_within(given)
        self.slots: list[Slot] = []
        self.fsdp_states: list[FsdpState] = []
        self._keys = {id(p): key for key, p in reversed(list(model.parameters()))}
        found = all_within([*self._found(), *others])
        nodes = list({id(own): own for own in (*self.given, *found)}.values())
        keyed: list[KeyedOptimizer] = [own for own in nodes if is_keyed(own)]
        self._aliases = {id(p): key for own in keyed for key, p in own.params.items()}
        within_zero = all_within(i for own in nodes if is_zero(own) for i in inner_optimizers(own))
        held: set[object] = set()  # the dicts of state, and the fused or made-up parameters
        for own in nodes:
            is_given = any(own is other for other in self.given)
            if is_keyed(own):
                self.slots += self._keyed_slots(own, is_given, held)
            elif "state" in vars(own) and id(own.state) not in held and own not in within_zero:
                held.add(id(own.state))
                slots = list(self._plain_slots(own, is_given))
                self.slots += slots + _common_slot(slots)
        ages = {id(own): note_optimizer(own).age for own in nodes}
        self.slots.sort(key=lambda slot: ages[id(slot.optimizer)])

    def _found(self) -> Iterator[Optimizer]:
        taken: tuple[str, ...] = ()
        for prefix, module in self._model.modules:
            if hasattr(type(module), "fused_optimizer") and not prefix.startswith(taken):
                taken += (prefix,)
                optimizer: KeyedOptimizer = module.fused_optimizer
                if callable(optimizer):  # an unsharded fused collection's, with shorter names
                    optimizer = optimizer()
                    prefix += (
                        "embedding_bags." if hasattr(module, "embedding_bags") else "embeddings."
                    )
                params = optimizer.params
                self._keys |= {id(p): self._model.own_name(prefix + n) for n, p in params.items()}
                yield optimizer
        for placed in self._model.tables:
            if isinstance(weights := placed.table.weights, ModuleWeights):
                yield from weights.optimizers()
        for _, parameter in self._model.parameters():
            in_backward = getattr(parameter, "_in_backward_optimizers", ())
            yield from (own for own in in_backward if not is_keyed(own))

    def _names(self, parameter: torch.Tensor) -> list[str]:
        alias = self._aliases.get(id(parameter))
        return [*self._model.names(self._keys[id(parameter)]), *filter(None, [alias])]

    def _keyed_slots(
        self, own: "KeyedOptimizer", is_given: bool, held: set[object]
    ) -> Iterator[Slot]:
        """TorchRec's. A wrapper has only the parameters that it made up, as a warm-up does."""
        groups = {id(p): group for group in own.param_groups for p in group["params"]}
        for name, parameter in own.params.items():
            key, group = self._keys.get(id(parameter)), groups.get(id(parameter))
            if hasattr(parameter, "is_stand_in") or (key or id(parameter)) in held:
                continue
            if key is None and group is None:
                held.add(id(parameter))
                yield Slot([f"#{name}"], parameter, own, own.state, {}, WRAPPER, is_given)
            elif key is not None and group is not None and not inner_optimizers(own):
                held.add(key)
                kind = getattr(getattr(own, "_emb_module", None), "optimizer", None)
                kind = type(own).__name__ if kind is None else kind.name
                names = self._names(parameter)
                yield Slot(names, parameter, own, own.state, group, kind, is_given, is_fused=True)

    def _plain_slots(self, own: Optimizer, is_given: bool) -> Iterator[Slot]:
        pairs = [(p, group) for group in own.param_groups for p in group["params"]]
        if any(getattr(parameter, "_fsdp_flattened", False) for parameter, _ in pairs):
            self.fsdp_states.append(FsdpState(self._model, own))
            yield from self.fsdp_states[-1].slots(is_given)
            return
        if is_zero(own):  # its groups count, and each rank's inner optimizer has some of the state
            if vars(own)["_overlap_with_ddp"]:
                raise CheckpointError(
                    "A ZeroRedundancyOptimizer with overlap_with_ddp=True has its state where it "
                    "cannot be saved or loaded. Build it without that option."
                )
            own = vars(own)["optim"]
        here = {id(p) for group in own.param_groups for p in group["params"]}
        outside = self._outside(own, [p for p, _ in pairs]) if is_given else {}
        for position, (parameter, group) in enumerate(pairs):
            if id(parameter) in outside:
                names = [f"#{outside[id(parameter)]}", f"#{position}"]
            elif id(parameter) in self._keys:
                names = self._names(parameter)
            else:
                continue
            slot = Slot(names, parameter, own, own.state, group, type(own).__name__, is_given)
            slot.is_here, slot.position = id(parameter) in here, position
            if is_sharded(value := self._model.state.get(slot.key)) and not is_sharded(parameter):
                if any(map(is_keyed, getattr(parameter, "_in_backward_optimizers", ()))):
                    continue  # a rank's view of a fused table, which gets no gradient
                slot.whole = shards_of(value)
                slot.is_here &= bool(slot.whole.local)
            yield slot

    def _outside(self, own: Optimizer, parameters: list[torch.Tensor]) -> dict[int, str]:
        """A name for each parameter that the model lacks: its own, or a shape that no other has."""
        real = [p for p in parameters if not hasattr(p, "is_stand_in")]
        names = {
            id(p): self._aliases.get(id(p)) or str(None if is_lazy(p) else list(p.shape))
            for p in real
            if id(p) not in self._keys
        }
        if names and (len(names) == len(real) or max(Counter(names.values()).values()) > 1):
            raise CheckpointError(
                f"{type(own).__name__} trains parameters that the model does not have, and that "
                f"therefore have no name to keep their state under: {list(names.values())!s:.200}. "
                "Pass a model that holds them all, such as an nn.ModuleDict of its parts."
            )
        return {key: plain_name(name) for key, name in names.items()}


def _common_slot(slots: list[Slot]) -> list[Slot]:
    """For the state that an optimizer shares among these. Any of their names finds it."""
    if not slots or (first := slots[0]).package in ("torch", "torchrec"):
        return []
    names, own = sorted(f"#{slot.key}" for slot in slots), first.optimizer
    stand_in = torch.ones(2, 2)  # for a twin of the optimizer to train
    return [_CommonSlot(names, stand_in, own, own.state, {}, first.kind, first.is_given)]
