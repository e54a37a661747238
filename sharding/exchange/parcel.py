"""A rank's requests on their way, in the shape that TorchRec's `KJTAllToAll` takes.

So their sizes travel in a pipeline's fused all-to-all, and they are unpacked where TorchRec unpacks
its own features: on the stream of the input dist, which may wait for the device.

    header   for each rank: the length of a failure's text, whether there are scales, each lookup's
             number of ids, and each lookup's number of requests
    words    for each rank: each lookup's ids, their kinds, their scales, and that text
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from .layout import Requests
from .segments import gather, starts_of, upload

_LONGEST_FAILURE = 2000


class Contents(NamedTuple):
    """What all ranks ask of this one, in order of lookup and then of rank."""

    ids: torch.Tensor
    kinds: torch.Tensor
    scales: torch.Tensor | None
    sizes: np.ndarray  # [lookups, ranks]
    asks: np.ndarray  # [lookups, ranks]
    has_repeats: bool  # whether an id stands for several
    failures: dict[int, str]  # by the rank that had a bad batch


def _segments(header: np.ndarray) -> np.ndarray:
    """[ranks, 3 * lookups + 1]: the sizes of the segments of `words`."""
    sizes, asks = np.split(header[:, 2:], 2, axis=1)
    return np.concatenate([2 * sizes, asks, sizes * header[:, 1:2], header[:, :1]], axis=1)


class Parcel:
    """Has those methods of a KeyedJaggedTensor that its exchange calls, and one key a rank."""

    contents: Contents

    def __init__(self, header: torch.Tensor, words: torch.Tensor, splits: list[int]) -> None:
        self._header, self._words, self._splits = header, words, splits

    @classmethod
    def of(cls, requests: Requests, has_scales: bool) -> "Parcel":
        (lookups, ranks), words = requests.asks.shape, requests.words
        header = np.zeros((ranks, 2 + 2 * lookups), np.int64)
        header[:, 1], header[:, 2:] = has_scales, np.concatenate([requests.sizes, requests.asks]).T
        segments = _segments(header)
        words = gather(words, requests.starts.reshape(-1, ranks).T, segments[:, :-1])
        return cls._with_header(header, words)

    @classmethod
    def of_failure(cls, text: str, lookups: int, ranks: int, device: torch.device) -> "Parcel":
        """No requests, and the reason for every rank."""
        letters = [ord(letter) for letter in text[:_LONGEST_FAILURE]]
        header = np.zeros((ranks, 2 + 2 * lookups), np.int64)
        header[:, 0] = len(letters)
        words = torch.tensor(letters * ranks, dtype=torch.int32, device=device)
        return cls._with_header(header, words)

    @classmethod
    def _with_header(cls, header: np.ndarray, words: torch.Tensor) -> "Parcel":
        on_device = upload(header.ravel(), words.device).int()
        return cls(on_device, words, _segments(header).sum(axis=1).tolist())

    @classmethod
    def dist_init(cls, tensors: list[torch.Tensor], num_workers: int, **_: Any) -> "Parcel":
        """The parcel that has arrived."""
        return cls(tensors[0], tensors[1], [0] * num_workers).sync()

    def sync(self) -> "Parcel":
        """Unpack the `contents`."""
        header = self._header.cpu().numpy().astype(np.int64).reshape(len(self._splits), -1)
        segments = _segments(header)
        sizes, asks = np.split(header[:, 2:].T, 2)
        words = gather(self._words, starts_of(segments).T, segments.T)
        totals = [2 * sizes.sum(), asks.sum(), (sizes * header[:, 1]).sum(), header[:, 0].sum()]
        ids, kinds, scales, letters = words.split([int(total) for total in totals])
        texts = enumerate(letters.split(header[:, 0].tolist())) if len(letters) else ()
        self.contents = Contents(
            ids.view(torch.int64),
            kinds,
            scales.view(torch.float32) if header[:, 1].all() else None,
            sizes,
            asks,
            bool(len(kinds) and kinds.max() > 1),
            {rank: "".join(map(chr, text.tolist())) for rank, text in texts if len(text)},
        )
        self._words = words
        return self

    def keys(self) -> list[str]:
        return ["requests"] * len(self._splits)

    def values(self) -> torch.Tensor:
        return self._words

    def device(self) -> torch.device:
        return self._words.device

    def stride(self) -> int:
        return 1

    def variable_stride_per_key(self) -> bool:
        return False

    def dist_labels(self) -> list[str]:
        return ["lengths", "values"]

    def dist_tensors(self) -> list[torch.Tensor]:
        return [self._header, self._words]

    def dist_splits(self, key_splits: list[int]) -> list[list[int]]:
        return [[len(self._header) // len(self._splits)] * len(self._splits), self._splits]

    def record_stream(self, stream: torch.Stream) -> None:
        self._words.record_stream(stream)
