"""TorchRec's multi-probe module (MPZCH) and its configs, as a front on our engine."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor

from .core.checks import whole_number
from .core.policies import Eviction, TimeToLive
from .core.state import MAX_STEP
from .filters import each_sighting
from .module import ManagedCollisionModule


class HashZchEvictionPolicyName(Enum):
    """Each evicts the id that was seen longest ago, once its time to live has passed."""

    SINGLE_TTL_EVICTION = "SINGLE_TTL_EVICTION"
    PER_FEATURE_TTL_EVICTION = "PER_FEATURE_TTL_EVICTION"
    LRU_EVICTION = "LRU_EVICTION"


@dataclass
class HashZchEvictionConfig:
    """Times to live, in hours: one for the table, or one for each of `features`."""

    features: list[str]
    single_ttl: int | None = None
    per_feature_ttl: list[int] | None = None


class HashZchManagedCollisionModule(ManagedCollisionModule):
    """A `ManagedCollisionModule` built from the arguments of TorchRec's class of this name.

    Args:
        zch_size: The number of rows.
        device: Where the map lives.
        total_num_buckets: If above 1, `num_partitions`. It need not divide anything.
        max_probe: Has no effect: an id has 64 candidate rows.
        input_hash_size: Returned by `input_size()`, and no limit on ids.
        output_segments: Has no effect.
        is_inference: Starts the module as after `reset_inference_mode()`.
        name: Names the module in messages, until a collection names it after its table.
        tb_logging_frequency: Has no effect: see `stats()`.
        eviction_policy_name: Ours or TorchRec's. With None, nothing is evicted.
        eviction_config: Ours or TorchRec's. A table has one time to live.
        inference_dispatch_div_train_world_size: Has no effect: whole ids are kept.
        start_bucket: Must be 0: the sharder places rows.
        end_bucket: Must be None or `total_num_buckets`.
        opt_in_prob: From 1 to 100, the percent chance that an occurrence of an id admits it.
        percent_reserved_slots: Has no effect: ids that are not admitted read a fallback row.
        disable_fallback: Must be false: an id without a row is never dropped from its bag.
        track_id_freq: Has no effect: ids are always counted, and `id_map.usage` reads that.
        read_only_suffix: A feature whose name, in lower case, ends with this admits no ids.
        enable_per_feature_lookups: Has no effect.
        no_bag: Has no effect.
        write_runtime_meta_dim: Must be 0: a row has no room for other data.
        persist_hash_zch_bucket: Has no effect.
        steps_per_hour: Needed with a time to live, since a map counts steps and not hours.
        **options: Those of `ManagedCollisionModule`, which win over the above.
    """

    def __init__(
        self,
        zch_size: int,
        device: torch.device,
        total_num_buckets: int,
        max_probe: int = 128,
        input_hash_size: int = 0,
        output_segments: list[int] | None = None,
        is_inference: bool = False,
        name: str | None = None,
        tb_logging_frequency: int = 0,
        eviction_policy_name: Enum | None = None,
        eviction_config: HashZchEvictionConfig | None = None,
        inference_dispatch_div_train_world_size: bool = False,
        start_bucket: int = 0,
        end_bucket: int | None = None,
        opt_in_prob: int = -1,
        percent_reserved_slots: float = 0,
        disable_fallback: bool = False,
        track_id_freq: bool = False,
        read_only_suffix: str = "_readonly",
        enable_per_feature_lookups: bool = False,
        no_bag: bool = False,
        write_runtime_meta_dim: int = 0,
        persist_hash_zch_bucket: bool = True,
        *,
        steps_per_hour: float | None = None,
        **options: Any,
    ) -> None:
        if start_bucket or end_bucket not in (None, total_num_buckets):
            raise ValueError("Leave out start_bucket and end_bucket: the sharder places rows.")
        if disable_fallback:
            raise ValueError(
                "disable_fallback=True is not supported: an id without a row stays in its bag, and "
                "reads a fallback row, which starts at zero. Leave it out, and use "
                "id_map.find(ids) or read_vectors(table, ids) to tell which ids have rows."
            )
        if write_runtime_meta_dim:
            raise ValueError(
                "write_runtime_meta_dim is not supported. Keep such data in a tensor of your own, "
                "by row, and reset the rows that last_changes() lists."
            )
        if "eviction" not in options:
            options["eviction"] = _eviction(eviction_policy_name, eviction_config, steps_per_hour)
        if "admission" not in options and opt_in_prob not in (-1, 100):
            options["admission"] = each_sighting(
                whole_number("opt_in_prob", opt_in_prob, 1, 100) / 100
            )
        options.setdefault("num_partitions", None if total_num_buckets == 1 else total_num_buckets)
        super().__init__(zch_size, device=device, **options)
        self._input_hash_size, self.read_only_suffix = input_hash_size, read_only_suffix
        if name is not None:
            self.id_map.label = f"Module '{name}'"
        if is_inference:
            self.reset_inference_mode()

    def profile(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        """Returns `features`. As in TorchRec's class, it is `remap` that admits."""
        return features

    def remap(
        self, features: dict[str, JaggedTensor], mutate_miss_lengths: bool = True
    ) -> dict[str, JaggedTensor]:
        """The same as `forward`."""
        return self.forward(features)

    def is_read_only(self, feature: str) -> bool:
        return super().is_read_only(feature) or feature.lower().endswith(self.read_only_suffix)

    def input_size(self) -> int:
        return self._input_hash_size

    def reset_inference_mode(self) -> None:
        """Admit and count nothing until `reset_training_mode()`, even after a `train()`."""
        self.eval().id_map.frozen = True

    def reset_intrainer_bulk_eval_mode(self) -> None:
        """The same as `eval()`."""
        self.eval()

    def reset_training_mode(self) -> None:
        """Admit and count ids again."""
        self.train().id_map.frozen = False


