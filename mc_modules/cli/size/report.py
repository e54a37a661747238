"""Shows a sizing as text, as JSON and as a plot."""

import math
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..console import aligned, byte_size
from ..logs.reader import EventLog
from .replay import Replay, Sizing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDTH = 96


def as_dict(sizing: Sizing, log: EventLog) -> dict[str, object]:
    return {
        **asdict(sizing),
        "skipped_rows": log.skipped,
        "notes": log.notes,
        "advice": _advice(sizing),
    }


def as_text(sizing: Sizing, log: EventLog) -> str:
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


def _percent(rate: float) -> str:
    """Rounded down, so that a rate that misses a target never reads as the target."""
    return f"{math.floor(rate * 10_000 + 1e-9) / 100:.2f}%"


def _verdict(sizing: Sizing) -> str:
    target, best = _percent(sizing.target_hit_rate), _percent(sizing.best_hit_rate)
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
        f"rate is {_percent(choice.hit_rate)}, for a target of {target}. The best possible is "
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


def _advice(sizing: Sizing) -> list[str]:
    """What a user should know before taking the recommendation."""
    if (choice := sizing.recommendation) is None or not choice.forgets_most:
        return []
    larger = next(e for e in sizing.replays if e.rows > choice.rows and not e.forgets_most)
    return [
        "Warning: at this size the table forgets most returning ids, and they start again from a "
        f'new vector. A table of {larger.rows:,} rows with eviction="{larger.eviction}" forgets '
        f"{larger.forgotten_rate:.1%} of them. A store keeps the vectors of evicted ids at any "
        "size."
    ]


def _table(sizing: Sizing) -> str:
    rows = [_cells(replay) for replay in sizing.replays]
    lines = aligned([list(rows[0]), *(list(row.values()) for row in rows)])
    if sizing.recommendation is not None:
        lines[1 + sizing.replays.index(sizing.recommendation)] += "  <-"
    return "\n".join(lines)


def _cells(replay: Replay) -> dict[str, str]:
    return {
        "rows": f"{replay.rows:,}",
        "eviction": str(replay.eviction),
        "hit rate": _percent(replay.hit_rate),
        "evictions": f"{replay.evictions:,}",
        "fallbacks": f"{replay.fallback_reads:,}",
        "lost vector": f"{replay.lost_vector_rate:.1%}",
        "ids kept": f"{replay.kept_rate:.1%}",
        "map": byte_size(replay.map_bytes),
        "weights": byte_size(replay.weight_bytes),
        "hash collides": f"{replay.hashing_collision_rate:.1%}",
    }


def draw(sizing: Sizing) -> "Figure":
    """Hit rates and, beside them, what plain hashing would do with as many rows."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    figure.suptitle(
        f"{sizing.events:,} events, {sizing.distinct_ids:,} distinct ids, "
        f"batches of {sizing.batch_size:,}"
    )
    hits, collisions = figure.subplots(1, 2, sharex=True, width_ratios=(3, 2))
    _draw_hit_rates(hits, sizing)
    rates = {each.rows: each.hashing_collision_rate for each in sizing.replays}
    collisions.plot(list(rates), list(rates.values()), ".-", color="dimgray")
    collisions.set_ylabel("ids that share a row under plain hashing")
    for axes in (hits, collisions):
        axes.set(xscale="log", xlabel="rows", ylim=(0, 1.03))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
    return figure


def _draw_hit_rates(axes: "Axes", sizing: Sizing) -> None:
    evictions = dict.fromkeys(each.eviction for each in sizing.replays)
    for at, eviction in enumerate(evictions):
        # A table that was never full is the same under every policy.
        own = [r for r in sizing.replays if r.eviction == eviction or r.had_room]
        rows, rates = [r.rows for r in own], [r.hit_rate for r in own]
        axes.plot(rows, rates, ".-", label=eviction, zorder=3 - at / 10)
    for name, rate, style in (
        ("best possible", sizing.best_hit_rate, ":"),
        ("target", sizing.target_hit_rate, "--"),
    ):
        axes.axhline(rate, color="gray", ls=style, lw=1, label=f"{name}, {_percent(rate)}")
    if choice := sizing.recommendation:
        label = f"recommended, {choice.rows:,} rows"
        axes.plot(choice.rows, choice.hit_rate, "ko", markersize=11, fillstyle="none", label=label)
    axes.set_ylabel("hit rate")
    axes.legend()
