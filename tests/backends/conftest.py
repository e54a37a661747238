import importlib.util
import os
from typing import NamedTuple

import pytest
import torch

from mc_modules.core.backends import backend_for

from .interpreter import interpreting


class Target(NamedTuple):
    """A back end and the device it runs on."""

    backend: str
    device: torch.device

    @property
    def kernels(self):
        return backend_for(self.backend, self.device)

    @property
    def is_interpreted(self):
        return self == ("triton", torch.device("cpu"))

    @property
    def options(self):
        return {"backend": self.backend, "device": self.device}


def on_every_target(names, cases, compiled_only):
    """Parametrise a test. The slow interpreter leaves out those that take no path of their own."""
    marks = {"numba": (), "interpreter": (), "cuda": pytest.mark.gpu}
    values = [
        pytest.param(target, *case, marks=own)
        for target, own in marks.items()
        for case in (cases if target == "interpreter" else [*cases, *compiled_only])
    ]
    return pytest.mark.parametrize(("target", *names), values, indirect=["target"], ids=str)


@pytest.fixture(scope="session")
def triton():
    if importlib.util.find_spec("triton") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Triton: make test has it")
    return importlib.import_module("triton")


@pytest.fixture
def interpreter(triton):
    with interpreting() as running:
        yield running


@pytest.fixture(params=["numba", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    if request.param == "numba":
        return Target("numba", torch.device("cpu"))
    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
        return Target("triton", torch.device("cpu"))
    request.getfixturevalue("triton")
    return Target("triton", torch.device("cuda", torch.cuda.device_count() - 1))
