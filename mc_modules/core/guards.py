"""Refuses the ways of running a map that would be silently wrong."""

import time
from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def refuse_replicas(id_map: object, owner: str, was_left_whole: bool) -> None:
    """Raise if an unsharded map is about to train under a wrapper that replicates it."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    if "_is_fsdp_managed_module" in vars(id_map):
        wrapper = "FSDP"
    elif ddp is not None and ddp.process_group.size() > 1:
        wrapper = "DistributedDataParallel"
    elif was_left_whole:
        wrapper = "DistributedModelParallel"
    else:
        return
    raise RuntimeError(
        f"{owner} is trained unsharded under {wrapper}, where each rank would give the same row to "
        "another id. Use DistributedModelParallel with sharders=sharding.default_sharders()."
    )


def refuse_recomputation(owner: str) -> None:
    """Raise if a map is about to train during a backward."""
    if torch._C._current_graph_task_id() != -1:
        raise RuntimeError(
            f"{owner} was called in training mode during a backward, as activation checkpointing "
            "does. That would be a second step, with other rows. Call it outside the checkpointed "
            "function, and pass its output in."
        )


def refuse_recording(owner: str) -> None:
    """Raise under a tracer that records one run. It would miss what kernels and Python do."""
    if not torch.compiler.is_compiling() and (
        torch._C._is_tracing() or (is_in_torch_dispatch_mode() and _has_proxy_mode())
    ):
        raise RuntimeError(
            f"{owner}: torch.jit.trace and make_fx cannot record a lookup, whose result would "
            "ignore later ids. Give snapshot.module(frozen=True) to torch.export, or trace it with "
            "torch.fx and then script it."
        )


def _has_proxy_mode() -> bool:
    """`make_fx`'s, which is on another stack under `pre_dispatch=True`."""
    key = torch._C._TorchDispatchModeKey.PROXY
    return bool(torch._C._get_dispatch_mode(key) or torch._ops._get_dispatch_mode_pre_dispatch(key))


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which PyTorch 2.9 also says under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def is_last_backward() -> bool:
    """Whether the backward under way frees its graph, so that a node can drop what it kept."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def keeps_values(convert: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> bool:
    """Whether a function given to `Module._apply` is one like `to`, not one like `to_empty`."""
    if device.type == "meta":
        return False
    # Values that no freed memory holds.
    probe = torch.arange(8, device=device) + time.time_ns()
    result = convert(probe)
    return not result.is_meta and torch.equal(result.to(probe), probe)
