"""A signal's handler can raise, or use the store, between any two bytecodes of a store call."""

import signal
import sys
import threading
import time
from itertools import count

import pytest
import torch

from mc_modules.store import LmdbStore
from mc_modules.store.describe import describe
from mc_modules.store.records import Records

from .support import DeletingStore, Pair

pytestmark = [pytest.mark.usefixtures("eager_writer"), pytest.mark.timeout(60, method="thread")]


def interrupted_at(number, handler, call):
    """Run `handler` before the store's bytecode of that `number`. Says if there was one."""
    left = [number]

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("mc_modules.store"):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode":
            left[0] -= 1
            if left[0] == -1:
                handler()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return left[0] < 0


@pytest.mark.parametrize("reenters", [False, True])
def test_at_every_bytecode_it_stays_usable_and_a_repeat_is_harmless(reenters):
    sparse = Pair(DeletingStore()).train(0).sparse
    store, ids = sparse.table_set["a"].store, torch.tensor([101, 102])

    def calls():
        store.put(Records(ids, ids, torch.full((2, 4), float(number)), {}))
        store.read_ahead(ids.numpy())
        store.delete(ids[1:])
        store.make_room()

    def handler():
        if not reenters:
            raise KeyboardInterrupt
        sparse.flush()

    for number in count():
        if not interrupted_at(number, handler, calls):
            break
        if not reenters:
            calls()
        vectors, found = sparse.read_vectors("a", ids)
        assert found.tolist() == [True, False] and vectors[0].eq(number).all()
    assert number > 300


def test_ctrl_c_in_a_direct_call_leaves_a_folder_usable(tmp_path):
    (store := LmdbStore(tmp_path)).write("a", {b"key": b""})

    def interrupt():
        raise KeyboardInterrupt

    for number in count():
        if not interrupted_at(number, interrupt, lambda: store.read("a", [b"key"])):
            break
    store.grow(1 << 42)  # which LMDB refuses while a transaction is open
    store.write("a", {b"key": b"value"})
    assert number > 20 and store.read("a", [b"key"]) == [b"value"]


def test_a_handler_can_take_a_state_dict_while_a_flush_waits_for_the_store(tmp_path):
    taken, main = [], threading.get_ident()

    class Signalling(LmdbStore):
        def flush(self):
            if not taken:
                taken.append(None)
                signal.pthread_kill(main, signal.SIGUSR1)
                time.sleep(0.05)
            super().flush()

    pair = Pair(Signalling(tmp_path)).train(*range(6))
    previous = signal.signal(signal.SIGUSR1, lambda *_: taken.append(pair.sparse.state_dict()))
    try:
        pair.sparse.flush()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(taken) == 2
    pair.train(0, 1).assert_reads_alike()
    describe(tmp_path, verify=True)
