"""A rank's requests on their way, in the shape that TorchRec's `KJTAllToAll` takes.

So their sizes travel in a pipeline's fused all-to-all, and their headers are read where TorchRec
reads its own lengths: on the stream of the input dist, which may wait for the device.
`mc_modules.tables.ranks` describes a header, and `mc_modules.core.requests` the words after it.
"""

from typing import Any

import numpy as np
import torch

from mc_modules.core.bags import edges_of
from mc_modules.core.memory import upload


class _Key(str):
    """TorchRec hands `dist_init` nothing of the parcel that left but a key."""

    parcel: "Parcel"


class Parcel:
    """Has those methods of a KeyedJaggedTensor that its exchange calls, and one key a rank.

    It is also the sharding context in which TorchRec notes the `output_splits`.
    """

    def __init__(self, words: torch.Tensor, splits: list[int], header_size: int) -> None:
        self.words, self.splits, self._header_size = words, splits, header_size
        self.output_splits = splits
        # Once it has arrived: as much of each rank's words as our own header is long.
        self.headers: np.ndarray = np.empty(0)

    @classmethod
    def of(cls, headers: np.ndarray, words: torch.Tensor, splits: list[int]) -> "Parcel":
        """Each rank's share of `words` starts with room for its header."""
        parcel = cls(words, splits, headers.shape[1])
        words.index_copy_(0, parcel._header_places(), upload(headers.ravel(), words.device))
        return parcel

    @classmethod
    def dist_init(cls, keys: list[_Key], tensors: list[torch.Tensor], **_: Any) -> "Parcel":
        """The parcel that has arrived."""
        left = keys[0].parcel
        return cls(tensors[0], left.output_splits, left._header_size).sync()

    def sync(self) -> "Parcel":
        """A pipeline that looks up on another stream counts on this wait, which comes last."""
        headers = self.words.index_select(0, self._header_places()).cpu()
        self.headers = headers.numpy().reshape(len(self.splits), -1)
        return self

    def _header_places(self) -> torch.Tensor:
        edges = edges_of(self.splits)
        places = np.minimum(edges[:-1, None] + np.arange(self._header_size), edges[-1] - 1)
        return upload(places.ravel(), self.words.device)

    def keys(self) -> list[_Key]:
        (key := _Key("requests")).parcel = self
        return [key] * len(self.splits)

    def values(self) -> torch.Tensor:
        return self.words

    def device(self) -> torch.device:
        return self.words.device

    def variable_stride_per_key(self) -> bool:
        return True  # so no stride is sent

    def dist_labels(self) -> list[str]:
        return ["values"]

    def dist_tensors(self) -> list[torch.Tensor]:
        return [self.words]

    def dist_splits(self, key_splits: list[int]) -> list[list[int]]:
        return [self.splits]

    def record_stream(self, stream: torch.Stream) -> None:
        self.words.record_stream(stream)
