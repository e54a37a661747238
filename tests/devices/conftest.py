from functools import partial

import pytest


@pytest.fixture(params=["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def kind(request):
    """Of device."""
    return request.param


@pytest.fixture
def gpus(ranks, kind):
    """`ranks`, with their tables and batches on that kind of device."""
    return partial(ranks.on, kind)
