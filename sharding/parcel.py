"""A rank's requests on their way, in the shape that TorchRec's `KJTAllToAll` takes.

So their sizes travel in a pipeline's fused all-to-all, and their header is read where TorchRec
reads its own lengths: on the stream of the input dist, which may wait for the device.
`mc_modules.tables.ranks` describes the header, and `mc_modules.core.requests` the words.
"""

from typing import Any

import numpy as np
import torch

from mc_modules.core.memory import upload


class Parcel:
    """Has those methods of a KeyedJaggedTensor that its exchange calls."""

    headers: np.ndarray  # those of all ranks, once it has arrived

    def __init__(self, headers: torch.Tensor, words: torch.Tensor, splits: list[int]) -> None:
        self._headers, self.words, self._splits = headers, words, splits

    @classmethod
    def of(cls, headers: np.ndarray, words: torch.Tensor, splits: list[int]) -> "Parcel":
        return cls(upload(headers.ravel(), words.device).int(), words, splits)

    @classmethod
    def dist_init(cls, tensors: list[torch.Tensor], **_: Any) -> "Parcel":
        """The parcel that has arrived."""
        return cls(tensors[0], tensors[1], []).sync()

    def sync(self) -> "Parcel":
        """A pipeline that looks up on another stream counts on this wait, which comes last."""
        self.headers = self._headers.cpu().numpy()
        return self

    def keys(self) -> list[str]:
        return []

    def values(self) -> torch.Tensor:
        return self.words

    def device(self) -> torch.device:
        return self.words.device

    def variable_stride_per_key(self) -> bool:
        return True  # so no stride is sent

    def dist_labels(self) -> list[str]:
        return ["lengths", "values"]

    def dist_tensors(self) -> list[torch.Tensor]:
        return [self._headers, self.words]

    def dist_splits(self, key_splits: list[int]) -> list[list[int]]:
        return [[len(self._headers) // len(self._splits)] * len(self._splits), self._splits]

    def record_stream(self, stream: torch.Stream) -> None:
        self.words.record_stream(stream)
