"""A signal's handler can raise, or use the store, between any two bytecodes of a store call."""

import signal
import sys
import threading
import time
from itertools import count

import pytest

from mc_modules.store import LmdbStore
from mc_modules.store.channel import Channel
from mc_modules.store.describe import describe

from .support import DeletingStore, Pair
from .test_background import key, packed, unpacked

pytestmark = [pytest.mark.usefixtures("eager_writer"), pytest.mark.timeout(60, method="thread")]


def interrupted_at(number, handler, call):
    """Run `handler` before the main thread's bytecode of that `number`. Says if there was one."""
    left = [number]

    def trace(frame, event, _):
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


@pytest.mark.parametrize("stride", [1, 13])
@pytest.mark.parametrize("reenters", [False, True])
def test_at_every_bytecode_it_stays_usable_and_a_repeat_is_harmless(reenters, stride, tmp_path):
    channel = Channel(DeletingStore() if stride == 1 else LmdbStore(tmp_path))
    keys = [key(1), key(2)]

    def calls():
        channel.make_room()
        channel.put("a", packed([1, 2], number))
        read = channel.start_read("a", keys, background=True)
        channel.delete("a", keys[1:])
        channel.finish_read(read)
        channel.drain()

    def handler():
        if reenters:
            channel.put("a", packed([3], number))
            channel.drain()
        else:
            raise KeyboardInterrupt

    for number in count(0, stride):
        if not interrupted_at(number, handler, calls):
            break
        if not reenters:
            calls()
        assert unpacked(channel.read("a", keys)) == {1: number}
    assert number > 300
    channel.close()


def test_ctrl_c_in_a_direct_call_leaves_a_folder_usable(tmp_path):
    store = LmdbStore(tmp_path)

    def interrupt():
        raise KeyboardInterrupt

    for number in count():
        if not interrupted_at(number, interrupt, lambda: store.read("a", [b"key"])):
            break
    store.grow(1 << 42)  # which waits for every call to have left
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
