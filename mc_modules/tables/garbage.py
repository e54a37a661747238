"""Asks the garbage collector which objects are alive, where no reference leads to them."""

import gc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def still_holds(condition: Callable[[], object]) -> bool:
    """Whether `condition` is true, also once collections that linger in a cycle are freed."""
    if not condition():
        return False
    gc.collect()
    return bool(condition())


def live_instances(kind: type[T], beside: object) -> list[T]:
    """All in this process, also if `gc.freeze()` has hidden those as old as `beside`."""
    objects = gc.get_objects()
    if gc.get_freeze_count() and id(beside) not in map(id, objects):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    # isinstance would raise for a dead proxy.
    return [own for own in objects if issubclass(type(own), kind)]
