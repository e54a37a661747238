"""An output put together when it is first used, so that dense layers overlap its exchange."""

from collections.abc import Callable
from typing import Any

import torch
from torchrec.distributed.types import LazyAwaitable, LazyGetItemMixin


class Deferred(LazyGetItemMixin, LazyAwaitable):
    """Calls `finish` once."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish: Callable[[], Any] | None = finish
        self._finished: Any = None

    @torch.compiler.disable
    def _wait_impl(self) -> Any:
        if self._finish is not None:
            self._finished, self._finish = self._finish(), None
        return self._finished
