"""TorchRec's sorted module (MCH) and its policies, as a front on our engine."""

from collections.abc import Callable
from typing import Any

import torch

from .core.checks import whole_number
from .filters import Filter, admission_for
from .legacy.names import old_names_of
from .module import ManagedCollisionModule

_EVICTIONS = {
    "LFU_EvictionPolicy": "lfu",
    "LRU_EvictionPolicy": "lru",
    "DistanceLFU_EvictionPolicy": "frequency",
}


class _Policy:
    def __init__(self, threshold_filtering_func: Filter | None = None) -> None:
        self._threshold_filtering_func = threshold_filtering_func


class _DecayingPolicy(_Policy):
    def __init__(
        self,
        decay_exponent: float = 1.0,
        threshold_filtering_func: Filter | None = None,
    ) -> None:
        super().__init__(threshold_filtering_func)
        self._decay_exponent = decay_exponent


class LFU_EvictionPolicy(_Policy):
    """Means `eviction="lfu"`."""


class LRU_EvictionPolicy(_DecayingPolicy):
    """Means `eviction="lru"`. Every positive `decay_exponent` ranks ids alike."""


class DistanceLFU_EvictionPolicy(_DecayingPolicy):
    """Means `eviction="frequency"`, the default; with a `decay_exponent` of 0, `"lfu"`."""


def _eviction(policy: _Policy) -> str:
    name, exponent = type(policy).__name__, getattr(policy, "_decay_exponent", 1)
    eviction = _EVICTIONS[name]
    if exponent == 1 or (eviction == "lru" and exponent > 0):
        return eviction
    if exponent == 0 and eviction == "frequency":
        return "lfu"
    raise ValueError(
        f"No eviction here ranks ids as {name} does with decay_exponent={exponent}. Leave that "
        'out, or pass the module eviction="lfu" to go by counts alone, "lru" by age alone, or '
        '"frequency" by both.'
    )


class MCHManagedCollisionModule(ManagedCollisionModule):
    """A `ManagedCollisionModule` built from the arguments of TorchRec's class of this name.

    A threshold filter is called only here, on every count up to 4,096 and on larger ones at steps
    of 1%. With an `eviction_interval` over 1, a plain threshold becomes `AfterSightings(count,
    interval=eviction_interval)`, and a filter that ignores counts draws once an interval. Under
    `probabilistic_threshold_filter`, each occurrence has its own chance. A random filter must draw
    once, and its draws then follow from `seed`, the id and the step.

    Args:
        zch_size: The number of rows.
        device: Where the map lives.
        eviction_policy: One of the three policies, ours or TorchRec's.
        eviction_interval: The steps over which a threshold filter counts. Every step admits.
        input_hash_size: Passed to `input_hash_func`, and no limit on ids.
        input_hash_func: Applied to ids before all else. Ids that it maps together share a row.
        mch_size: Has no effect, as in TorchRec.
        mch_hash_func: Has no effect, as in TorchRec.
        name: Names the module in messages, until a collection names it after its table.
        output_global_offset: Must be 0: the sharder places rows.
        output_segments: Has no effect.
        buckets: If above 1, `num_partitions`.
        **options: Those of `ManagedCollisionModule`, which win over the above.
    """

    def __init__(
        self,
        zch_size: int,
        device: torch.device,
        eviction_policy: _Policy,
        eviction_interval: int,
        input_hash_size: int = 2**63 - 1,
        input_hash_func: Callable[[torch.Tensor, int], torch.Tensor] | None = None,
        mch_size: int | None = None,
        mch_hash_func: Callable[[torch.Tensor, int], torch.Tensor] | None = None,
        name: str | None = None,
        output_global_offset: int = 0,
        output_segments: list[int] | None = None,
        buckets: int = 1,
        **options: Any,
    ) -> None:
        interval = whole_number("eviction_interval", eviction_interval, 1, 2**63 - 1)
        if output_global_offset:
            raise ValueError("output_global_offset must be 0: the sharder places a table's rows.")
        if type(eviction_policy).__name__ not in _EVICTIONS:
            raise TypeError(
                f"eviction_policy must be an instance of one of {', '.join(_EVICTIONS)}, "
                f"not {eviction_policy!r}."
            )
        if "eviction" not in options:
            options["eviction"] = _eviction(eviction_policy)
        if "admission" not in options and (
            admission := admission_for(eviction_policy._threshold_filtering_func, interval)
        ):
            options["admission"] = admission
        options.setdefault("num_partitions", None if buckets == 1 else buckets)
        super().__init__(zch_size, device=device, **options)
        self._input_hash_size = input_hash_size
        self.input_hash_func = input_hash_func
        if name is not None:
            self.id_map.label = f"Module '{name}'"

    def input_size(self) -> int:
        return self._input_hash_size

    def reset_inference_mode(self) -> None:
        """Forget the rows that `evict()` would list. As in TorchRec, `eval()` stops admission."""
        self.evict()


__getattr__ = old_names_of(__name__)
