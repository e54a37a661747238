"""What a job's tables must hold: a dict from id to vector and optimizer state, in NumPy's float64.

It imports nothing of the library. Which ids get rows is the library's choice, so the oracle is told
that, and refuses any choice that the manual does not allow. It is also given the vector that each
id starts with, and works out all later values itself.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from .programs import BETAS, EPS, HASHED_ROWS, LR, MOMENTUM, PLAIN_ROWS, numbers_of

TIME_TO_LIVE, SIGHTINGS = 4, 2
CANDIDATE_ROWS = 64  # that an id may take
SOURCE_STEPS, SOURCE_GAIN, SOURCE_VELOCITY = 5, 1.25, 0.125  # of the model that is adopted


@dataclass
class Entry:
    vector: np.ndarray
    state: np.ndarray  # Adagrad's sum, or Adam's two moments
    last_step: int = 0
    gradient: np.ndarray | None = None


def partition_of(id_, partitions):
    """By the hash of the stored formats, which is SplitMix64's."""
    h = (id_ + 0x9E3779B97F4A7C15) % 2**64
    h = (h ^ h >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    h = (h ^ h >> 27) * 0x94D049BB133111EB % 2**64
    return ((h ^ h >> 31) >> 32) * partitions >> 32


def state_shape(optimizer, dim):
    return {"sgd": (0, dim), "adagrad": (1, dim), "rowwise": (1, 1), "adam": (2, dim)}[optimizer]


def source_of(job, table, seed):
    """The weights and the optimizer's states of a table in the hashed model."""
    rows = HASHED_ROWS if table.is_managed else PLAIN_ROWS
    count, width = state_shape(job.optimizer, table.dim)
    states = np.array(numbers_of((seed, table.name, "state"), rows, count * width, low=0.1))
    weights = np.array(numbers_of((seed, table.name), rows, table.dim))
    return weights, states.reshape(rows, count, width)


def target_of(feature, dim):
    return 0.1 * (ord(feature[0]) % 4 - int(feature[1])) + 0.05 * np.arange(dim)


class Vectors:
    """One table. `initial` has the vector that each id starts with."""

    def __init__(self, job, table, initial):
        self.job, self.table, self.initial = job, table, initial
        self.entries = {} if table.is_managed else {i: self.new(v) for i, v in initial.items()}
        self.resident = set(self.entries)  # the ids that have a row. The others are stored.
        self.fallback = [self.new(np.zeros(table.dim))]
        self.sightings, self.written = Counter(), set()
        self.steps = self.updates = 0
        self.is_frozen = self.has_gradient = False
        self.resize(job.capacity)

    def new(self, vector):
        start = 0.0 if self.job.optimizer == "adam" else self.job.initial_accumulator
        shape = state_shape(self.job.optimizer, self.table.dim)
        return Entry(np.array(vector, float), np.full(shape, start))

    def resize(self, capacity):
        count = capacity.partitions
        self.has_store = capacity.store is not None and self.table.has_store
        self.room = np.diff([capacity.rows * p // count for p in range(count + 1)]) - 1
        if len(old := self.fallback) != count:
            vector, state = np.mean([e.vector for e in old], 0), np.mean([e.state for e in old], 0)
            self.fallback = [Entry(vector.copy(), state.copy()) for _ in range(count)]

    def partition(self, id_):
        return partition_of(id_, len(self.room))

    def read(self, id_):
        return self.entries.get(id_) or self.fallback[self.partition(id_)]

    def is_crowded(self, id_, others, share=0.7):
        """Whether `others` fill its partition: all of a small one, or this `share` of any other."""
        room = self.room[own := self.partition(id_)]
        needed = room if room <= CANDIDATE_ROWS else share * room
        return sum(self.partition(other) == own for other in others) >= needed

    def is_oldest(self, id_, others):
        own, step = self.partition(id_), self.entries[id_].last_step
        steps = [self.entries[i].last_step for i in others if self.partition(i) == own]
        return self.room[own] > CANDIDATE_ROWS or step <= min(steps, default=step)

    def held(self):
        recent = self.steps - self.table.hold_steps
        entries = {id_: self.entries[id_] for id_ in self.resident}
        return {i for i, e in entries.items() if e.last_step > recent or e.gradient is not None}

    def take_step(self, used, applicants, resident, entitled):
        """The rows go to the `resident` ids. The `entitled` ones must get any that is free."""
        self.steps += 1
        for id_ in used & self.entries.keys():
            self.entries[id_].last_step = self.steps
        admitted, evicted = resident - self.resident, self.resident - resident
        assert admitted <= applicants, "ids were admitted that did not ask for a row"
        assert not evicted & (self.held() | self.written), "a row in use was evicted"
        assert len(evicted) <= len(admitted), "an id was evicted for nobody"
        life = {"none": np.inf, "ttl": TIME_TO_LIVE}.get(self.table.eviction, 0)
        for id_ in evicted:
            assert self.is_crowded(id_, resident), "an id was evicted beside a free row"
            assert self.steps - self.entries[id_].last_step >= life, "an id was evicted too early"
            if self.table.eviction in ("lru", "ttl"):
                assert self.is_oldest(id_, self.resident & resident), "an older id was spared"
            if not self.has_store:
                del self.entries[id_]
        for id_ in admitted:
            self.entries.setdefault(id_, self.new(self.initial[id_])).last_step = self.steps
        self.resident = resident
        for id_ in entitled - resident:
            assert self.is_crowded(id_, resident), "an id was turned away from a free row"

    def train_on(self, samples, resident):
        if self.is_frozen or not self.table.is_managed:
            return self.keep(resident)
        features = self.table.features
        used = [[id_ for sample in samples for id_, _ in sample[f]] for f in features]
        applicants = used[0] if self.table.has_read_only else [i for own in used for i in own]
        self.sightings.update(applicants)
        admission, self.written = self.table.admission, set()
        entitled = set() if admission == "chance" else set(applicants)
        if admission == "sightings":  # the library may forget those of earlier steps
            entitled = {id_ for id_, count in Counter(applicants).items() if count >= SIGHTINGS}
            applicants = [id_ for id_ in applicants if self.sightings[id_] >= SIGHTINGS]
        self.take_step(set().union(*used), set(applicants), resident, entitled)
        if admission == "always" or (admission == "auto" and self.has_store):
            self.check_overflows(set(applicants) - resident)

    def check_overflows(self, refused):
        """A gradient that waits holds all rows that were used since, and not only its own."""
        if self.table.eviction not in ("none", "ttl") and not self.has_gradient:
            held = self.held()
            assert all(self.is_crowded(id_, held, 0.3) for id_ in refused), "a needless overflow"

    def keep(self, resident):
        assert not self.table.is_managed or resident == self.resident, "rows changed hands"

    def write(self, vectors, resident):
        """Returns the ids that were written."""
        applicants = set() if self.has_store else set(vectors)
        self.take_step(set(vectors), applicants, resident, applicants)
        written = {id_ for id_ in vectors if self.has_store or id_ in resident}
        for id_ in written:
            entry = self.entries.setdefault(id_, self.new(vectors[id_]))
            entry.vector, entry.last_step = np.array(vectors[id_]), self.steps
            self.sightings[id_] += SIGHTINGS
        self.sightings.update(vectors.keys())
        self.written |= written
        return written

    def remove(self, ids):
        """Returns the ids that were there."""
        self.resident = self.resident - set(ids)
        return {id_ for id_ in ids if self.entries.pop(id_, None)}

    def expire(self, before):
        return self.remove([id_ for id_, e in self.entries.items() if e.last_step < before])

    def settle(self, resident):
        """After a load or the like, the rows have gone to the `resident` ids."""
        self.written = set()
        if not self.table.is_managed:
            return
        assert resident <= self.entries.keys(), "an id has come from nowhere"
        for id_ in self.entries.keys() - resident:
            if id_ in self.resident or not self.has_store:
                assert self.is_crowded(id_, resident), "an id was left out beside a free row"
            if not self.has_store:
                del self.entries[id_]
        self.resident = resident

    def adopt(self, ids, seed, resident, last_steps):
        weights, states = source_of(self.job, self.table, seed)
        self.updates = max(self.updates, SOURCE_STEPS)
        if self.table.is_managed:
            assert self.resident <= resident, "an id lost its row to an adopted one"
            self.steps = self.steps or self.table.hold_steps
        for id_ in ids if self.table.is_managed else range(PLAIN_ROWS):
            row, earlier = id_ % len(weights), self.entries.get(id_)
            last_step = last_steps.get(id_, 0)
            assert (earlier.last_step if earlier else 0) <= last_step <= self.steps, "an id aged"
            self.entries[id_] = Entry(weights[row].copy(), states[row].copy(), last_step)
            self.sightings[id_] += SIGHTINGS
        self.settle(resident)

    def pooled(self, bags):
        """A feature's output, and for each of its lines the (id, factor) that add up to it."""
        if self.table.pooling == "sequence":
            lines = [[entry] for bag in bags for entry in bag]
        elif self.table.pooling == "mean":
            lines = [[(id_, 1 / len(bag)) for id_, _ in bag] for bag in bags]
        else:
            lines = bags
        zero = np.zeros(self.table.dim)
        sums = [sum((factor * self.read(i).vector for i, factor in line), zero) for line in lines]
        return np.reshape(sums, (-1, self.table.dim)), lines

    def add_gradients(self, lines, gradients):
        if self.is_frozen:
            return
        self.has_gradient = True
        for line, gradient in zip(lines, gradients, strict=True):
            for id_, factor in line:
                if id_ in self.resident or id_ not in self.entries:
                    entry = self.read(id_)
                    earlier = 0 if entry.gradient is None else entry.gradient
                    entry.gradient = earlier + factor * gradient

    def drop_gradients(self):
        self.has_gradient = False
        for entry in (*self.entries.values(), *self.fallback):
            entry.gradient = None

    def update(self):
        if self.has_gradient:
            self.updates += 1
            for entry in (*map(self.entries.get, self.resident), *self.fallback):
                gradient = np.zeros(self.table.dim) if entry.gradient is None else entry.gradient
                entry.vector = entry.vector - LR * self.direction(entry.state, gradient)
        self.drop_gradients()

    def direction(self, state, gradient):
        if self.job.optimizer == "sgd":
            return gradient
        if self.job.optimizer == "adam":
            betas = np.array(BETAS)[:, None]
            state[:] = betas * state + (1 - betas) * [gradient, gradient**2]
            mean, square = state / (1 - betas**self.updates)
            return mean / (np.sqrt(square) + EPS)
        state += np.mean(gradient**2) if self.job.optimizer == "rowwise" else gradient**2
        return gradient / (np.sqrt(state[0]) + EPS)


class Oracle:
    """The whole model: its tables, and one dense weight that SGD trains with momentum."""

    def __init__(self, job, initial):
        self.tables = {table.name: Vectors(job, table, initial[table.name]) for table in job.tables}
        self.gain, self.velocity, self.gradient = 1.0, 0.0, None

    def outputs(self, samples, learns=False):
        """The loss is half the squared error of `gain * output`, as a mean over the samples."""
        outputs = {}
        for own in self.tables.values():
            for feature in own.table.features:
                outputs[feature], lines = own.pooled([sample[feature] for sample in samples])
                if learns:
                    errors = self.gain * outputs[feature] - target_of(feature, own.table.dim)
                    errors /= len(samples)
                    own.add_gradients(lines, errors * self.gain)
                    self.gradient = (self.gradient or 0) + (errors * outputs[feature]).sum()
        return outputs

    def update(self):
        for own in self.tables.values():
            own.update()
        if self.gradient is not None:
            self.velocity = MOMENTUM * self.velocity + self.gradient
            self.gain, self.gradient = self.gain - LR * self.velocity, None

    def drop_gradients(self):
        self.gradient = None
        for own in self.tables.values():
            own.drop_gradients()