def _eviction(
    policy: Enum | None, config: HashZchEvictionConfig | None, steps_per_hour: float | None
) -> Eviction:
    if policy is None:
        return "none"
    names = HashZchEvictionPolicyName.__members__
    if getattr(policy, "name", None) not in names:
        raise TypeError(
            f"eviction_policy_name must be None or a HashZchEvictionPolicyName, not {policy!r}."
        )
    if steps_per_hour is not None and not 0 < steps_per_hour < math.inf:
        raise ValueError(f"steps_per_hour must be a positive number, not {steps_per_hour!r}.")
    hours = _hours_to_live(names[policy.name], config)
    if hours <= 0:
        return "lru"
    if steps_per_hour is None:
        raise ValueError(
            f"eviction_config has a time to live of {hours} hours, and a map counts training steps "
            "rather than read the clock. Pass steps_per_hour, the steps that you take in an hour, "
            "or eviction=mc_modules.TimeToLive(steps)."
        )
    return TimeToLive(min(math.ceil(hours * steps_per_hour), MAX_STEP))


def _hours_to_live(
    policy: HashZchEvictionPolicyName, config: HashZchEvictionConfig | None
) -> float:
    if policy is not HashZchEvictionPolicyName.PER_FEATURE_TTL_EVICTION:
        if config is not None and config.single_ttl is None and config.per_feature_ttl:
            raise ValueError(f"{policy.name} needs eviction_config's single_ttl.")
        return 0 if config is None else config.single_ttl or 0
    if config is None or len(config.per_feature_ttl or ()) != len(config.features):
        raise ValueError("eviction_config needs one per_feature_ttl for each of its features.")
    times = {max(hours, 0) for hours in config.per_feature_ttl or [0]}
    if len(times) > 1:
        raise ValueError(
            f"per_feature_ttl has different times, {config.per_feature_ttl}, and a table has one "
            "for all of its ids. Make them equal, or give each feature a table of its own."
        )
    return times.pop()
