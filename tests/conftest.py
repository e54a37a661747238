import pytest
import torch
from hypothesis import HealthCheck, settings

from .ranks import Ranks
from .s3 import s3_link, s3_server, s3_settings, s3_url  # noqa: F401 (fixtures)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
