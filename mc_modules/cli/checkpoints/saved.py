"""What the readers of both kinds of checkpoint share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..errors import CommandError


class SavedTensor(NamedTuple):
    """A tensor that stays on the disk until it is `read`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def damaged(cause: object) -> CommandError:
    """The error for a checkpoint that cannot be read, with the first sentence of `cause`."""
    sentence = " ".join(str(cause).split()).split(". ")[0][:300] or type(cause).__name__
    return CommandError(f"the checkpoint is damaged or cut short ({sentence}). Use another one.")
