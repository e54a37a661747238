"""What another collection holds is refused only while that collection is really alive."""

import gc
from collections.abc import Callable


def still_holds(condition: Callable[[], object]) -> bool:
    """Whether `condition` is true, also once collections that linger in a cycle are freed."""
    if not condition():
        return False
    gc.collect()
    return bool(condition())
