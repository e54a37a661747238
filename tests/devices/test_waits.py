"""The stream that computes never makes the host wait, and is handed its tensors properly."""

import warnings
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torchrec

import mc_modules as mc

from ..models import Case, Trainer, draw_samples, features_of, managed, paired
from ..ranks import device, using
from ..sharding.test_same_results import MIXED, MIXED_SEQUENCES
from .pretended import PretendedGpu

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")
KEYS = list("zyxpq")
CLIPPING = {"gradient_clipping": True}


@contextmanager
def listing_waits(waits):
    """Add to `waits` the calls in the block that wait for the device."""
    if gpu := PretendedGpu.current:
        gpu.waits.clear()
        yield
        waits += gpu.waits
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchroniz" in str(w.message)]


def sent_on_another_stream(sparse, features):
    """The context and the input of `compute`, handed over as a pipeline does."""
    gpu, context = PretendedGpu.current, sparse.create_context()
    stream = None if gpu else torch.cuda.Stream()
    with gpu.other_stream() if gpu else torch.cuda.stream(stream):
        received = sparse.input_dist(context, features).wait().wait()
    if stream is not None:
        torch.cuda.current_stream().wait_stream(stream)
    for handed in (received, context):
        handed.record_stream(torch.Stream("cpu") if gpu else torch.cuda.current_stream())
    return context, received


def batches(case, variable):
    """Short bags, long ones and none. If `variable`, the samples are some of the bags."""
    for longest in (3, 30, 0, 3):
        samples = draw_samples(case, 1, size=6, seed=longest, longest=longest)[0]
        features = features_of([dict.fromkeys(KEYS, ()) | own for own in samples], KEYS)
        if variable:
            features = torchrec.KeyedJaggedTensor(
                KEYS,
                features.values(),
                features.weights(),
                features.lengths(),
                stride_per_key_per_rank=[[6]] * len(KEYS),
                inverse_indices=(KEYS, torch.tensor([[5, 0, 0]] * len(KEYS), device=device())),
            )
        features.length_per_key()
        yield features


def total_of(output):
    parts = output if isinstance(output, tuple) else [output]
    output, *_ = [own.wait() if hasattr(own, "wait") else own for own in parts]
    parts = output.values() if isinstance(output, dict) else [output]
    return sum(own.values().sum() for own in parts)


def waits_after_the_first_step(case, build, variable):
    trainer, waits = Trainer(case, build(case)), []
    sparse = trainer.sparse
    for step, features in enumerate(list(batches(case, variable))):
        sparse.train(step != 3)
        sent = sent_on_another_stream(sparse, features) if trainer.sharded else None
        with listing_waits(waits if step else []):
            trainer.optimizer.zero_grad(set_to_none=False)
            total_of(sparse.compute_and_output_dist(*sent) if sent else sparse(features)).backward()
            trainer.optimizer.step()
    return waits


CASES = {
    "pooled": (Case(MIXED, weighted=True, options={"read_only_features": ["y"]}), managed, False),
    "sequences": (Case(MIXED_SEQUENCES, sequence=True, fused=CLIPPING), managed, False),
    "remapped features": (Case(MIXED[:4]), paired, False),
    "variable batches": (Case(MIXED), managed, True),
}


@pytest.mark.parametrize(
    "arguments",
    [*CASES.values(), (Case(MIXED_SEQUENCES[:2], sequence=True), paired, True)],
    ids=[*CASES, "variable sequences"],
)
def test_a_sharded_step_waits_only_in_its_input_dist(gpus, arguments):
    assert not any(waits := gpus(2, waits_after_the_first_step, *arguments)), waits


@pytest.mark.parametrize("name", CASES)
def test_an_unsharded_step_does_not_wait_if_length_per_key_is_cached(kind, name):
    case, *rest = CASES[name]
    with using(kind):
        assert waits_after_the_first_step(replace(case, optimizer="sgd"), *rest) == []


def test_a_map_alone_does_not_wait(kind):
    with using(kind):
        id_map, ids = mc.IdMap(20, device=device()), torch.arange(50, device=device())
        id_map(ids)
        with listing_waits(waits := []):
            id_map(ids), id_map.find(ids), id_map.eval()(ids)
        assert waits == []


@pytest.mark.parametrize("kind", ["pretended"], indirect=True)
def test_nor_do_the_launchers_of_a_gpus_own_kernels(gpus):
    pytest.importorskip("triton")
    case = Case(MIXED[3:4] + MIXED[-1:], weighted=True, backend="triton")
    assert not any(waits := gpus(1, waits_after_the_first_step, case, managed, False)), waits
