import copy
import shutil

import pytest
import torch

from mc_modules import serving
from mc_modules.serving import encoding, order, segments

from .helpers import STEPS, trained


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny tables gain nothing from more, and tests here fork."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "snapshot"


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    trainer, folder = trained(), tmp_path_factory.mktemp("original")
    serving.export(trainer.model, folder)
    for steps in (STEPS[6:8], STEPS[8:10]):
        trainer.train(steps)
        serving.export(trainer.model, folder, delta=True)
    return trainer, folder


@pytest.fixture
def published(original, folder):
    """A trainer whose state is in `folder` as a base and two deltas. Both are the test's own."""
    trainer, files = original
    shutil.copytree(files, folder)
    return copy.deepcopy(trainer)


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Makes small tables take the paths of large ones."""
    monkeypatch.setattr(order, "IDS_PER_SLICE", 16)
    monkeypatch.setattr(encoding, "CHUNK_BYTES", 300)
    monkeypatch.setattr(segments, "_IDS_AT_A_TIME", 8)
