"""Stores keep the rows that have left a table, so that an id finds its vector when it returns.

Importing this needs neither PyTorch nor a client library.
"""

from .base import Store, StoreError
from .lmdb_store import LmdbStore
from .memory_store import MemoryStore
from .redis_store import RedisStore

__all__ = ["LmdbStore", "MemoryStore", "RedisStore", "Store", "StoreError"]
