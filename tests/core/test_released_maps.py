"""Under the first release's options, maps stay bit for bit those of that release."""

import hashlib

import pytest
import torch

import mc_modules as mc
from mc_modules.core.hashing import mix

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

# Rows, partitions, ids a step, options, and the digest that release cf84427 gave. Never redo one.
CASES = [
    (100_000, None, 40_000, {}, "eaa08abc384d"),
    (50_001, 3000, 20_000, {"hold_steps": 1}, "c72ef47b308b"),
    (9000, 1, 17_000, {"eviction": "lfu", "hold_steps": 1}, "f8a5aaaf1072"),
    (5000, 7, 2500, {"eviction": "lru", "admission": mc.AfterSightings(2)}, "d992dc2c5506"),
    (700, 2, 300, {"admission": mc.WithProbability(0.5), "seed": 3}, "fd2515b80283"),
    (700, 2, 300, {"eviction": mc.TimeToLive(4)}, "a65b1f20e457"),
    (12, 1, 9, {"admission": mc.AfterSightings(3)}, "dbe90dde16c2"),
]


def digest(rows, partitions, size, options):
    id_map, result = (
        mc.IdMap(rows, num_partitions=partitions, **{"admission": "always", **options}),
        hashlib.sha256(),
    )
    for step in range(12):
        draws = mix(torch.arange(size) + step * size) & (2**20 - 1)
        result.update(id_map(draws**3 // (2**60 // (8 * rows))).numpy())
        for changed in id_map.last_changes():
            result.update(changed.numpy())
    for name in ("tag_bytes", "ids", "uses", "history", "clock"):
        result.update(id_map.state_dict()[name].numpy())
    stats = id_map.stats()
    counters = (stats.lookups, stats.hits, stats.evictions, stats.fallback_reads, stats.overflows)
    result.update(repr(counters).encode())
    return result.hexdigest()[:12]


@pytest.mark.parametrize(("rows", "partitions", "size", "options", "released"), CASES)
def test_rows_changes_state_and_counters_are_the_releases(
    rows, partitions, size, options, released
):
    assert digest(rows, partitions, size, options) == released
