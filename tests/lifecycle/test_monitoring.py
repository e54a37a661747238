"""Stats by mode and by interval, and the profiler's ranges."""

import copy
import pickle
from dataclasses import asdict, astuple, replace

import pytest
import torch

import mc_modules as mc

from ..models import Trainer
from .support import case_of, read, train

STAGES = ["route", "remap", "refresh", "look_up", "return"]


def trained_and_evaluated():
    sparse = train(Trainer(case_of(rows=34, partitions=2)), [1, 2], [1, 2]).sparse
    read(sparse.eval(), [1, 3, 4, 5, 6, 6])
    return sparse.stats(all_ranks=True)["a"]


def test_evaluation_leaves_the_training_hit_rate_alone(ranks):
    for stats in (trained_and_evaluated(), *ranks(2, trained_and_evaluated)):
        assert stats == mc.Stats(10, 3, 2, 0, 5, 0, 2, 32)
        assert stats.training == mc.Stats(4, 2, 2, 0, 0, 0, 2, 32)
        assert stats.evaluation == mc.Stats(6, 1, 0, 0, 5, 0, 2, 32)
        assert stats.training.evaluation.lookups == stats.evaluation.training.lookups == 0
        assert (stats + stats).training.lookups == 8


def test_a_difference_has_an_intervals_counts_and_the_later_occupancy():
    id_map = mc.IdMap(9)
    id_map(torch.arange(3))
    earlier = id_map.stats()
    id_map(torch.arange(4))
    id_map.eval()(torch.arange(8))
    interval = id_map.stats() - earlier
    assert interval == mc.Stats(12, 7, 1, 0, 4, 0, 4, 8)
    assert (interval.training.hit_rate, interval.evaluation.hit_rate) == (0.75, 0.5)


def test_stats_still_have_eight_fields():
    stats = trained_and_evaluated()
    assert len(astuple(stats)) == len(mc.Stats.__match_args__) == 8
    rebuilt = mc.Stats(*astuple(stats)), mc.Stats(**asdict(stats)), eval(repr(stats), vars(mc))
    assert {stats, *rebuilt} == {stats}
    whole = pickle.loads(pickle.dumps(stats)), replace(stats), mc.Stats(**vars(stats))
    assert [own.training.lookups for own in whole] == [4, 4, 4]


def test_a_copy_of_a_map_counts_on_by_itself():
    id_map = mc.IdMap(9).eval()
    id_map(torch.arange(3))
    for twin in (copy.deepcopy(id_map), pickle.loads(pickle.dumps(id_map))):
        twin(torch.arange(2))
        assert (twin.stats().evaluation.lookups, id_map.stats().lookups) == (5, 3)


def profiled_ranges():
    trainer = Trainer(case_of())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(trainer, [1, 2])
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [e.name.removeprefix("mc_modules::") for e in events if "mc_modules::" in e.name]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_profile_shows_each_stage_in_order(ranks):
    assert profiled_ranges() == STAGES
    assert ranks(2, profiled_ranges) == [[*STAGES, "update"]] * 2
