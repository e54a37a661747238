"""Maps on the back end under test, beside copies on the Numba kernels that they must match."""

from itertools import accumulate, pairwise

import torch

import mc_modules as mc
from mc_modules.core.jobs import describe_maps
from mc_modules.core.stack import map_ids

EXTREMES = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, -(2**32)]


def random_ids(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator)


def skewed_batches(distinct, size, steps, seed=0):
    """Batches with repeats, from a pool whose most popular ids are the extreme ones."""
    pool = torch.cat([torch.tensor(EXTREMES), random_ids(distinct, seed)])
    draws = torch.rand(steps, size, generator=torch.Generator().manual_seed(seed))
    return list(pool[(draws**2 * len(pool)).long()])


class Twins:
    """The reference gets each batch in reverse, so Numba is not merely compared with itself."""

    def __init__(self, target):
        self.target, self.tested, self.references = target, [], []

    def add(self, rows, partitions=1, shard=None, **options):
        for maps, where in ((self.tested, self.target.options), (self.references, {})):
            id_map = mc.IdMap(rows, num_partitions=partitions, **options, **where)
            maps.append(id_map if shard is None else id_map.shard(shard, id_map.device))
        return self

    def prepare(self, batches=(), edit=lambda id_map: None):
        """Bring the latest pair to a state cheaply, by way of the reference's checkpoint."""
        reference = self.references[-1]
        for batch in batches:
            reference(batch)
        edit(reference)
        reference.counters.training.zero_()
        self.tested[-1].load_state_dict(reference.state_dict())
        return self

    def step(self, *batches, counts=None, training=True):
        """One call with a batch for each map. Results, logs and all state must agree.

        The reference gets an id as many times as its entry of `counts` says.
        """
        bounds, device = [0, *accumulate(map(len, batches))], self.target.device
        reverse = torch.cat([torch.arange(a, b).flip(0) for a, b in pairwise(bounds)])
        ids = torch.cat(batches)
        entries = torch.ones(len(ids), dtype=torch.int32) if counts is None else counts
        reverse = reverse.repeat_interleave(entries[reverse].abs())
        expanded = [int(entries[:bound].abs().sum()) for bound in bounds]
        for id_map in (*self.tested, *self.references):
            id_map.train(training)
        rows, _ = map_ids(
            self.tested, ids.to(device), bounds, None if counts is None else counts.to(device)
        )
        wanted, _ = map_ids(self.references, ids[reverse], expanded, entries[reverse].sign())
        assert torch.equal(rows.cpu()[reverse], wanted)
        for tested, reference in zip(self.tested, self.references, strict=True):
            for name, tensor in reference.state_dict().items():
                assert torch.equal(tested.state_dict()[name].cpu(), tensor), name
            assert tested.stats() == reference.stats()
            if training:
                for ours, theirs in zip(
                    tested.last_changes(), reference.last_changes(), strict=True
                ):
                    assert torch.equal(ours.cpu(), theirs)
        return rows.cpu()

    def stats(self, index=0):
        return self.tested[index].stats()


def remap(kernels, states, ids, bounds, counts=None):
    """A back end's step, alone: the rows, the maps' lines afterwards, the log and the overflows."""
    lines, rows = describe_maps(states, bounds), torch.empty_like(ids)
    log = ids.new_empty((4, len(ids)))
    return rows, lines, log, kernels.remap(lines, ids, counts, rows, log)


def look_up(kernels, states, ids, bounds, counts=None):
    """What a back end's `find` and `read` give."""
    lines, found, read = describe_maps(states, bounds), torch.empty_like(ids), torch.empty_like(ids)
    kernels.find(lines, ids, found)
    kernels.read(lines, ids, counts, read)
    return found, read
