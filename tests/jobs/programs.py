"""A job as plain data: what a seed draws, how it is printed and read back, and its simpler forms.

Any call is legal after any other, so that a job stays a job whichever calls are taken out of it.
"""

import random
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace

LR, EPS, MOMENTUM, BETAS, INITIAL_RANGE = 0.05, 0.02, 0.5, (0.9, 0.99), 0.5
PLAIN_ROWS, HASHED_ROWS = 20, 13  # of a table that is not managed, and of one that is adopted
_ids = random.Random(0)
IDS = [0, -1, -(2**63), 2**63 - 1, *(_ids.randrange(-(2**63), 2**63) for _ in range(136))]


class Data:
    """Its `repr` is code that leaves the defaults out."""

    def __init_subclass__(cls):
        dataclass(cls, frozen=True, repr=False)

    def __repr__(self):
        given = [(f.name, v) for f in fields(self) if (v := getattr(self, f.name)) != f.default]
        return f"{type(self).__name__}({', '.join(f'{name}={v!r}' for name, v in given)})"


class Table(Data):
    name: str
    pooling: str = "sum"  # or "mean", or "sequence" in a collection of its own
    dim: int = 4
    num_features: int = 1
    is_managed: bool = True
    has_store: bool = True  # if the job has one
    has_read_only: bool = False  # its second feature
    admission: str = "auto"
    eviction: str = "frequency"
    hold_steps: int = 2

    @property
    def features(self):
        return [f"{self.name}{index}" for index in range(self.num_features)]


class Capacity(Data):
    """What the managed tables have room in."""

    rows: int = 24
    partitions: int = 2
    store: str | None = None


class Cluster(Data):
    """All that must change no result."""

    ranks: int = 0  # 0 is one process, and no sharding
    plan: str = "rows"
    backend: str = "numba"  # or "triton", FBGEMM's kernels for the rows, or a pretended GPU
    is_pipelined: bool = False
    is_built_on_meta: bool = False
    writes_at_once: bool = False  # to a store, which otherwise waits longer than most calls take


class Train(Data):
    batches: tuple  # their seeds
    step_every: int = 1  # if the job accumulates. The gradients of the batches left over wait.


class Evaluate(Data):
    batches: tuple


class Freeze(Data):
    table: str
    frozen: bool = True


class Write(Data):
    table: str
    seed: int


class Remove(Data):
    table: str
    seed: int


class Expire(Data):
    table: str
    age: int


class Adopt(Data):
    seed: int


class Resize(Data):
    capacity: Capacity = Capacity()


class Save(Data):
    folder: int = 0


class Load(Data):
    """From folder 0, which a job saves to before its first call, if the other has nothing."""

    folder: int = 0


class Export(Data):
    dtype: str | None = "float32"  # None is a delta


class Restart(Data):
    """SIGKILL every rank, start anew, and load."""

    folder: int = 0
    cluster: Cluster = Cluster()
    capacity: Capacity | None = None
    during: Data | None = None  # a call that the kill interrupts,
    fuse: int = 0  # once a rank has made this many function calls


class Compact(Data):
    pass


class Refresh(Data):
    pass


class Serve(Data):
    seed: int


OF_SERVERS = Compact, Refresh, Serve


class Job(Data):
    tables: tuple
    calls: tuple
    optimizer: str = "sgd"
    initial_accumulator: float = 0.0
    accumulates: bool = False
    is_weighted: bool = False
    has_input_hash: bool = False  # and is built from the classes that TorchRec has too
    seed: int = 0
    capacity: Capacity = Capacity()
    cluster: Cluster = Cluster()
    twin: int | None = None  # the seed of other clusters, which must give the same rows

    def __str__(self):
        calls = "".join(f"\n    {call!r}," for call in self.calls)
        return repr(replace(self, calls=...)).replace("Ellipsis", f"({calls}\n)")


def parse(text):
    return eval(text, {kind.__name__: kind for kind in Data.__subclasses__()})


def samples_of(job, seed):
    """A global batch. Each sample is a dict from a feature to its bag of (id, weight)."""
    draw = random.Random(seed)
    shift, skew, longest = draw.choice([0, 0, 30, 70]), draw.choice([1, 3]), draw.choice([1, 2, 5])

    def entry(table):
        place = (shift + int(draw.random() ** skew * len(IDS))) % len(IDS)
        weight = draw.randrange(1, 7) / 4 if job.is_weighted and table.pooling == "sum" else 1.0
        return IDS[place] if table.is_managed else place % PLAIN_ROWS, weight

    def bags(table):
        return {f: [entry(table) for _ in range(draw.randint(0, longest))] for f in table.features}

    return [
        {feature: bag for table in job.tables for feature, bag in bags(table).items()}
        for _ in range(draw.choice([1, 2, 4, 6, 9]))
    ]


def ids_of(seed):
    """Distinct ids for a call by id."""
    draw = random.Random(seed)
    return draw.sample(IDS[: draw.choice([40, len(IDS)])], draw.choice([0, 1, 5, 12, 30]))


def numbers_of(seed, rows, columns, low=-1.0):
    draw = random.Random(str(seed))
    return [[draw.uniform(low, 1.0) for _ in range(columns)] for _ in range(rows)]


