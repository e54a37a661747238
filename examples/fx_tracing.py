"""A traced collection goes on admitting ids, and follows train() and eval().

Run it with `python examples/fx_tracing.py`.
"""

import torch
import torchrec

import mc_modules as mc

config = torchrec.EmbeddingBagConfig(100, 4, "products", feature_names=["item"])
sparse = mc.manage(torchrec.EmbeddingBagCollection([config]))
traced = torch.fx.symbolic_trace(sparse)
print(traced.graph)

for training, ids in [(True, [2**60, -7]), (False, [2**60, 42])]:
    features = torchrec.KeyedJaggedTensor(["item"], torch.tensor(ids), lengths=torch.tensor([1, 1]))
    print(f"\ntraining={training}, ids={ids}")
    print(traced.train(training)(features)["item"].detach())
print(f"\n{sparse.stats()['products'].occupancy} ids have a row: evaluation did not admit 42.")
