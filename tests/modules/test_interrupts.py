"""A step is whole wherever a signal's handler runs in it, and handlers are left alone."""

import signal
import sys
from contextlib import suppress
from itertools import count
from unittest import mock

import pytest
import torch

from mc_modules.store import MemoryStore

from ..models import Case, Spec, Trainer, ids_only
from ..store.support import DictStore

TABLES = (Spec("a", ("x",), rows=14, partitions=1), Spec("b", ("y",), rows=14, partitions=1))
EARLY, LATE = torch.arange(16), torch.arange(100, 102)


def trained(store):
    """The next step evicts, and brings back ids that have been evicted."""
    trainer = Trainer(
        Case(TABLES, optimizer="adagrad", options={"store": store, "eviction": "lru"})
    )
    for ids in EARLY.split(4):
        trainer.optimizer.zero_grad()
        trainer.sparse(ids_only(x=ids, y=ids)).values().square().sum().backward()
        trainer.optimizer.step()
    return trainer


def interrupted(call, handler, at):
    """Run `handler` before the `at`-th line that `call` runs of the tables' or the map's code."""
    lines, fired = count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(
            ("table.py", "table_set.py", "stack.py", "paging.py", "weights.py", "remap.py")
        ):
            return None
        if event == "line" and next(lines) == at:
            fired.append(True)
            handler()
        return trace

    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
    return bool(fired)


def stop():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("store", "kind"),
    [
        (lambda: None, "raises"),
        (lambda: None, "saves"),
        (DictStore, "raises"),
        (MemoryStore, "saves"),
    ],
    ids=["raises", "saves", "bytes-raises", "memory-saves"],
)
def test_every_id_keeps_its_own_vector_wherever_a_step_is_interrupted(store, kind):
    ids = torch.cat([EARLY[:2], LATE])
    features, everyone = ids_only(x=ids, y=ids), torch.cat([EARLY, LATE])

    def outcome(trainer):
        return [
            (
                *trainer.sparse.read_vectors(name, everyone),
                sorted((i, e[2].tolist()) for i, e in own.items()),
            )
            for name, own in trainer.contents().items()
        ]

    def is_same(ours, theirs):
        return all(map(torch.equal, ours[:2], theirs[:2])) and ours[2] == theirs[2]

    reference = trained(store())
    before = outcome(reference)
    reference.sparse(features)
    after, seen = outcome(reference), set()
    for at in count(0, 17 if store() else 3):
        trainer = trained(store())
        handler = stop if kind == "raises" else trainer.sparse.state_dict
        if not interrupted(lambda t=trainer: t.sparse(features), handler, at):
            break
        for ours, old, new in zip(outcome(trainer), before, after, strict=True):
            assert is_same(ours, new) or (kind == "raises" and is_same(ours, old)), f"at line {at}"
            seen.add(is_same(ours, new))
        trainer.sparse.close()
    assert at > 150 and seen == ({False, True} if kind == "raises" else {True})


def test_a_state_dict_finishes_an_interrupted_step():
    whole, cut = trained(None).sparse, trained(None).sparse
    whole(ids_only(x=LATE, y=LATE))
    with (
        mock.patch.object(type(cut.table_set), "refresh", side_effect=KeyboardInterrupt),
        suppress(KeyboardInterrupt),
    ):
        cut(ids_only(x=LATE, y=LATE))
    torch.testing.assert_close(cut.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_no_signal_handler_is_touched():
    with mock.patch.object(signal, "signal") as setting:
        sparse = trained(DictStore()).sparse
        sparse.write_vectors("a", LATE, torch.ones(2, 4))
    setting.assert_not_called()
