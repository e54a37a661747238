"""Ids that `remove` or `expire` took out of a table leave with the next delta."""

from dataclasses import replace

import pytest
import torch

from mc_modules import serving

from .helpers import MIXED, STEPS, assert_changes, ids_in, replay, scanned, trained


def remove_and_expire(folder, store):
    """Publishes a base, and a delta after each call. Returns the table's ids at each version."""
    trainer = trained(replace(MIXED, options={"store": store}), STEPS[:5])
    sparse, asked, held = trainer.sparse, ids_in(), []

    def publish():
        serving.export(sparse, folder, delta=bool(held), keep=4)
        held.append(set(asked[sparse.read_vectors("b", asked)[1]].tolist()))

    publish()
    removed = torch.tensor(sorted(held[0])[::3])
    sparse.remove("b", removed)
    publish()
    sparse.expire("b", before=5)
    publish()
    sparse.write_vectors("b", removed[:1], torch.ones(1, 12))
    publish()
    serving.export(sparse, f"{folder}-fresh")
    sparse.close()
    return held, removed.tolist()


@pytest.mark.parametrize(("world_size", "stores"), [(1, False), (1, True), (2, True)])
def test_they_are_not_served_and_show_in_changes(ranks, folder, tmp_path, world_size, stores):
    arguments = folder, str(tmp_path / "store") if stores else None
    if world_size == 1:
        held, removed = remove_and_expire(*arguments)
    else:
        held, removed = ranks(world_size, remove_and_expire, *arguments)[0]
    assert held[0] - held[1] == set(removed) and held[1] > held[2] > set()
    snapshots = [serving.load(folder, version=version) for version in (1, 2, 3, 4)]
    contents = [scanned(snapshot["b"]) for snapshot in snapshots]
    assert [set(table) for table in contents] == held
    for new, snapshot in enumerate(snapshots):
        for old in range(new):
            assert_changes(snapshot, "b", old + 1, contents[old], contents[new])
    assert not snapshots[1]["b"].lookup(torch.tensor(removed))[1].any()
    assert len(snapshots[2].changes("b", since=1)[0]) == 0
    assert replay(folder) == replay(f"{folder}-fresh")
