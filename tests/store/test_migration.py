"""A store of format version 1 is read as it is, and migrated by the first module that writes."""

import struct
from itertools import count

import pytest
import torch

from mc_modules.store import LmdbStore, RedisStore, StoreError
from mc_modules.store.describe import describe

from ..models import Case, Spec, Trainer
from .support import ONE, DictStore, at_step, block, step, with_store
from .test_format import header, header_2, migrated

IDS = torch.arange(1000, 1300)
OLD = header(4, "float32", sum=4) | {
    struct.pack(">q", id_): struct.pack("<q8f", id_ % 7, *[id_] * 8) for id_ in IDS.tolist()
}
NEW = header_2("a", 4, "float32", 3, sum=4) | migrated(OLD)


def trainer_on(store, case=ONE):
    return at_step(Trainer(with_store(case, store)), 6)


def assert_reads_all(sparse):
    vectors, found = sparse.read_vectors("a", IDS)
    assert found.all() and vectors.eq(IDS[:, None]).all()


@pytest.fixture
def old(location):
    """A built-in store as the first release left it."""
    if "://" in location:
        import redis

        with redis.Redis.from_url(location) as client:
            client.hset("mc-modules:a", mapping=OLD)
        return RedisStore(location)
    LmdbStore(location).write("a", OLD)
    return LmdbStore(location)


def test_reading_changes_nothing_and_the_first_step_migrates(old):
    trainer = trainer_on(old)
    assert_reads_all(trainer.sparse)
    trainer.sparse.state_dict()
    assert dict(old.scan("a")) == OLD
    step(trainer, block(0))
    assert dict(old.scan("a")).items() >= NEW.items()
    described = describe(str(old), verify=True)
    assert described["format_version"] == 3 and described["tables"]["a"]["occupancy"] == len(IDS)


def test_a_model_that_is_older_than_the_rows_is_refused(old):
    for number, cause in ((0, "this one is new"), (5, "it is at step 6, not 5")):
        with pytest.raises(StoreError, match=cause):
            step(at_step(Trainer(with_store(ONE, old)), number), block(0))
    assert dict(old.scan("a")) == OLD


class Dying(DictStore):
    """Stops for good once it has set so many keys, also in the middle of a write."""

    def __init__(self, keys_left):
        super().__init__()
        self.keys_left = keys_left

    def write(self, table, values):
        for key, value in values.items():
            if not self.keys_left:
                raise OSError("killed")
            self.keys_left -= 1
            self.tables[table][key] = value


def test_a_migration_that_is_killed_anywhere_leaves_a_whole_store_and_is_finished_later(
    monkeypatch,
):
    monkeypatch.setattr("mc_modules.tables.ownership.HEARTBEAT_SECONDS", 0)  # each holder is dead
    for keys in count():
        if 6 < keys < len(IDS) and keys % 100:
            continue
        dying, store = Dying(keys), DictStore()
        dying.tables["a"] = store.tables["a"] = dict(OLD)
        try:
            step(trainer_on(dying), block(0))
            break
        except StoreError:
            trainer = trainer_on(store)
        assert_reads_all(trainer.sparse)
        step(trainer, block(0))
        assert store.tables["a"].items() >= NEW.items()
    assert keys > len(IDS)


def migrate_while_writing(store):
    """Each rank overwrites some ids as soon as it has migrated its own."""
    case = Case((Spec("a", ("x",), partitions=6),), sequence=True, optimizer="adagrad")
    sparse = trainer_on(store, case).sparse
    sparse.write_vectors("a", IDS[::2], torch.zeros(len(IDS) // 2, 4))
    sparse.flush()
    vectors, found = sparse.read_vectors("a", IDS)
    assert found.all() and vectors[::2].eq(0).all() and vectors[1::2].eq(IDS[1::2, None]).all()
    sparse.close()


def test_ranks_migrate_at_once_and_the_last_ends_it(ranks, old):
    ranks(3, migrate_while_writing, old)
    assert old.read("a", [b"format"]) == [NEW[b"format"]]
    assert "rows_without_checksum" not in describe(str(old), verify=True)["tables"]["a"]


def test_a_redis_user_who_may_not_delete_migrates_too(start_redis):
    server = start_redis()
    server.command("HSET", "mc-modules:a", *(word for item in OLD.items() for word in item))
    rights = ["on", ">word", "~mc-modules:*", "+hmget", "+hset", "+hscan"]
    server.command("ACL", "SETUSER", "trainer", *rights)
    store = RedisStore(server.url.replace("//", "//trainer:word@"))
    trainer = trainer_on(store)
    step(trainer, block(0))
    assert_reads_all(trainer.sparse)
    items = list(store.scan("a"))
    assert len(items) == len(dict(items)) and dict(items).items() >= NEW.items()
