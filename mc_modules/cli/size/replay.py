"""Replays a log through real id maps, and narrows down the smallest that reaches a hit rate."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import numba
import numpy as np
import torch
from tqdm import tqdm

from ...core.id_map import IdMap
from ...core.policies import Admission, Eviction
from ..console import CommandError

_DEFAULT_BATCH_SIZE = 4096
_FEWEST_STEPS = 200
# Without a target, aim at this share of the best possible hit rate.
_SHARE_OF_BEST = 0.99
# The default sizes, as shares of the distinct ids. A roomy table follows them.
_LADDER = (0.01, 0.03, 0.1, 0.25, 0.5)
_ROOMY = 1.25
# The search ends once a size that meets the target is within this factor of one that does not.
_PRECISION = 1.05
# A lead in hit rate that is no reason to change the policy.
_NOISE = 0.002
# Tables that are replayed at once. Each takes its own memory.
_THREADS = 2
_HAD_ROW, _FORGOTTEN = 1, 2


@dataclass(frozen=True)
class Replay:
    """One pass of the whole log through an empty map."""

    rows: int
    eviction: Eviction
    admission: Admission
    hit_rate: float
    evictions: int
    fallback_reads: int
    lost_vector_rate: float  # the share of lookups whose id had been evicted at any time before
    forgotten_rate: float  # the share of returning ids that came back, at least once, to no row
    kept_rate: float  # the share of ids that have a row at the end
    map_bytes: int
    weight_bytes: int
    hashing_collision_rate: float  # the share of ids that would share a row under plain hashing

    @property
    def had_room(self) -> bool:
        """Whether every id got a row and kept it."""
        return not (self.evictions or self.fallback_reads)

    @property
    def forgets_most(self) -> bool:
        """Whether most of the ids that came back had to start again."""
        return self.forgotten_rate > 0.5


@dataclass(frozen=True)
class Sizing:
    events: int
    distinct_ids: int
    batch_size: int
    hold_steps: int
    dim: int
    best_hit_rate: float  # of a table that never evicts: only first sightings miss
    target_hit_rate: float
    recommendation: Replay | None  # one of `replays`; None if no table can reach the target
    replays: list[Replay]  # by size


class Replayer:
    """Measures what a table forgets only once some table has had room for every id."""

    def __init__(
        self,
        ids: np.ndarray,
        progress: tqdm,
        batch_size: int | None,
        hold_steps: int,
        dim: int,
        admission: Admission,
    ) -> None:
        self.distinct_ids = 1 + int(np.count_nonzero((ordered := np.sort(ids))[1:] != ordered[:-1]))
        self.ids, self.progress = torch.from_numpy(ids), progress
        self.batch_size = batch_size or _default_batch_size(len(ids))
        self.hold_steps, self.dim, self.admission = hold_steps, dim, admission
        self.lookups: _Lookups | None = None

    def __call__(self, rows: int, eviction: Eviction) -> Replay:
        try:
            id_map = IdMap(
                rows,
                device="cpu",
                eviction=eviction,
                admission=self.admission,
                hold_steps=self.hold_steps,
            )
        except RuntimeError as error:  # how torch reports a failed allocation
            raise CommandError(f"a map of {rows:,} rows does not fit in memory.") from error
        self.progress.set_description(f"Replaying {rows:,} rows, {eviction}", refresh=False)
        if self.lookups is None:
            self._feed(id_map, (lookups := _Lookups(len(self.ids), rows, self.hold_steps)).add)
            lost = forgotten = 0.0
        else:
            self._feed(id_map, (forgetting := _Forgetting(self.lookups, id_map.tags.numpy())).add)
            lost, forgotten = forgetting.rates()
        stats = id_map.stats()
        if self.lookups is None and not (stats.evictions or stats.fallback_reads):
            self.lookups = lookups
        return Replay(
            rows=rows,
            eviction=eviction,
            admission=self.admission,
            hit_rate=stats.hit_rate,
            evictions=stats.evictions,
            fallback_reads=stats.fallback_reads,
            lost_vector_rate=lost,
            forgotten_rate=forgotten,
            kept_rate=stats.occupancy / self.distinct_ids,
            map_bytes=sum(buffer.nbytes for buffer in id_map.buffers()),
            weight_bytes=rows * self.dim * torch.float32.itemsize,
            hashing_collision_rate=collision_rate(self.distinct_ids, rows),
        )

    def _feed(self, id_map: IdMap, observe: Callable[[slice, np.ndarray], None]) -> None:
        for start in range(0, len(self.ids), self.batch_size):
            batch = slice(start, start + self.batch_size)
            observe(batch, rows := id_map(self.ids[batch]).numpy())
            self.progress.update(len(rows))


def compile_kernels() -> None:
    """Do this before a progress bar starts, or it would take the wait for the replay's speed."""
    IdMap(2, device="cpu")(torch.zeros(1, dtype=torch.int64))


