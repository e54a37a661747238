"""Snapshots and deltas: trained tables as files that servers map. Loading needs no TorchRec."""

from .manifest import SnapshotError
from .snapshot import Snapshot, load
from .writing.exporter import export
from .writing.publishing import compact

__all__ = ["Snapshot", "SnapshotError", "compact", "export", "load"]
