"""Draws a sizing."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from .report import percent
from .results import Sizing


def draw(sizing: Sizing) -> Figure:
    """Hit rates and, beside them, what plain hashing would do with as many rows."""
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


def _draw_hit_rates(axes: Axes, sizing: Sizing) -> None:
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
        axes.axhline(rate, color="gray", ls=style, lw=1, label=f"{name}, {percent(rate)}")
    if choice := sizing.recommendation:
        label = f"recommended, {choice.rows:,} rows"
        axes.plot(choice.rows, choice.hit_rate, "ko", markersize=11, fillstyle="none", label=label)
    axes.set_ylabel("hit rate")
    axes.legend()
