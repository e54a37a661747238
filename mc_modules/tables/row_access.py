"""Reads and writes rows of any tensor that autograd or an optimizer can leave.

The kernels take dense, contiguous tensors on the rows' device. Others go through PyTorch.
"""

import torch

from ..core.backends import Backend


def suits_kernels(tensor: torch.Tensor, device: torch.device) -> bool:
    is_dense = type(tensor) is torch.Tensor and not tensor.is_sparse
    return is_dense and tensor.device == device and tensor.is_contiguous()


def fill_rows(tensor: torch.Tensor, rows: torch.Tensor, value: float) -> None:
    """`tensor[rows] = value`, skipping negative rows."""
    if tensor.is_sparse:
        tensor._values()[torch.isin(tensor._indices()[0], rows)] = value
    else:
        tensor.data[rows[rows >= 0].to(tensor.device)] = value


def gather_rows(kernels: Backend, tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`tensor[rows]`, as [rows, width]."""
    if tensor.is_sparse:
        values = tensor.coalesce().index_select(0, rows).to_dense()
    elif suits_kernels(tensor, rows.device):
        values = kernels.gather_rows(tensor, rows)
    else:
        values = tensor[rows.to(tensor.device)]
    return values.reshape(len(rows), -1)


def scatter_rows(
    kernels: Backend, tensor: torch.Tensor, rows: torch.Tensor, values: torch.Tensor
) -> None:
    """`tensor[rows] = values`. A sparse tensor's rows must have been zeroed."""
    values = values.to(tensor.device, tensor.dtype).view(len(rows), *tensor.shape[1:])
    if tensor.is_sparse:
        tensor.add_(
            torch.sparse_coo_tensor(rows[None], values, tensor.shape, check_invariants=True)
        )
    elif suits_kernels(tensor, rows.device):
        kernels.scatter_rows(tensor, rows, values)
    else:
        tensor.data[rows.to(tensor.device)] = values
