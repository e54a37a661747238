"""What the replays found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Replay:
    """One pass of the whole log through an empty map."""

    rows: int
    eviction: str
    admission: str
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
