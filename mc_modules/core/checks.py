"""Checks of arguments that several modules take."""

import operator

import torch

# In bytes. CUDA refuses an assertion with a longer message, even one that holds.
_LONGEST_ASSERTION = 254


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """`value` as an int, refused unless it is an integer in [low, high]."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be between {low:,} and {high:,}, not {number:,}.")
    return number


def _with_own_memory(ids: torch.Tensor, owner: str) -> torch.Tensor:
    if hasattr(ids, "trigger_wait"):  # the result of a functional collective
        ids = ids.trigger_wait()
    if type(ids).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{owner}: ids must be a plain tensor, not a {type(ids).__name__}.")
    return ids


def check_tensor(
    what: str, tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], like: torch.Tensor
) -> None:
    """Refuse a tensor that the kernels, which check nothing, would read or write out of bounds."""
    plain = type(tensor) is torch.Tensor and tensor.is_contiguous()
    if not plain or (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, like.device):
        raise RuntimeError(
            f"{what} must be a plain, contiguous {dtype}{list(shape)} on {like.device}, and is a "
            f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}. Move or load the whole map."
        )


def as_ids(ids: torch.Tensor, owner: str) -> torch.Tensor:
    """`ids` as contiguous int64: narrower integers are widened, uint64 is reinterpreted."""
    if not isinstance(ids, torch.Tensor):
        raise TypeError(f"{owner}: ids must be an integer tensor, not {type(ids).__name__}.")
    if type(ids) is not torch.Tensor and not torch.compiler.is_compiling():
        ids = _with_own_memory(ids, owner)
    dtype = ids.dtype
    if dtype == torch.int64:
        return ids.contiguous()
    if dtype == torch.uint64:
        return ids.contiguous().view(torch.int64)
    # torch.tensor([]) is float32, and is how an empty batch is often written.
    if (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool) and ids.numel():
        raise TypeError(
            f"{owner}: ids must be integers, not {dtype}. Keep them in int64 from the source on: "
            "a float cannot hold a large id exactly."
        )
    return ids.to(torch.int64).contiguous()


def require(holds: torch.Tensor, message: str, wait: bool = False) -> None:
    """Raise a ValueError unless a bool tensor `holds`.

    In a graph, and on a GPU unless the caller can `wait`, this is an assertion on the device
    instead. It stops the stream before any later kernel runs.
    """
    if torch.compiler.is_compiling():
        torch._assert_async(holds, message[:_LONGEST_ASSERTION])
    elif not (holds.is_cpu or wait):
        torch._assert_async(holds, message.encode()[:_LONGEST_ASSERTION].decode(errors="ignore"))
    elif not holds:
        raise ValueError(message)
