"""One channel for each store in a process, so that every module sees every pending write."""

import atexit
import os
import threading
import weakref
from collections.abc import Hashable

from .base import Store
from .channel import Channel
from .drivers import driver_of
from .shelter import sheltered

_lock = threading.RLock()
_channels: weakref.WeakValueDictionary[Hashable, Channel] = weakref.WeakValueDictionary()


@sheltered
def join(store: Store, user: object) -> Channel:
    """The channel to `store`, which stays open for `user`."""
    with _lock:
        driver = driver_of(store)
        identity = driver.identity()
        channel = _channels.get(identity)
        if channel is None:
            driver.check()
            channel = _channels[identity] = Channel(store)
        elif channel.store is not store:
            store.close()  # it is another object for the same rows
        channel.users.add(user)
        return channel


@sheltered
def leave(channel: Channel, user: object, close: bool) -> None:
    """The last user to leave a flushed channel may `close` its store."""
    with _lock:
        channel.users.discard(user)
        if close and not channel.users:
            for identity, other in list(_channels.items()):
                if other is channel:
                    del _channels[identity]
            channel.close()


def open_channels() -> list[Channel]:
    """Takes no lock, since the main thread calls it."""
    return [channel for ref in _channels.valuerefs() if (channel := ref()) is not None]


def _flush_at_exit() -> None:
    for channel in open_channels():
        channel.flush_at_exit()


def _before_fork() -> None:
    for channel in open_channels():
        channel.before_fork()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    for channel in open_channels():
        channel.after_fork_in_child()


atexit.register(_flush_at_exit)
os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
