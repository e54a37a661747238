"""A snapshot's module against TorchRec's quantized collection: 30 int8 tables of 100,000 x 32.

TorchRec's side gets rows, which were hashed before the clock starts. Each call has a new batch.
"""

import logging
import tempfile
import warnings
from collections.abc import Callable
from itertools import cycle

import torch
import torchrec
from torch import nn
from torchrec.inference.modules import quantize_inference_model

import mc_modules as mc
from mc_modules import serving

from .measuring import report, seconds_per_call

TABLES, ROWS, DIM, BATCHES = 30, 100_000, 32, 64
NAMES = [f"table_{number}" for number in range(TABLES)]
BARS = {1: 1.5, 512: 2.0}  # by samples


class Model(nn.Module):
    def __init__(self, sparse: nn.Module) -> None:
        super().__init__()
        self.sparse = sparse

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return self.sparse(torchrec.KeyedJaggedTensor(NAMES, ids, lengths=lengths)).values()


def collection() -> torchrec.EmbeddingBagCollection:
    return torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name]) for name in NAMES]
    )


def scripted(model: nn.Module) -> torch.jit.ScriptModule:
    leaves = ["IntNBitTableBatchedEmbeddingBagsCodegen"]
    return torch.jit.script(torchrec.fx.symbolic_trace(model, leaf_modules=leaves))


def calls_of(
    model: nn.Module, batches: list[torch.Tensor], lengths: torch.Tensor
) -> Callable[[], object]:
    source = cycle(batches)
    return lambda: model(next(source), lengths)


@torch.no_grad()
def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    known = torch.randint(-(2**63), 2**63 - 1, (TABLES, ROWS * 9 // 10))
    sparse = mc.manage(collection())
    for name, ids in zip(NAMES, known, strict=True):
        sparse.write_vectors(name, ids, torch.randn(len(ids), DIM))
    hashed = {"TorchRec": quantize_inference_model(Model(collection()))}
    hashed["TorchRec"](torch.zeros(TABLES, dtype=torch.int64), torch.ones(TABLES).int())
    hashed["TorchRec, scripted"] = scripted(hashed["TorchRec"])
    with tempfile.TemporaryDirectory() as folder:
        serving.export(sparse, folder, dtype="int8")
        (snapshot := serving.load(folder)).verify()
        ours = {
            "module()": Model(snapshot.module()),
            "module(frozen=True)": Model(snapshot.module(frozen=True)),
            "quantized and scripted": scripted(quantize_inference_model(Model(sparse))),
        }
        for threads in (1, torch.get_num_threads()):
            torch.set_num_threads(threads)
            for samples, bag in ((1, 1), (512, 1), (1, 20), (512, 20)):
                lengths = torch.full((TABLES * samples,), bag, dtype=torch.int32)
                picks = torch.randint(known.shape[1], (BATCHES, TABLES, samples * bag))
                batches = [known.gather(1, own).view(-1) for own in picks]
                rows = [ids % ROWS for ids in batches]
                calls = {name: calls_of(own, rows, lengths) for name, own in hashed.items()}
                calls |= {name: calls_of(own, batches, lengths) for name, own in ours.items()}
                times = seconds_per_call(calls, turns=11, calls=200 if samples == 1 else 16)
                print(f"{samples} sample(s), bags of {bag}, {threads} thread(s)")
                for name in hashed:
                    report(name, times[name] * 1e6, "us")
                for name in ours:
                    other = "TorchRec, scripted" if "scripted" in name else "TorchRec"
                    bar = BARS[samples] if name == "module()" else None
                    report(f"{name}, over {other}", times[name] / times[other], "x", most=bar)


if __name__ == "__main__":
    main()
