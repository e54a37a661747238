"""Managed-collision modules for TorchRec: each id gets an embedding row of its own.

Names are imported at first use, so that the engine, serving and the command line need no TorchRec.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .legacy import names as _old_names

if TYPE_CHECKING:
    from .adoption.adopt import adopt
    from .collection import ManagedCollisionCollection
    from .core.id_map import IdMap
    from .core.policies import AfterSightings, TimeToLive, WithProbability
    from .core.state_dicts import CheckpointError
    from .core.stats import Changes, Stats
    from .embedding import (
        ManagedCollisionEmbeddingBagCollection,
        ManagedCollisionEmbeddingCollection,
    )
    from .hash_zch import (
        HashZchEvictionConfig,
        HashZchEvictionPolicyName,
        HashZchManagedCollisionModule,
    )
    from .managing import manage
    from .mch import (
        DistanceLFU_EvictionPolicy,
        LFU_EvictionPolicy,
        LRU_EvictionPolicy,
        MCHManagedCollisionModule,
    )
    from .module import ManagedCollisionModule
    from .string_ids import hash_ids
    from .tables.convert import convert
    from .tables.resize import resize

__all__ = [
    "AfterSightings",
    "Changes",
    "CheckpointError",
    "DistanceLFU_EvictionPolicy",
    "HashZchEvictionConfig",
    "HashZchEvictionPolicyName",
    "HashZchManagedCollisionModule",
    "IdMap",
    "LFU_EvictionPolicy",
    "LRU_EvictionPolicy",
    "MCHManagedCollisionModule",
    "ManagedCollisionCollection",
    "ManagedCollisionEmbeddingBagCollection",
    "ManagedCollisionEmbeddingCollection",
    "ManagedCollisionModule",
    "Stats",
    "TimeToLive",
    "WithProbability",
    "adopt",
    "convert",
    "hash_ids",
    "manage",
    "resize",
]

_WITHOUT_TORCHREC = {
    "AfterSightings": "core.policies",
    "Changes": "core.stats",
    "CheckpointError": "core.state_dicts",
    "IdMap": "core.id_map",
    "Stats": "core.stats",
    "TimeToLive": "core.policies",
    "WithProbability": "core.policies",
    "hash_ids": "string_ids",
    "resize": "tables.resize",
}
_WITH_TORCHREC = {
    "DistanceLFU_EvictionPolicy": "mch",
    "HashZchEvictionConfig": "hash_zch",
    "HashZchEvictionPolicyName": "hash_zch",
    "HashZchManagedCollisionModule": "hash_zch",
    "LFU_EvictionPolicy": "mch",
    "LRU_EvictionPolicy": "mch",
    "MCHManagedCollisionModule": "mch",
    "ManagedCollisionCollection": "collection",
    "ManagedCollisionEmbeddingBagCollection": "embedding",
    "ManagedCollisionEmbeddingCollection": "embedding",
    "ManagedCollisionModule": "module",
    "adopt": "adoption.adopt",
    "convert": "tables.convert",
    "manage": "managing",
}

_old_names.install()


def __getattr__(name: str) -> Any:
    if name in ("checkpoint", "serving", "store"):
        return importlib.import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _WITH_TORCHREC:
        importlib.import_module(".environment", __name__).require_torchrec()
    home = (_WITHOUT_TORCHREC | _WITH_TORCHREC)[name]
    globals()[name] = getattr(importlib.import_module(f".{home}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
