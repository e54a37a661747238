"""How a vector is stored: as float32, as float16, or as bytes with a float32 scale and offset."""

from dataclasses import dataclass

import numpy as np
import torch

from .manifest import DType

_ELEMENTS = {"float32": "<f4", "float16": "<f2", "int8": "u1"}
DTYPES = tuple(_ELEMENTS)
# Vectors are encoded, compared and copied in chunks of about this many float32 bytes.
CHUNK_BYTES = 2 << 20


@dataclass(frozen=True)
class Encoding:
    dtype: DType
    dim: int

    @property
    def element(self) -> np.dtype:
        return np.dtype(_ELEMENTS[self.dtype])

    @property
    def width(self) -> int:
        """Elements in a stored row."""
        return self.dim + 8 if self.dtype == "int8" else self.dim

    @property
    def row_bytes(self) -> int:
        return self.width * self.element.itemsize

    @property
    def chunk_rows(self) -> int:
        return max(CHUNK_BYTES // (4 * self.dim), 1)

    def encode(self, vectors: torch.Tensor, table: str) -> np.ndarray:
        """uint8[n, row_bytes] on the CPU. The device of `vectors` computes, and all agree."""
        rows = vectors.float()
        if self.dtype != "int8":
            rows = rows.half() if self.dtype == "float16" else rows
            self._require_finite(torch.stack(rows.aminmax()) if len(rows) else rows, table)
        else:
            low = rows.amin(dim=1, keepdim=True) + 0.0  # -0.0 and 0.0 tie for the minimum
            # By a tensor: to divide by a number, CUDA multiplies by its rounded reciprocal.
            scale = (rows.amax(dim=1, keepdim=True) - low).abs() / torch.full_like(low, 255)
            self._require_finite(scale * 255 + low, table)
            steps = (rows - low).div_(torch.where(scale > 0, scale, 1)).round_().clamp_(0, 255)
            terms = torch.cat([scale, low], dim=1).view(torch.uint8)
            rows = torch.cat([steps.to(torch.uint8), terms], dim=1)
        return rows.cpu().contiguous().numpy().view(np.uint8).reshape(-1, self.row_bytes)

    def _require_finite(self, values: torch.Tensor, table: str) -> None:
        if not values.isfinite().all():
            wider = (
                ""
                if self.dtype == "float32"
                else " For large values, export a base with dtype='float32'."
            )
            raise ValueError(
                f"Table '{table}' has values that {self.dtype} cannot hold or servers cannot use: "
                "NaN, infinite or too large, in an id's vector or in a fallback row. Check the "
                f"training run, and load a checkpoint from before it diverged.{wider}"
            )


def differ(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of the stored `rows` are not their `others`, byte for byte."""
    word = next(f"u{size}" for size in (8, 4, 2, 1) if rows.shape[1] % size == 0)
    return np.asarray((rows.view(word) != others.view(word)).any(axis=1))
