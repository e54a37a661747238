"""TorchRec's own DLRM on raw 64-bit ids. Run it with `python examples/dlrm.py`."""

import torch
import torchrec
from torchrec.models.dlrm import DLRM

import mc_modules as mc

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
configs = [
    torchrec.EmbeddingBagConfig(2000, 16, name, feature_names=[name]) for name in ("user", "item")
]
sparse = mc.manage(torchrec.EmbeddingBagCollection(configs))  # the one line
model = DLRM(
    sparse, dense_in_features=4, dense_arch_layer_sizes=[16], over_arch_layer_sizes=[32, 1]
).to(device)
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)

# Made-up data: 5,000 ids, a few of them popular. Items with an even id get clicked.
vocabulary = torch.randint(-(2**63), 2**63 - 1, (5000,), device=device)
for step in range(201):
    users, items = vocabulary[(torch.rand(2, 256) ** 4 * len(vocabulary)).long()]
    ids = torch.cat([users, items])
    features = torchrec.KeyedJaggedTensor(["user", "item"], ids, lengths=torch.ones_like(ids))
    logits = model(torch.rand(256, 4, device=device), features).squeeze(1)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, (items % 2 == 0).float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step:3}  loss {loss.item():.3f}")
print(sparse.stats()["item"])