def draw_job(seed):
    draw = random.Random(seed)
    backends, length = ["numba"] * 6 + ["fbgemm"] * 3 + ["pretended"], 24
    if seed % 50 == 49:  # in Triton's interpreter, which is slow
        backends, length = ["triton"], 6
    is_weighted = draw.random() < 0.25
    tables = [
        _draw_table(draw, name, is_weighted) for name in "abc"[: draw.choice([1, 1, 2, 2, 3])]
    ]
    if draw.random() < 0.2:
        tables.append(Table("p", tables[0].pooling, is_managed=False))
    optimizer = draw.choice(["sgd", "adagrad", "adagrad", "rowwise", "rowwise", "rowwise", "adam"])
    job = Job(
        tuple(tables),
        (),
        optimizer,
        initial_accumulator=draw.choice([0.0, 0.1]),
        accumulates=draw.random() < 0.4,
        is_weighted=is_weighted,
        has_input_hash=draw.random() < 0.25,
        seed=draw.randrange(3),
        capacity=_draw_capacity(draw),
        cluster=_draw_cluster(draw, optimizer, backends),
        twin=draw.randrange(1000),
    )
    calls = [Adopt(draw.randrange(1000))] * (draw.random() < 0.2)
    while len(calls) < length:
        calls += _draw_calls(draw, job, backends)
    return replace(job, calls=tuple(calls))


def twin_of(job):
    """The job on other clusters, and without the calls that are to change nothing."""
    draw = random.Random(job.twin)

    def other(cluster):
        drawn = _draw_cluster(draw, job.optimizer, ["numba", "fbgemm"])
        return drawn if drawn.ranks != cluster.ranks or job.optimizer == "adam" else other(cluster)

    calls = [
        replace(call, cluster=other(call.cluster)) if isinstance(call, Restart) else call
        for call in job.calls
        if not isinstance(call, (Export, Evaluate, *OF_SERVERS))
    ]
    return replace(job, cluster=other(job.cluster), calls=tuple(calls), twin=None)


def _draw_table(draw, name, is_weighted):
    pooling = draw.choice(["sum", "sum" if is_weighted else "mean", "sequence"])
    dim = 4 if pooling == "sequence" else draw.choice([4, 8])
    return Table(
        name,
        pooling,
        dim,
        num_features=(num_features := draw.randint(1, 2)),
        has_store=draw.random() < 0.85,
        has_read_only=num_features > 1 and draw.random() < 0.3,
        admission=draw.choice(["auto", "auto", "always", "contested", "sightings", "chance"]),
        eviction=draw.choice(["frequency", "frequency", "lru", "lfu", "ttl", "none"]),
        hold_steps=draw.choice([1, 2, 2, 3]),
    )


def _draw_capacity(draw):
    rows, partitions = draw.choice([8, 18, 24, 41, 64, 100, 700]), draw.randint(1, 4)
    return Capacity(rows, partitions, draw.choice([None, None, "memory", "lmdb", "redis", "own"]))


def _draw_cluster(draw, optimizer, backends):
    """FBGEMM has no Adam on a CPU, so that is never sharded."""
    if optimizer == "adam":
        return Cluster(backend="triton" if "triton" in backends else "numba")
    ranks = draw.choice([0, 1, 1, 2, 2, 3])
    plan = draw.choice(["rows", "rows", "tables", "mixed", "ours", "torchrec's"])
    return Cluster(ranks, plan, draw.choice(backends), *(draw.random() < 0.5 for _ in range(3)))


def _draw_calls(draw, job, backends):
    table = draw.choice([table.name for table in job.tables if table.is_managed])
    seed, folder = draw.randrange(1000), draw.randrange(2)
    train = Train(tuple(draw.sample(range(1000), draw.randint(1, 4))), draw.randint(1, 3))
    write, remove, expire = Write(table, seed), Remove(table, seed), Expire(table, seed % 8)
    export = Export(draw.choice([None, None, None, "float32", "float16", "int8"]))
    cluster = _draw_cluster(draw, job.optimizer, backends)
    capacity = _draw_capacity(draw) if draw.random() < 0.6 else None
    doomed = draw.choice([train, write, remove, Load(folder), *[Save(folder), export] * 2])
    # A save or a load makes some 25,000 function calls, and the other calls far fewer.
    fuse = draw.randrange(35_000 if isinstance(doomed, Save | Load) else 2 ** draw.randint(8, 14))
    choices = [
        (24, [train]),
        (3, [Evaluate((seed,))]),
        (2, [Freeze(table)]),
        (4, [Freeze(table, False)]),
        (5, [write]),
        (4, [remove]),
        (1, [remove, write]),
        (3, [expire]),
        (2, [Adopt(seed)]),
        (1, [Resize(_draw_capacity(draw))]),
        (5, [Save(folder)]),
        (2, [Load(folder)]),
        (1, [Restart(folder, cluster, capacity, doomed, fuse)]),
        (1.5, [Save(folder), Restart(folder, cluster, capacity)]),
        (3, [export]),
        (3, [export, Refresh(), Serve(seed)]),
        (1, [Compact()]),
        (1, [Refresh()]),
        (2, [Serve(seed)]),
    ]
    weights, calls = zip(*choices, strict=True)
    return draw.choices(calls, weights)[0]


def simpler(value):
    """Each value that is one move simpler, the boldest moves first."""
    if isinstance(value, tuple):
        size = len(value) // 2
        while size:
            yield from (value[:at] + value[at + size :] for at in range(0, len(value), size))
            size //= 2
        for at, item in enumerate(value):
            yield from ((*value[:at], other, *value[at + 1 :]) for other in simpler(item))
    elif is_dataclass(value):
        for field in sorted(fields(value), key=lambda field: field.name != "calls"):
            own = getattr(value, field.name)
            if field.default not in (MISSING, own):
                yield replace(value, **{field.name: field.default})
            yield from (replace(value, **{field.name: other}) for other in simpler(own))
