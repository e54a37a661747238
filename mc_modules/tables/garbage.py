"""Asks the garbage collector which objects are alive, where no reference leads to them."""

import gc
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def still_holds(condition: Callable[[], object]) -> bool:
    """Whether `condition` is true, also once collections that linger in a cycle are freed."""
    if not condition():
        return False
    gc.collect()
    return bool(condition())


def live_instances(kind: type[T], beside: Iterable[object]) -> list[T]:
    """All in this process, also if `gc.freeze()` has hidden those as old as any of `beside`."""
    objects = gc.get_objects()
    if gc.get_freeze_count() and not set(map(id, objects)).issuperset(map(id, beside)):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    # isinstance would raise for a dead proxy.
    return [own for own in objects if issubclass(type(own), kind)]
