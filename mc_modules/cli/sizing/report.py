"""Words a sizing, for people and for programs."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ..logs import Log
from ..printing import aligned, byte_size
from .results import Replay, Sizing

_HEADINGS = (
    "rows",
    "eviction",
    "hit rate",
    "evictions",
    "fallbacks",
    "lost vector",
    "ids kept",
    "map",
    "weights",
    "hash collides",
)
_WIDTH = 96


def as_dict(sizing: Sizing, log: Log) -> dict[str, Any]:
    return {
        **asdict(sizing),
        "skipped_rows": log.skipped,
        "notes": log.notes,
        "advice": list(_advice(sizing)),
    }


def as_text(sizing: Sizing, log: Log) -> str:
    opening = [
        f"{sizing.events:,} events, {sizing.distinct_ids:,} distinct ids, "
        f"replayed in batches of {sizing.batch_size:,} "
        f'with admission="{sizing.replays[0].admission}".',
        *([f"Skipped {log.skipped:,} row(s) with an empty cell."] if log.skipped else []),
        *log.notes,
    ]
    legend = (
        '"Lost vector" is the share of lookups whose id had been evicted before, and "ids kept" '
        f"the share of ids with a row at the end. Weights are {sizing.dim} float32 a row, without "
        "optimizer state. The last column is the share of ids that would share a row if they were "
        "simply hashed into as many rows."
    )
    closing = [textwrap.fill(each, _WIDTH) for each in (legend, _verdict(sizing), *_advice(sizing))]
    return "\n\n".join(["\n".join(opening), _table(sizing), *closing])


def percent(rate: float) -> str:
    """Rounded down, so that a rate that misses a target never reads as the target."""
    return f"{math.floor(rate * 10_000 + 1e-9) / 100:.2f}%"


def _verdict(sizing: Sizing) -> str:
    target, best = percent(sizing.target_hit_rate), percent(sizing.best_hit_rate)
    if not sizing.best_hit_rate:
        return (
            "No size can be recommended: no id comes back after the batch where it first appears, "
            "so every lookup misses. Check --column, or give a longer log or smaller batches."
        )
    if (choice := sizing.recommendation) is None:
        enough = next(each for each in sizing.replays if each.hit_rate == sizing.best_hit_rate)
        return (
            f"A hit rate of {target} is out of reach at any size: an id always misses in the batch "
            f"where it first appears. The best possible is {best}, which {enough.rows:,} rows get."
        )
    admission = f' and admission="{choice.admission}"' * (choice.admission != "auto")
    verdict = (
        f'Recommended: {choice.rows:,} rows with eviction="{choice.eviction}"{admission}. Its hit '
        f"rate is {percent(choice.hit_rate)}, for a target of {target}. The best possible is "
        f"{best}, since first sightings always miss."
    )
    if not choice.had_room:
        verdict += (
            f" At this size {choice.forgotten_rate:.1%} of the ids that return find no row, "
            f"{choice.lost_vector_rate:.1%} of lookups are by an id that had lost its vector, and "
            f"{choice.kept_rate:.1%} of the ids have a row at the end."
        )
    if choice.fallback_reads:
        verdict += f" {choice.fallback_reads:,} lookups read a fallback row."
    return verdict


def _advice(sizing: Sizing) -> Iterator[str]:
    """What a user should know before taking the recommendation."""
    if (choice := sizing.recommendation) is None:
        return
    if choice.forgets_most:
        larger = next(e for e in sizing.replays if e.rows > choice.rows and not e.forgets_most)
        yield (
            "Warning: at this size the table forgets most returning ids, and they start again "
            f"from a new vector. A table of {larger.rows:,} rows with "
            f'eviction="{larger.eviction}" forgets {larger.forgotten_rate:.1%} of them. '
            "A store keeps the vectors of evicted ids at any size."
        )


def _table(sizing: Sizing) -> str:
    lines = aligned([_HEADINGS, *map(_cells, sizing.replays)])
    if sizing.recommendation is not None:
        lines[1 + sizing.replays.index(sizing.recommendation)] += "  <-"
    return "\n".join(lines)


def _cells(replay: Replay) -> tuple[str, ...]:
    return (
        f"{replay.rows:,}",
        replay.eviction,
        percent(replay.hit_rate),
        f"{replay.evictions:,}",
        f"{replay.fallback_reads:,}",
        f"{replay.lost_vector_rate:.1%}",
        f"{replay.kept_rate:.1%}",
        byte_size(replay.map_bytes),
        byte_size(replay.weight_bytes),
        f"{replay.hashing_collision_rate:.1%}",
    )
