"""Has the ranks and the oracle make each call of a job, and compares them after it.

This process is also the job's server, so a snapshot stays open while trainers come and go.
"""

import copy
import itertools
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import redis

from benchmarks import waiting
from mc_modules import serving

from .model import by_feature, collection_name, features_of, initial_vectors, input_hash, raw_ids
from .oracle import SOURCE_GAIN, SOURCE_VELOCITY, Oracle
from .processes import Processes
from .programs import (
    IDS,
    OF_SERVERS,
    PLAIN_ROWS,
    Adopt,
    Restart,
    Save,
    ids_of,
    numbers_of,
    samples_of,
)

TOLERANCE = 1e-4
# Of the largest weight in a row, which an int8 row spans twice at most.
ROUNDING = {"float32": 0, "float16": 2**-11, "int8": 2 / 510}


def assert_close(actual, expected, what, more=0.0):
    assert np.shape(actual) == np.shape(expected), f"{what}: another shape"
    errors = np.abs(actual - np.asarray(expected))
    fits = errors <= TOLERANCE * (1 + np.abs(expected)) + more
    assert fits.all(), f"{what}: off by {errors.max():.2g}, first at {np.argwhere(~fits)[0]}"


def joined(lists):
    return [item for own in lists for item in own]


def rows_by_table(of_ranks):
    rows = {name: dict(joined(own[name].items() for own in of_ranks)) for name in of_ranks[0]}
    for name, own in rows.items():
        assert len(set(own.values())) == sum(len(r[name]) for r in of_ranks), "a row is shared"
    return rows


