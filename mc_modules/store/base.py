"""The interface of a store."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType

# The built-in stores put this before a table's name, in a database that others may use too.
NAMESPACE = "mc-modules:"
RESTORE = "Restore it from a copy, or load a checkpoint with mc_modules.checkpoint.load."


class StoreError(RuntimeError):
    """A store failed or does not fit its table. Rows that were not written are kept."""


class Store(ABC):
    """For each table, a map from bytes to bytes. Subclass it to keep rows anywhere.

    Calls come one at a time, from a thread that is not the main one. A method that fails must
    raise. Messages name the store by `str(store)`.
    """

    @abstractmethod
    def read(self, table: str, keys: Sequence[bytes]) -> Sequence[bytes | None]:
        """The value of each key, or None if it was never written or has been deleted.

        It is also asked for each key before that is written, to count the rows.
        """

    @abstractmethod
    def write(self, table: str, values: Mapping[bytes, bytes]) -> object:
        """Set each key, whole or not at all. A write that raised is repeated later.

        Later reads must see it, from any rank.
        """

    @abstractmethod
    def scan(self, table: str) -> Iterable[tuple[bytes, bytes]]:
        """Every key with its value, each once, in any order."""

    def delete(self, table: str, keys: Sequence[bytes]) -> None:
        """Optional: forget each key that is there. A delete that raised is repeated later.

        Without it, ids cannot be removed, and a checkpoint's load overwrites later ids with a value
        that marks them as gone.
        """
        raise NotImplementedError(f"{type(self).__name__} has no delete(table, keys).")

    def flush(self) -> None:  # noqa: B027  (optional)
        """Make what has been written durable. Called before a checkpoint."""

    def close(self) -> None:  # noqa: B027  (optional)
        """Release files and connections. Called when the store's last collection is closed."""

    def __str__(self) -> str:
        return type(self).__name__  # not repr(), which may show a password


@contextmanager
def reporting(store: object, action: str) -> Iterator[None]:
    """Turn any failure into a StoreError that names `store`."""
    try:
        yield
    except (StoreError, ImportError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
        raise StoreError(f"Could not {action} the store {store} ({cause}).") from error


def client_library(name: str) -> ModuleType:
    """The library that the extra of the same name installs."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ImportError(f"This store needs {name}: pip install {name}") from error