def collision_rate(ids: int, rows: int) -> float:
    """The expected share of ids that have company under a uniform hash: 1 - (1 - 1/m)^(n - 1)."""
    return abs(math.expm1((ids - 1) * math.log1p(-1 / rows)))


def find_size(
    replay: Replayer,
    evictions: Sequence[Eviction],
    sizes: Sequence[int] | None = None,
    target: float | None = None,
) -> Sizing:
    """Replay at `sizes`, or else at a range of sizes and then closer to the target."""
    events, distinct = len(replay.ids), replay.distinct_ids
    ladder = set(sizes or (_round(share * distinct) for share in _LADDER))
    # The search's length is a guess until it ends.
    replay.progress.total = events * (len(ladder) * len(evictions) + 1 + (0 if sizes else 5))
    with warnings.catch_warnings(), ThreadPoolExecutor(_THREADS) as pool:
        warnings.filterwarnings("ignore", "IdMap is full")  # reported as fallback reads
        roomy = _roomy(replay, evictions[0])
        tables = product(ladder - {roomy.rows}, evictions)
        replays = [*pool.map(lambda table: replay(*table), tables), roomy]
        target = target or _SHARE_OF_BEST * roomy.hit_rate
        best = _smallest(replays, target) if roomy.hit_rate else None
        if best is not None and not sizes:
            replays += list(_narrow(replay, replays, best, target))
            best = _smallest(replays, target)
    return Sizing(
        events=events,
        distinct_ids=distinct,
        batch_size=replay.batch_size,
        hold_steps=replay.hold_steps,
        dim=replay.dim,
        best_hit_rate=roomy.hit_rate,
        target_hit_rate=target,
        recommendation=best,
        replays=sorted(replays, key=lambda each: each.rows),
    )