class Referee:
    """`trace` lists the rows each time that they change, and the checkpoint that each load gave."""

    def __init__(self, job, folder, redis_url):
        self.job, self.folder, self.trace, self.done = job, folder, [], 0
        self.places = {name: f"{folder}/{name}" for name in (0, 1, "served", "lmdb", "own")}
        self.places["redis"] = redis_url
        self.oracle = Oracle(job, {t.name: initial_vectors(job, t) for t in job.tables})
        self.capacity, self.processes, self.seen = job.capacity, None, None
        self.is_close = True  # whether a look also scans, and asks for usage, as it need not always
        self.tags = itertools.count()
        self.saved = {}  # for each folder, by tag, the oracles that it may hold
        self.published = {}  # by version, the oracle and the dtype
        self.deltas = set()  # of those versions
        self.snapshot = self.served = self.modules = None

    def run(self):
        try:
            self.empty("redis")
            self.start(self.job.cluster, self.job.calls)
            self.save(Save(0))
            self.compare()
            for self.done, call in enumerate(self.job.calls, 1):  # noqa: B020
                self.seen = None
                self.is_close = (
                    isinstance(call, Adopt) or (len(self.job.calls) - self.done) % 6 == 0
                )
                self.make(call)
                if not isinstance(call, OF_SERVERS):
                    self.compare()
        finally:
            if self.processes is not None:
                self.processes.kill()
            if self.snapshot is not None:
                self.snapshot.close()
        return self.trace

    def make(self, call, *ranks):
        getattr(self, type(call).__name__.lower())(call, *ranks)

    def start(self, cluster, calls):
        calls = [call.during if isinstance(call, Restart) else call for call in calls]
        upcoming = joined(getattr(call, "batches", ()) for call in calls)
        arguments = self.job, cluster, self.capacity, self.places, upcoming
        self.processes = Processes(self.folder, *arguments)
        self.processes.results()

    def note(self, rows):
        if [rows] != self.trace[-1:]:
            self.trace.append(rows)

    def look(self):
        self.seen = self.seen or self.processes("look", self.is_close)
        return self.seen

    def resident(self, name):
        return set(rows_by_table([rows for rows, _, _ in self.look()]).get(name, ()))

    def last_steps(self, name):
        steps = joined(tables[name].last_steps for _, tables, _ in self.look() if name in tables)
        return dict(zip(IDS, steps, strict=False))

    def compare(self):
        """Every id reads what the oracle says."""
        rows, tables, gains = zip(*self.look(), strict=True)
        self.note(rows := rows_by_table(rows))
        for name in rows:
            own = self.oracle.tables[name]
            seen = [of_rank[name] for of_rank in tables]
            own.keep(set(rows[name]))
            found, vectors = joined(s.found for s in seen), joined(s.vectors for s in seen)
            assert found == [id_ in own.entries for id_ in IDS], "read_vectors: other ids"
            assert_close(vectors, [own.read(id_).vector for id_ in IDS], "read_vectors")
            if self.is_close:
                assert {s.steps for s in seen} == {own.steps}, "steps: another number"
                wanted = {i: own.entries[i].last_step if i in own.entries else 0 for i in IDS}
                assert self.last_steps(name) == wanted, "usage: other steps"
                self.compare_scan(joined(s.scan for s in seen), own, "scan_vectors")
        assert_close(gains, [self.oracle.gain] * len(gains), "the dense weight")

    def compare_scan(self, chunks, own, what, more=0.0):
        ids = joined(ids.tolist() for ids, _ in chunks)
        assert sorted(ids) == sorted(own.entries), f"{what}: other ids"
        vectors = joined(np.asarray(vectors) for _, vectors in chunks)
        assert_close(vectors, [own.entries[id_].vector for id_ in ids], what, more)

    def compare_outputs(self, of_ranks, expected, what, more=0.0):
        for feature, wanted in expected.items():
            assert_close(np.concatenate([own[feature] for own in of_ranks]), wanted, what, more)

    def train(self, call, ranks=None):
        every = call.step_every if self.job.accumulates else 1
        updates = [index % every == every - 1 for index in range(len(call.batches))]
        if (results := (ranks or self.processes)("train", updates)) is None:
            return
        for seed, does_update, *seen in zip(call.batches, updates, *results, strict=True):
            samples, (outputs, rows) = samples_of(self.job, seed), zip(*seen, strict=True)
            self.note(rows := rows_by_table(rows))
            for name, own in self.oracle.tables.items():
                own.train_on(samples, set(rows.get(name, ())))
            self.compare_outputs(outputs, self.oracle.outputs(samples, learns=True), "training")
            if does_update:
                self.oracle.update()

    def evaluate(self, call):
        results = self.processes("evaluate", len(call.batches))
        for seed, *outputs in zip(call.batches, *results, strict=True):
            expected = self.oracle.outputs(samples_of(self.job, seed))
            self.compare_outputs(outputs, expected, "evaluation")

    def freeze(self, call):
        self.processes("freeze", call.table, call.frozen)
        own = self.oracle.tables[call.table]
        own.is_frozen = call.frozen
        if call.frozen:
            own.drop_gradients()

    def write(self, call, ranks=None):
        own, ids = self.oracle.tables[call.table], ids_of(call.seed)
        if results := (ranks or self.processes)("write", call.table, call.seed, own.table.dim):
            vectors = dict(zip(ids, numbers_of(call.seed, len(ids), own.table.dim), strict=True))
            written = own.write(vectors, self.resident(call.table))
            assert joined(results) == [id_ in written for id_ in ids], "write_vectors: other ids"

    def remove(self, call, ranks=None):
        if results := (ranks or self.processes)("remove", call.table, call.seed):
            removed = self.oracle.tables[call.table].remove(ids := ids_of(call.seed))
            assert joined(results) == [id_ in removed for id_ in ids], "remove: other ids"

    def expire(self, call):
        own = self.oracle.tables[call.table]
        before = max(own.steps + 1 - call.age, 0)
        counts = self.processes("expire", call.table, before)
        assert set(counts) == {len(own.expire(before))}, "expire: another number"

    def update(self):
        self.processes("update")
        self.oracle.update()

    def adopt(self, call):
        self.update()
        reports = self.processes("adopt", call.seed)
        samples = joined(samples_of(self.job, call.seed + index) for index in range(3))
        for name, own in self.oracle.tables.items():
            ids = {id_ for s in samples for feature in own.table.features for id_, _ in s[feature]}
            own.adopt(ids, call.seed, self.resident(name), self.last_steps(name))
            wanted = len(ids & own.entries.keys()), len(ids - own.entries.keys())
            assert {report.get(name, wanted) for report in reports} == {wanted}, "adopt: its report"
        self.oracle.gain, self.oracle.velocity = SOURCE_GAIN, SOURCE_VELOCITY

    def settle(self, is_load=False):
        for name, own in self.oracle.tables.items():
            room, earlier = list(own.room), own.resident
            own.resize(self.capacity)
            own.settle(self.resident(name))
            if is_load and room == list(own.room):
                assert earlier <= own.resident, "load: an id lost its row in a table of its size"

    def resize(self, call):
        self.update()
        if call.capacity.store != self.capacity.store:  # whose earlier rows it would refuse to lose
            self.empty(call.capacity.store)
        self.processes("resize", call.capacity)
        self.capacity = call.capacity
        self.thaw()
        self.settle()

    def empty(self, store):
        if store == "lmdb":
            shutil.rmtree(self.places[store], ignore_errors=True)
        elif store == "own":
            for ending in ("", "-journal"):
                Path(self.places[store] + ending).unlink(missing_ok=True)
        elif store == "redis":
            with redis.Redis.from_url(self.places[store], socket_timeout=waiting.SECONDS) as client:
                client.flushdb()

    def thaw(self):
        for own in self.oracle.tables.values():
            own.is_frozen = False

    def save(self, call, ranks=None):
        folder = 0 if ranks and call.folder not in self.saved else call.folder
        earlier = self.saved[folder] if ranks else {}
        (ranks or self.processes)("save", folder, tag := next(self.tags))
        self.saved[folder] = earlier | {tag: copy.deepcopy(self.oracle)}

    def load(self, call, ranks=None):
        folder = call.folder if call.folder in self.saved else 0
        if (tags := (ranks or self.processes)("load", folder)) is None:
            return
        assert len(set(tags)) == 1 and tags[0] in self.saved[folder], "load: another checkpoint"
        self.trace.append(tags[0])
        self.saved[folder] = {tags[0]: self.saved[folder][tags[0]]}
        live, self.oracle = self.oracle, copy.deepcopy(self.saved[folder][tags[0]])
        self.oracle.drop_gradients()
        for name, own in self.oracle.tables.items():
            own.is_frozen = live.tables[name].is_frozen
        self.settle(is_load=True)

    def restart(self, call):
        if call.during is not None:
            self.make(call.during, self.processes.interrupted(call.fuse))
        self.processes.kill()
        self.capacity = call.capacity or self.capacity
        self.start(call.cluster, self.job.calls[self.done :])
        self.thaw()
        self.load(call)

    def export(self, call, ranks=None):
        latest = max(self.published, default=0)
        served, dtype = self.published.get(latest, (None, "float32"))
        results = (ranks or self.processes)("export", call.dtype)
        tables = self.oracle.tables
        empties = served and any(
            own.table.is_managed and own.entries and not tables[name].steps
            for name, own in served.tables.items()
        )
        version = 0
        with suppress(serving.SnapshotError), self.open_snapshot() as snapshot:
            version = snapshot.version
        if empties:
            assert version == latest, "export: an untrained table replaced a served one"
            assert all("trained" in result for result in results or ()), f"export: {results}"
        elif results is not None or version != latest:
            assert version == latest + 1 and set(results or ()) <= {version}, f"export: {results}"
            self.published[version] = copy.deepcopy(self.oracle), call.dtype or dtype
            self.deltas.update([version] * (call.dtype is None))

    def open_snapshot(self):
        hashed = [t.name for t in self.job.tables if t.is_managed and self.job.has_input_hash]
        functions = dict.fromkeys(hashed, input_hash)
        return serving.load(self.places["served"], input_hash_funcs=functions)

    def compact(self, call):
        if latest := max(self.published, default=0):
            self.published[serving.compact(self.places["served"])] = self.published[latest]

    def refresh(self, call):
        if not (latest := max(self.published, default=0)):
            return
        if self.snapshot is None:
            self.snapshot = self.open_snapshot()
            self.modules = self.served_modules()
        else:
            assert self.snapshot.refresh() == (latest != self.served), "refresh: its answer"
            if all(version in self.deltas for version in range(self.served + 1, latest + 1)):
                self.compare_changes(*(self.published[own][0] for own in (self.served, latest)))
        self.served = latest

    def served_modules(self, frozen=False):
        """One for each collection, which any of its tables names."""
        names = {collection_name(table): table.name for table in self.job.tables}
        return [self.snapshot.module(name, frozen=frozen) for name in names.values()]

    def compare_changes(self, earlier, later):
        for name, own in later.tables.items():
            written, removed = (set(i.tolist()) for i in self.snapshot.changes(name, self.served))
            old, new = earlier.tables[name].entries, own.entries
            moved = {
                i for i in new if i not in old or abs(new[i].vector - old[i].vector).max() > 0.1
            }
            assert moved <= written <= new.keys(), "changes: other written ids"
            assert old.keys() - new.keys() <= removed and not removed & new.keys(), (
                "changes: other removed ids"
            )

    def serve(self, call):
        if self.snapshot is None:
            return
        oracle, dtype = self.published[self.served]
        entries = joined([*own.entries.values(), *own.fallback] for own in oracle.tables.values())
        more = ROUNDING[dtype] * max(np.abs(entry.vector).max() for entry in entries)
        for name, own in oracle.tables.items():
            ids = IDS if own.table.is_managed else list(range(PLAIN_ROWS))
            vectors, found = self.snapshot[name].lookup(raw_ids(self.job, own.table, ids))
            assert found.tolist() == [id_ in own.entries for id_ in ids], "lookup: other ids"
            assert_close(vectors.numpy(), [own.read(id_).vector for id_ in ids], "lookup", more)
            self.compare_scan(list(self.snapshot[name].scan_vectors()), own, "a served scan", more)
        assert_close(self.snapshot.extra["gain"].numpy(), [oracle.gain], "the served dense weight")
        samples = samples_of(self.job, call.seed)
        features = features_of(self.job, samples, samples[0])
        heaviest = max(sum(w for _, w in bag) for sample in samples for bag in sample.values())
        for modules in (self.modules, self.served_modules(frozen=True)):
            outputs = by_feature(module(features) for module in modules)
            self.compare_outputs([outputs], oracle.outputs(samples), "a module", more * heaviest)
