"""What the fixtures in `pickles_v1` and `pickles_v2` hold, and what is done with each.

Releases cf84427 and 6698614 built, trained and pickled each module, then ran `carry_on` on it and
recorded the results in `results.pt`. The fixtures are never made again.
"""

import torch
import torchrec

import mc_modules as mc


def times_31(ids, size):
    return ids * 31


def configs(kind=torchrec.EmbeddingBagConfig):
    ranges = {"weight_init_min": -0.5, "weight_init_max": 0.5}
    return [
        kind(48, 4, "a", feature_names=["x", "y"], **ranges),
        kind(40, 4, "b", feature_names=["z"], **ranges),
    ]


def pooled(**options):
    return mc.manage(torchrec.EmbeddingBagCollection(configs()), admission="always", **options)


def sequence():
    tables = torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig), need_indices=True)
    return mc.manage(tables, eviction=mc.TimeToLive(3), read_only_features=["y"], seed=7)


def maps():
    options = {"admission": mc.AfterSightings(2), "num_partitions": 2}
    modules = {c.name: mc.ManagedCollisionModule(c.num_embeddings, **options) for c in configs()}
    return mc.ManagedCollisionCollection(modules, configs())


def mch():
    cpu, policy = torch.device("cpu"), mc.LFU_EvictionPolicy()
    modules = {
        c.name: mc.MCHManagedCollisionModule(
            c.num_embeddings, cpu, policy, 1, input_hash_func=times_31, admission="always"
        )
        for c in configs()
    }
    return mc.ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(configs()),
        mc.ManagedCollisionCollection(modules, configs()),
        return_remapped_features=True,
    )


MODULES = {
    "pooled": pooled,
    "sequence": sequence,
    "with_store": lambda: pooled(store="store"),
    "maps": maps,
    "mch": mch,
    "traced": lambda: torch.fx.symbolic_trace(pooled()),
    "traced_maps": lambda: torch.fx.symbolic_trace(maps()),
}


def features(step, samples=4):
    """Bags of 0 to 2 out of 151 ids, without a random generator."""
    lengths = (torch.arange(3 * samples) + step) % 3
    ids = (torch.arange(int(lengths.sum())) ** 2 * 7 + step * 37) % 151 - 75
    return torchrec.KeyedJaggedTensor(["x", "y", "z"], ids * 2**56, lengths=lengths)


def tensors(output):
    if isinstance(output, tuple | dict):
        parts = output.values() if isinstance(output, dict) else output
        return [tensor for part in parts if part is not None for tensor in tensors(part)]
    return [output.values()]


def train(module, steps):
    outputs = []
    for step in steps:
        results = tensors(module(features(step)))
        if results[0].requires_grad:
            optimizer = torch.optim.SGD(module.parameters(), 0.1)
            sum((t - 1).square().sum() for t in results if t.requires_grad).backward()
            optimizer.step()
            optimizer.zero_grad()
        outputs.append(torch.cat([t.detach().double().view(-1) for t in results]))
    return torch.cat(outputs)


def carry_on(module):
    """The outputs of twenty more steps, and the state after them."""
    return {"outputs": train(module, range(30, 50)), **module.state_dict()}


class OnTensors(torch.nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, ids, lengths):
        batch = torchrec.KeyedJaggedTensor(["x", "y", "z"], ids, lengths=lengths)
        return self.sparse(batch).values()
