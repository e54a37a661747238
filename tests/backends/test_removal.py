"""A map with the gaps that removals leave goes on alike on every back end."""

import torch

from .conftest import on_every_target
from .twins import Twins, skewed_batches


@on_every_target(["admission"], [["contested"]], compiled_only=[["always"]])
def test_steps_between_removals(target, admission):
    twins = Twins(target).add(75, admission=admission, hold_steps=1)
    *earlier, first, second = skewed_batches(400, 40, 12)
    twins.prepare(earlier)
    tested, reference = twins.tested[0], twins.references[0]
    ids = earlier[-1][::3]
    assert torch.equal(tested.remove(ids.to(target.device)).cpu(), reference.remove(ids))
    twins.step(first)
    assert tested.expire(before=9) == reference.expire(before=9) > 0
    twins.step(second)
    for ours, theirs in zip(tested.usage(ids.to(target.device)), reference.usage(ids), strict=True):
        assert torch.equal(ours.cpu(), theirs)
