"""The error for a snapshot that cannot be used."""


class SnapshotError(RuntimeError):
    """A snapshot's folder is missing, damaged, or does not fit what was asked of it."""