def _default_batch_size(events: int) -> int:
    """An id's repeats in its first batch all miss, so a short log needs small batches."""
    return min(_DEFAULT_BATCH_SIZE, 1 << max((events // _FEWEST_STEPS).bit_length() - 1, 0))


def _round(rows: float) -> int:
    """A legal size, with two significant digits."""
    return max(round(float(f"{rows:.2g}")), 2)


def _roomy(replay: Replayer, eviction: Eviction) -> Replay:
    """A replay in which every id kept its row, so that no size or policy can do better."""
    result = replay(_round(_ROOMY * replay.distinct_ids + 1), eviction)
    while not result.had_room:
        result = replay(_round(_ROOMY * result.rows + 1), eviction)
    return result


def _smallest(replays: list[Replay], target: float) -> Replay | None:
    """The smallest table that met the target."""
    met = [each for each in replays if each.hit_rate >= target]
    return _preferred(met, min(each.rows for each in met)) if met else None


def _preferred(replays: list[Replay], rows: int) -> Replay:
    """At this size, the policy that was listed first, unless another is clearly better."""
    candidates = [each for each in replays if each.rows == rows]
    most = max(each.hit_rate for each in candidates)
    return next(each for each in candidates if each.hit_rate >= most - _NOISE)


def _narrow(
    replay: Replayer, ladder: list[Replay], best: Replay, target: float
) -> Iterator[Replay]:
    """Bisect between `best` and the size below it, under the most promising policy."""
    below = [each for each in ladder if each.rows < best.rows]
    low, high, eviction = max((each.rows for each in below), default=1), best.rows, best.eviction
    if below and best.had_room:  # no policy acted at `best`
        eviction = _preferred(below, low).eviction
    while high > _PRECISION * low and low < (rows := _round(math.sqrt(low * high))) < high:
        result = replay(rows, eviction)
        low, high = (low, rows) if result.hit_rate >= target else (rows, high)
        yield result


class _Lookups:
    """A log's ids as small numbers: their rows in a table of `rows` rows that held them all."""

    def __init__(self, events: int, rows: int, hold_steps: int) -> None:
        self.numbers = np.empty(events, np.int32 if rows < 2**30 else np.int64)
        self.returns = np.empty(events, bool)  # the id was away for long enough to be evicted
        self.returned = np.zeros(rows, bool)  # by number
        self._last_steps, self._step, self._hold_steps = np.zeros(rows, np.int32), 0, hold_steps

    def add(self, batch: slice, rows: np.ndarray) -> None:
        """Take the rows that the table has just given the next batch."""
        self._step += 1
        last_steps = self._last_steps[rows]
        returns = (last_steps > 0) & (last_steps < max(self._step - self._hold_steps, 0))
        self.numbers[batch], self.returns[batch] = rows, returns
        self._last_steps[rows], self.returned[rows[returns]] = self._step, True


class _Forgetting:
    """What one table forgets. `tags` is its map's live array, which is 0 where no id has a row.

    A hit rate hides this where an id's events come in bursts: only the first batch of a burst
    misses, even if the id starts from a new vector every time.
    """

    def __init__(self, lookups: _Lookups, tags: np.ndarray) -> None:
        self._lookups, self._tags, self._lost = lookups, tags, 0
        self._flags = np.zeros(len(lookups.returned), np.uint8)
        # Twice the number of each row's id, plus one if that id has lost a vector before.
        self._owners = np.full(len(tags), -1, lookups.numbers.dtype)

    def add(self, batch: slice, rows: np.ndarray) -> None:
        """Take the rows that the table has just given the next batch."""
        ids, returns = self._lookups.numbers[batch], self._lookups.returns[batch]
        self._lost += _follow(ids, returns, rows, self._tags, self._owners, self._flags)

    def rates(self) -> tuple[float, float]:
        """The shares of lookups whose id had lost a vector, and of returning ids that were lost."""
        forgotten = int((self._flags >= _FORGOTTEN).sum())
        returned = int(self._lookups.returned.sum())
        return self._lost / len(self._lookups.numbers), forgotten / max(returned, 1)


@numba.njit(nogil=True)
def _follow(
    ids: np.ndarray,
    returns: np.ndarray,
    rows: np.ndarray,
    tags: np.ndarray,
    owners: np.ndarray,
    flags: np.ndarray,
) -> int:
    """Note the batch's misses, and count its lookups whose id has ever been evicted."""
    # No loop branches, and the misses' flags are gathered at once: waits for memory overlap.
    lost, missed, count = 0, np.empty(len(ids), np.uint64), 0
    for at in range(len(ids)):
        owner = owners[np.uint64(rows[at])]
        hit = owner >> 1 == ids[at]
        lost, missed[count] = lost + (owner & hit), at
        count += not hit
    before = np.empty(count, np.uint8)
    for position in range(count):
        before[position] = flags[np.uint64(ids[missed[position]])]
    for position in range(count):
        at, had_row = missed[position], before[position] & _HAD_ROW
        id_, row = ids[at], np.uint64(rows[at])
        has_row = tags[row] != 0
        flags[np.uint64(id_)] = before[position] | _FORGOTTEN * returns[at] | _HAD_ROW * has_row
        owners[row] = (2 * id_ + had_row + 1) * has_row - 1
        lost += had_row
    return lost
