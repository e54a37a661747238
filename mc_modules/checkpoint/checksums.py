"""Writes a checkpoint's files with their checksums, and opens only those that match them."""

import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import IO, TYPE_CHECKING, NamedTuple

from xxhash import xxh3_64

from ..core.state_dicts import CheckpointError
from ..files import Folder, LocalFolder

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_BLOCK_BYTES = 1 << 20
_HELD_FILES = 256  # well under the usual limit of a process
_HELD_DOWNLOADS = 8


class Checksum(NamedTuple):
    size: int
    xxh3: str


def damaged(folder: Folder, cause: object) -> CheckpointError:
    return CheckpointError(f"The checkpoint {folder} is damaged: {cause}. Use another one.")


class _Summing(io.RawIOBase):
    """Passes what is written on to a file, which it never closes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.digest = file, xxh3_64()
        self.failure: OSError | None = None

    def write(self, data: "ReadableBuffer") -> int:
        self.digest.update(data)
        try:
            return self._file.write(data)
        except OSError as error:
            self.failure = error
            raise

    def tell(self) -> int:
        return self._file.tell()


@contextmanager
def creating(folder: Folder, name: str, checksums: dict[str, Checksum]) -> Iterator[io.RawIOBase]:
    """A new file, which is in `checksums` once it is stored for good."""
    with folder.create(name) as file:
        try:
            yield (summing := _Summing(file))
        finally:
            if summing.failure is not None:  # `torch.save` raises an error of its own for it
                raise summing.failure from None
        size = file.tell()
    checksums[name] = Checksum(size, summing.digest.hexdigest())


class CheckedFiles:
    """A folder's files. One that has a checksum is compared with it before it is read."""

    def __init__(self, folder: Folder, checksums: Mapping[str, Checksum]) -> None:
        self.folder, self._to_check = folder, dict(checksums)
        self._is_local = isinstance(folder, LocalFolder)
        self._held: dict[str, tuple[ExitStack, IO[bytes]]] = {}  # the latest last

    def hold(self) -> None:
        """Open local files now, so that they can still be read once a save has deleted them."""
        for name in islice(self._to_check, _HELD_FILES) if self._is_local else ():
            self._hold(name)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1][0].close()

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            with self.open(name):
                pass

    def mark_verified(self) -> None:
        """The ranks have checked every file. One at a URL is checked again with each download."""
        if self._is_local:
            self._to_check.clear()

    @contextmanager
    def open(self, name: str, keep: bool = False) -> Iterator[IO[bytes]]:
        """A file, at its start. The last few downloads that were to `keep` are not repeated."""
        with ExitStack() as stack:
            if name in self._held:
                self._held[name] = (_, file) = self._held.pop(name)
            elif keep and not self._is_local:
                file = self._hold(name)
            else:
                file = self._opened(name, stack)
            if self._is_local and name in self._to_check:
                self._check(name, file)
                del self._to_check[name]
            file.seek(0)
            yield file

    def _hold(self, name: str) -> IO[bytes]:
        if not self._is_local and len(self._held) == _HELD_DOWNLOADS:
            self._held.pop(next(iter(self._held)))[0].close()
        with ExitStack() as stack:
            file = self._opened(name, stack)
            self._held[name] = stack.pop_all(), file
        return file

    def _opened(self, name: str, stack: ExitStack) -> IO[bytes]:
        try:
            file = stack.enter_context(self.folder.open(name))
        except FileNotFoundError:
            raise damaged(self.folder, f"{name} is missing") from None
        if not self._is_local and name in self._to_check:
            self._check(name, file)
        return file

    def _check(self, name: str, file: IO[bytes]) -> None:
        digest, (size, xxh3) = xxh3_64(), self._to_check[name]
        file.seek(0)
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
        if file.tell() != size:
            raise damaged(self.folder, f"{name} has {file.tell():,} bytes where {size:,} are due")
        if digest.hexdigest() != xxh3:
            raise damaged(self.folder, f"{name} does not match its checksum")
