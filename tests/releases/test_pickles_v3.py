"""Version 3 changed frozen and traced modules alone. They hold what those of version 2 do."""

from pathlib import Path

import pytest
import torch

from . import recipes

FIXTURES = Path(__file__).parents[1] / "fixtures"
RESULTS = torch.load(FIXTURES / "pickles_v2/results.pt", weights_only=True)


def load(name):
    return torch.load(FIXTURES / f"pickles_v3/{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", ["served_frozen", "served_frozen_traced"])
def test_a_frozen_module_serves(name):
    torch.testing.assert_close(load(name)(recipes.features(29)).values(), RESULTS["served"])


@pytest.mark.filterwarnings("ignore:.*is full")
@pytest.mark.parametrize("name", ["traced", "traced_maps"])
def test_a_traced_module_trains_on(name):
    torch.testing.assert_close(recipes.carry_on(load(name)), RESULTS[name], rtol=0, atol=1e-6)
