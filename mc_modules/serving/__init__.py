"""Snapshots and deltas: trained tables as files that servers map. Loading needs no TorchRec."""

from .compaction import compact
from .errors import SnapshotError
from .exporter import export
from .snapshot import Snapshot, load

__all__ = ["Snapshot", "SnapshotError", "compact", "export", "load"]
