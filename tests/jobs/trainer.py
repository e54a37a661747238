"""One rank of a job: a user's program, which makes each call and reports what it sees."""

import random
from types import SimpleNamespace

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.planner import Topology
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan

import mc_modules as mc
import sharding
from mc_modules import checkpoint, serving

from ..ranks import device
from . import oracle
from .model import (
    Batch,
    Model,
    SqliteStore,
    array_of,
    collection_name,
    collections_of,
    features_of,
    initial_vectors,
    input_hash,
    optimizers_of,
    raw_ids,
    weight_of,
)
from .programs import (
    EPS,
    HASHED_ROWS,
    IDS,
    LR,
    MOMENTUM,
    ids_of,
    numbers_of,
    samples_of,
)

FUSED = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}
STATES = {"sgd": [], "adagrad": ["sum"], "rowwise": ["sum"], "adam": ["exp_avg", "exp_avg_sq"]}
POLICIES = {
    "sightings": mc.AfterSightings(oracle.SIGHTINGS),
    "chance": mc.WithProbability(0.5),
    "ttl": mc.TimeToLive(oracle.TIME_TO_LIVE),
}


class Trainer:
    """`upcoming` has the seeds of the batches to come, which a pipeline reads ahead."""

    def __init__(self, job, cluster, capacity, places, upcoming):
        self.job, self.cluster, self.places, self.upcoming = job, cluster, places, list(upcoming)
        self.rank, self.size = (dist.get_rank(), cluster.ranks) if cluster.ranks else (0, 1)
        self.managed = [table for table in job.tables if table.is_managed]
        self.tables = {table.name: table for table in job.tables}
        self.own_store, self.pipeline = SqliteStore(places.get("own")), None
        self.build(capacity)

    def build(self, capacity):
        has_plain = len(self.managed) < len(self.job.tables)
        on_meta = self.cluster.ranks and self.cluster.is_built_on_meta and not has_plain
        collections = collections_of(
            self.job, capacity.rows, torch.device("meta") if on_meta else None
        )
        for table in self.job.tables:
            if not table.is_managed:
                vectors = [*initial_vectors(self.job, table).values()]
                weight_of(collections[collection_name(table)], table).data = torch.tensor(vectors)
        self.module = Model({n: self.manage(n, own, capacity) for n, own in collections.items()})
        if self.cluster.ranks:
            self.model = self.shard(self.module)
            dense = torch.optim.SGD([self.module.gain], LR, MOMENTUM)
            self.optimizers = [dense, self.model.fused_optimizer]
        else:
            self.model = self.module.to(device())
            self.optimizers = optimizers_of(self.job, self.model)
        self.frozen = set()
        self.sparse = {t.name: self.module.sparse[collection_name(t)] for t in self.job.tables}

    def manage(self, name, collection, capacity):
        tables = [table for table in self.managed if collection_name(table) == name]
        stores = {**self.places, "memory": mc.store.MemoryStore(), "own": self.own_store}
        store = {t.name: stores[capacity.store] for t in tables if capacity.store and t.has_store}
        options = {table.name: self.options(table, capacity) for table in tables}
        if not self.job.has_input_hash:
            by_name = {
                o: {n: own[o] for n, own in options.items()} for o in options[tables[0].name]
            }
            return mc.manage(collection, tables=list(options), store=store, **by_name)
        if name == "bags":
            kind, configs = (
                mc.ManagedCollisionEmbeddingBagCollection,
                collection.embedding_bag_configs(),
            )
        else:
            kind, configs = mc.ManagedCollisionEmbeddingCollection, collection.embedding_configs()
        arguments = capacity.rows, collection.device, mc.LFU_EvictionPolicy(), 1
        modules = dict.fromkeys(config.name for config in configs) | {
            table: mc.MCHManagedCollisionModule(*arguments, input_hash_func=input_hash, **own)
            for table, own in options.items()
        }
        maps = mc.ManagedCollisionCollection(modules, configs)
        return kind(collection, maps, return_remapped_features=True, store=store)

    def options(self, table, capacity):
        return {
            "admission": POLICIES.get(table.admission, table.admission),
            "eviction": POLICIES.get(table.eviction, table.eviction),
            "hold_steps": table.hold_steps,
            "read_only_features": table.features[1:] * table.has_read_only,
            "num_partitions": capacity.partitions,
            "seed": self.job.seed,
            "backend": "triton" if self.cluster.backend == "triton" else "auto",
        }

    def shard(self, model):
        job, kind = self.job, self.cluster.plan
        fused = {"optimizer": FUSED[job.optimizer], "learning_rate": LR, "eps": EPS}
        if job.optimizer != "sgd":
            fused["initial_accumulator_value"] = job.initial_accumulator
        if self.cluster.backend != "numba":  # an option that only FBGEMM's kernels have
            fused |= {"gradient_clipping": True, "max_gradient": 1e9}
        sharders = sharding.default_sharders(fused, step_in_backward=not job.accumulates)
        if kind == "ours":
            planner = sharding.default_planner(Topology(self.size, device().type))
            plan = planner.collective_plan(model, sharders, dist.group.WORLD)
        elif kind == "torchrec's":
            plan = None
        else:
            own = model.sparse.items()
            plan = ShardingPlan({f"sparse.{n}": self.plan(n, c, sharders) for n, c in own})
        return DistributedModelParallel(model, device=device(), plan=plan, sharders=sharders)

    def plan(self, name, collection, sharders):
        places = {}
        for index, table in enumerate(self.job.tables):
            if collection_name(table) == name:
                by_rows = {"rows": True, "tables": False, "mixed": index % 2}[self.cluster.plan]
                rank = () if by_rows else ((index + 1) % self.size,)
                kind = row_wise if by_rows else table_wise
                places[table.name] = kind(*rank, compute_kernel="fused")
        sharder = next(own for own in sharders if own.module_type is type(collection))
        sizes = self.size, self.size
        return construct_module_sharding_plan(collection, places, sharder, *sizes, device().type)

    def share(self, items, seed):
        """This rank's part of a list. The parts are unequal, and can be empty."""
        draw = random.Random(seed)
        edges = [0, *sorted(draw.randint(0, len(items)) for _ in range(self.size - 1)), len(items)]
        return items[edges[self.rank] : edges[self.rank + 1]]

    def batch(self, seed):
        samples = samples_of(self.job, seed)
        keys = random.Random(seed + self.rank).sample(list(samples[0]), len(samples[0]))
        features = features_of(self.job, self.share(samples, seed), keys).to(device())
        return Batch(features, torch.tensor(self.size / len(samples)))

    def next_outputs(self):
        """A forward, and in training a backward."""
        if self.cluster.ranks and self.cluster.is_pipelined:
            if self.pipeline is None:
                idle = SimpleNamespace(zero_grad=lambda: None, step=lambda: None)
                pipeline = TrainPipelineSparseDist(self.model, idle, device())
                self.pipeline = pipeline, map(self.batch, [*self.upcoming, 0, 0, 0])
            self.upcoming.pop(0)
            return self.pipeline[0].progress(self.pipeline[1])
        loss, outputs = self.model(self.batch(self.upcoming.pop(0)))
        if self.model.training:
            loss.backward()
        return outputs

    def drop_pipeline(self):
        if self.pipeline is not None:
            self.pipeline[0].detach()
            self.pipeline = None

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)

    def rows(self):
        """For each table, the row of each id that has one on this rank."""
        rows = {}
        for table in self.managed:
            maps = self.sparse[table.name].managed_collision_collection.managed_collision_modules
            id_map = maps[table.name].id_map
            ids, own = id_map.items()
            own = own + id_map.rows.start
            rows[table.name] = dict(zip(ids.tolist(), own.tolist(), strict=True))
        return rows

    def look(self, closely):
        """The rows, the dense weight, and what each table says of this rank's part of the ids."""
        tables = {}
        for table in self.managed:
            ids = raw_ids(self.job, table, self.share(IDS, len(self.upcoming)))
            sparse, name = self.sparse[table.name], table.name
            vectors, found = sparse.read_vectors(name, ids)
            seen = tables[name] = SimpleNamespace(vectors=array_of(vectors), found=found.tolist())
            if closely:
                seen.scan = [tuple(map(array_of, chunk)) for chunk in sparse.scan_vectors(name)]
                seen.last_steps, seen.steps = (
                    sparse.usage(name, ids)[1].tolist(),
                    sparse.steps(name),
                )
        return self.rows(), tables, self.module.gain.item()

    def train(self, updates):
        seen = []
        for does_update in updates:
            before, outputs, rows = self.rows(), self.next_outputs(), self.rows()
            self.check_changes(before, rows)
            seen.append((outputs, rows))
            if does_update:
                self.update()
        return seen

    def check_changes(self, before, after):
        for name in after.keys() - self.frozen:
            changes, old, new = self.sparse[name].last_changes()[name], before[name], after[name]
            assert set(changes.admitted_ids.tolist()) == new.keys() - old.keys(), "last_changes"
            assert set(changes.evicted_ids.tolist()) == old.keys() - new.keys(), "last_changes"

    @torch.no_grad()
    def evaluate(self, count):
        self.model.eval()
        outputs = [self.next_outputs() for _ in range(count)]
        self.model.train()
        return outputs

    def freeze(self, name, frozen):
        (self.frozen.add if frozen else self.frozen.discard)(name)
        (self.sparse[name].freeze if frozen else self.sparse[name].unfreeze)(name)

    def write(self, name, seed, dim):
        ids = raw_ids(self.job, self.tables[name], self.share(everyones := ids_of(seed), seed))
        vectors = torch.tensor(self.share(numbers_of(seed, len(everyones), dim), seed))
        return self.sparse[name].write_vectors(name, ids, vectors.view(-1, dim)).tolist()

    def remove(self, name, seed):
        ids = raw_ids(self.job, self.tables[name], self.share(ids_of(seed), seed))
        return self.sparse[name].remove(name, ids).tolist()

    def expire(self, name, before):
        return self.sparse[name].expire(name, before=before)

    def adopt(self, seed):
        source = Model(collections_of(self.job, HASHED_ROWS), oracle.SOURCE_GAIN)
        dense, sparse = optimizers_of(self.job, source)
        dense.state[source.gain]["momentum_buffer"] = torch.tensor([oracle.SOURCE_VELOCITY])
        for table in self.job.tables:
            weight = weight_of(source.sparse[collection_name(table)], table)
            weight.data, states = (
                torch.tensor(own).float() for own in oracle.source_of(self.job, table, seed)
            )
            for index, name in enumerate(STATES[self.job.optimizer]):
                sparse.state[weight][name] = states[:, index].contiguous()
                sparse.state[weight]["step"] = torch.tensor(float(oracle.SOURCE_STEPS))
        batches = [self.batch(seed + index) for index in range(3)]
        row_of = (lambda _, ids: input_hash(ids) % HASHED_ROWS) if self.job.has_input_hash else None
        report = mc.adopt(source, self.model, batches, row_of=row_of)
        return {name: tuple(own) for name, own in report.items()}

    def resize(self, capacity):
        self.drop_pipeline()
        old, old_module, old_optimizers = self.model, self.module, self.optimizers
        self.build(capacity)
        mc.resize(old, self.model)
        self.module.gain.data.copy_(old_module.gain)
        self.optimizers[0].load_state_dict(old_optimizers[0].state_dict())
        for collection in old_module.sparse.values():
            collection.close()

    def save(self, folder, tag):
        checkpoint.save(self.places[folder], self.model, self.optimizers, extra=tag)

    def load(self, folder):
        self.drop_pipeline()
        return checkpoint.load(self.places[folder], self.model, self.optimizers)

    def export(self, dtype):
        """The version, or the refusal."""
        try:
            return serving.export(self.model, self.places["served"], dtype=dtype, delta=not dtype)
        except (ValueError, serving.SnapshotError) as error:
            return str(error)
