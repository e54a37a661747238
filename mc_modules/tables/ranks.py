"""The ranks that share a table, and how they act together.

Every collective call, a forward included, opens with the same two all-to-alls: of sizes, and of
int32 words. Those for each rank start with a header, which says what call the sender is making and
whether that has failed. So ranks that disagree find out, and none is left waiting.

    header    a digest of the call, the length of a text, that text, and a forward's numbers
"""

import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from ..core.memory import upload

HEARTBEAT_SECONDS = 0.25
T = TypeVar("T")
Counts = TypeVar("Counts", int, list[int], list[list[int]])

_CPU = torch.device("cpu")
PREFIX, _LONGEST_TEXT = 2, 2000


def _kinds() -> list[type[Exception]]:
    """A failure keeps its kind on the other ranks if it is one of these, so all catch it alike."""
    ours = [k for k in RuntimeError.__subclasses__() if k.__module__.startswith("mc_modules.")]
    return [*ours, KeyError, TypeError, ValueError, FileNotFoundError, OSError, RuntimeError]


def describe_failure(error: Exception) -> str:
    """`error` as text that `failure_from` takes on another rank."""
    kind = next((kind for kind in _kinds() if isinstance(error, kind)), None)
    if kind is None:
        return f"RuntimeError:{type(error).__name__}: {error}"
    return f"{kind.__name__}:{error.args[0] if kind is KeyError and error.args else error}"


def failure_from(description: str, preface: str) -> Exception:
    """The error that another rank described, with `preface` before its message."""
    name, _, message = description.partition(":")
    return next(kind for kind in _kinds() if kind.__name__ == name)(preface + message)


def headers_of(digest: int, text: str, numbers: np.ndarray) -> np.ndarray:
    """A header for each rank, which has a line of `numbers`.

    The `text` names the call, unless that is a forward. A NUL and its failure may follow.
    """
    letters = text[:_LONGEST_TEXT].encode(errors="replace")
    headers = np.empty((len(numbers), PREFIX + len(letters) + numbers.shape[1]), np.int32)
    headers[:, : PREFIX + len(letters)] = digest & 0x7FFFFFFF, len(letters), *letters
    headers[:, PREFIX + len(letters) :] = numbers
    return headers


def numbers_in(headers: np.ndarray) -> np.ndarray | None:
    """The numbers in all ranks' headers, if those are of one forward that has failed on none."""
    return headers[:, PREFIX:] if (headers[:, :PREFIX] == (headers[0, 0], 0)).all() else None


def error_in(words: torch.Tensor, splits: list[int], preface: str) -> Exception | None:
    """The first failure in all ranks' words, after a `preface` that takes the rank.

    If there is none, how their calls differ.
    """
    calls: list[str] = []
    digests = set()
    for own in words.cpu().split(splits):
        digest, length = own[:PREFIX].tolist()
        call, _, failure = bytes(own[PREFIX:][:length].tolist()).decode().partition("\0")
        if failure:
            return failure_from(failure, preface.format(len(calls)))
        calls.append(call or "a forward")
        digests.add(digest)
    if len(digests) == 1:
        return None
    how = f"they made, in order: {calls}"
    if set(calls) == {"a forward"}:
        how = "their forwards differ in the collection, its mode, torch.no_grad() or what is frozen"
    return ValueError(f"Every rank must make the same call, but {how}.")


class Flag:
    is_raised = False


