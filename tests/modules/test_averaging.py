"""A model that averages another's weights works, and one that averages its maps is refused."""

import copy

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from mc_modules import serving

from ..models import Case, Spec, ids_only, managed

ROOMY = Case((Spec("a", ("x",), rows=1000),))


def averaged(ids, decay, use_buffers):
    sparse = managed(ROOMY)
    average = AveragedModel(
        sparse, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=use_buffers
    )
    average.update_parameters(sparse)
    for _ in range(3):
        for part in ids.split(5):
            sparse(ids_only(x=part))
            average.update_parameters(sparse)
    return sparse, average.module.eval()


def test_averaged_weights_are_found_by_their_ids():
    sparse, average = averaged(ids := torch.arange(50) * 2**55, 0.1, use_buffers=False)
    torch.testing.assert_close(average.read_vectors("a", ids), sparse.read_vectors("a", ids))


@pytest.mark.parametrize(("first", "decay"), [(0, 0.999), (1000, 0.9), (2**60, 0.5)])
def test_every_use_of_averaged_maps_is_refused_until_they_are_copied(tmp_path, first, decay):
    sparse, average = averaged(ids := torch.arange(50) + first, decay, use_buffers=True)
    for use in (
        lambda: average(ids_only(x=ids)),
        lambda: average.read_vectors("a", ids),
        lambda: serving.export(average, tmp_path),
        lambda: copy.deepcopy(average),
        average.state_dict,
    ):
        with pytest.raises(RuntimeError, match="use_buffers=False"):
            use()
    for ours, theirs in zip(average.buffers(), sparse.buffers(), strict=True):
        ours.copy_(theirs)
    assert average.read_vectors("a", ids)[1].all()


def test_a_load_repairs_averaged_maps():
    sparse, average = averaged(ids := torch.arange(50) + 1000, 0.9, use_buffers=True)
    average.load_state_dict(sparse.state_dict())
    assert average.read_vectors("a", ids)[1].all()
