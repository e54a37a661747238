"""Chooses the sizes to replay, and narrows down the smallest that reaches a hit rate."""

import math
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np
import torch

from .replay import Replayer
from .results import Replay, Sizing

DEFAULT_BATCH_SIZE = 4096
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


def find_size(
    ids: np.ndarray,
    *,
    evictions: Sequence[str],
    admission: str = "auto",
    sizes: Sequence[int] | None = None,
    target: float | None = None,
    batch_size: int | None = None,
    hold_steps: int = 2,
    dim: int = 64,
    progress: Any = None,
) -> Sizing:
    """Replay `ids` at `sizes`, or else at a range of sizes and then closer to the target."""
    distinct = _count_distinct(ids)
    replay = Replayer(
        ids=torch.from_numpy(ids),
        distinct_ids=distinct,
        batch_size=batch_size or _default_batch_size(len(ids)),
        hold_steps=hold_steps,
        dim=dim,
        admission=admission,
        progress=progress,
    )
    ladder = set(sizes or (_round(share * distinct) for share in _LADDER))
    if progress is not None:  # the search's length is a guess until it ends
        progress.total = len(ids) * (len(ladder) * len(evictions) + 1 + (0 if sizes else 5))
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
        events=len(ids),
        distinct_ids=distinct,
        batch_size=replay.batch_size,
        hold_steps=hold_steps,
        dim=dim,
        best_hit_rate=roomy.hit_rate,
        target_hit_rate=target,
        recommendation=best,
        replays=sorted(replays, key=lambda each: each.rows),
    )


def _count_distinct(ids: np.ndarray) -> int:
    ordered = np.sort(ids)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))


def _default_batch_size(events: int) -> int:
    """An id's repeats in its first batch all miss, so a short log needs small batches."""
    return min(DEFAULT_BATCH_SIZE, 1 << max((events // _FEWEST_STEPS).bit_length() - 1, 0))


def _round(rows: float) -> int:
    """A legal size, with two significant digits."""
    return max(round(float(f"{rows:.2g}")), 2)


def _roomy(replay: Replayer, eviction: str) -> Replay:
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
    rivals = [each for each in replays if each.rows == rows]
    most = max(each.hit_rate for each in rivals)
    return next(each for each in rivals if each.hit_rate >= most - _NOISE)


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