@dataclass(frozen=True)
class Ranks:
    """A process group and the device of its collectives. With no group, one process alone."""

    group: dist.ProcessGroup | None = None
    device: torch.device = _CPU

    def __bool__(self) -> bool:
        return self.group is not None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def gather(self, value: T) -> list[T]:
        """Each rank's `value`, which is pickled and should be small."""
        if self.group is None:
            return [value]
        values = [value] * self.size
        # NCCL sends objects through the current device, which is every rank's first unless set.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, make: Callable[[], T]) -> T:
        """What `make` returns on rank 0, which alone calls it."""
        return self.gather([] if self.rank else [make()])[0][0]

    def sum(self, counts: Counts) -> Counts:
        """An integer or nested lists of them, summed over the ranks."""
        if self.size == 1:
            return counts
        total = torch.tensor(counts, dtype=torch.int64, device=self.device)
        dist.all_reduce(total, group=self.group)
        return cast(Counts, total.tolist())

    @contextmanager
    def call(self, name: str, *arguments: object) -> Iterator[list[object]]:
        """Open a collective call. The block checks it, and changes nothing.

        Every rank then raises if the block did on any, or unless all have this `name` and these
        `arguments`, to which the block may add.
        """
        given, failure = list(arguments), None
        try:
            yield given
        except Exception as error:
            failure = error
        call = f"{name}({', '.join(map(str, given))})"
        objection = (
            self._objection(call, failure) if self.size > 1 and self.device.type != "meta" else None
        )
        if raised := failure or objection:
            raise raised

    def _objection(self, call: str, failure: Exception | None) -> Exception | None:
        text = call[: _LONGEST_TEXT // 4] + (f"\0{describe_failure(failure)}" if failure else "")
        ours = headers_of(zlib.crc32(call.encode(errors="replace")), text, np.empty((self.size, 0)))
        sent, ones = [ours.shape[1]] * self.size, [1] * self.size
        received = self.all_to_all(upload(sent, self.device), ones, ones).tolist()
        words = self.all_to_all(upload(ours.ravel(), self.device), sent, received)
        return error_in(words, received, "On rank {}: ")

    @contextmanager
    def together(self, slow: bool = False) -> Iterator[Flag]:
        """Within a `call`: if the block raises on one rank, it raises on all.

        The block makes no collective. If it raises the flag on one rank, all find it so afterwards.
        If it is `slow`, as files and stores are, it can take longer than the group's timeout.
        """
        try:
            with self._beating() if slow and self.size > 1 else nullcontext():
                yield (flag := Flag())
        except Exception as error:
            self._meet(1, 0)
            self.gather(describe_failure(error))
            raise
        failures, flags = self._meet(0, int(flag.is_raised))
        flag.is_raised = bool(flags)
        if failures:
            rank, failure = next(each for each in enumerate(self.gather("")) if each[1])
            raise failure_from(failure, f"On rank {rank}: ")

    @contextmanager
    def leading(self, turn: AbstractContextManager[object]) -> Iterator[None]:
        """Rank 0 enters `turn` around the block, and no rank goes on before it has left.

        What the block raises, it must raise on all.
        """
        with ExitStack() as stack:
            with self.together(slow=True):
                if self.rank == 0:
                    stack.enter_context(turn)
            try:
                yield
            except Exception:
                self._leave(stack)
                raise
            self._leave(stack)

    def _leave(self, stack: ExitStack) -> None:
        with self.together(slow=True):
            stack.close()

    def _meet(self, *counts: int) -> list[int]:
        """The sums of `counts`, once no rank answers that it is still busy."""
        while (sums := self.sum([*counts, 0]))[-1]:
            pass
        return sums[:-1]

    @contextmanager
    def _beating(self) -> Iterator[None]:
        """Answer the ranks that wait in `_meet`, so that none of their collectives lasts long."""
        done = threading.Event()

        def beat() -> None:
            with suppress(RuntimeError):  # a rank has died, which this one's `_meet` will say
                while not done.wait(HEARTBEAT_SECONDS):
                    self.sum([0, 0, 1])

        (thread := threading.Thread(target=beat, name="mc-modules-beat", daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def all_to_all(
        self, values: torch.Tensor, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        """Send `sent[r]` rows of `values` to each rank `r`, and return those that came here."""
        result = values.new_empty((sum(received), *values.shape[1:]))
        dist.all_to_all_single(result, values.contiguous(), received, sent, group=self.group)
        return result


class Delivery:
    """Takes values to their `destinations`, and answers back. Every rank takes part."""

    def __init__(self, ranks: Ranks, destinations: torch.Tensor) -> None:
        self._ranks = ranks
        if ranks:
            self._order = destinations.argsort(stable=True)
            counts, ones = destinations.bincount(minlength=ranks.size), [1] * ranks.size
            self._sent = counts.tolist()
            self._received = ranks.all_to_all(counts, ones, ones).tolist()

    def send(self, values: torch.Tensor) -> torch.Tensor:
        """The values sent to this rank, in order of rank and then as given."""
        if not self._ranks:
            return values
        return self._ranks.all_to_all(values[self._order], self._sent, self._received)

    def reply(self, values: torch.Tensor) -> torch.Tensor:
        """One answer for each value received, back to where that value came from."""
        if not self._ranks:
            return values
        return self._ranks.all_to_all(values, self._received, self._sent)[self._order.argsort()]
