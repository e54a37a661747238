"""Shards mc_modules' collections, row-wise or table-wise, under DistributedModelParallel."""

from mc_modules.environment import require_torchrec

require_torchrec()

from .collection import ShardedManagedCollisionCollection  # noqa: E402
from .embedding import (  # noqa: E402
    ShardedManagedCollisionEmbeddingBagCollection,
    ShardedManagedCollisionEmbeddingCollection,
)
from .plans import ManagedCollisionStorageEstimator, default_planner  # noqa: E402
from .sharders import (  # noqa: E402
    ManagedCollisionCollectionSharder,
    ManagedCollisionEmbeddingBagCollectionSharder,
    ManagedCollisionEmbeddingCollectionSharder,
    default_sharders,
)

__all__ = [
    "ManagedCollisionCollectionSharder",
    "ManagedCollisionEmbeddingBagCollectionSharder",
    "ManagedCollisionEmbeddingCollectionSharder",
    "ManagedCollisionStorageEstimator",
    "ShardedManagedCollisionCollection",
    "ShardedManagedCollisionEmbeddingBagCollection",
    "ShardedManagedCollisionEmbeddingCollection",
    "default_planner",
    "default_sharders",
]
