"""Tensors of an optimizer's state, shaped and placed as a model tensor is."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dtensor import local_part, placed_like
from .._kernels.tensors.memory import is_wrapper, require_memory
from .._kernels.tensors.pages import with_huge_pages

State = dict[str, Any]  # of one parameter


class StateTensor(NamedTuple):
    """One that a complete state has."""

    key: str
    role: str  # one of the contract's `ROLES`
    dtype: torch.dtype


def real_view(tensor: Tensor) -> Tensor:
    """A complex number is updated as two real ones."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def empty_like(model: Tensor, dtype: torch.dtype) -> Tensor:
    # Bytes come in blocks, which follow the axes and not the memory.
    order = torch.contiguous_format if dtype is torch.uint8 else torch.preserve_format
    tensor = torch.empty_like(model, dtype=dtype, memory_format=order)
    with_huge_pages(local_part(tensor))  # the step then misses the TLB far less
    return tensor


def zeros_like(model: Tensor, dtype: torch.dtype) -> Tensor:
    return empty_like(model, dtype).zero_()


def conformed(name: str, value: Any, model: Any, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """`value` itself, if it is right already and no `copy` is asked for."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}: expected a tensor")
    if value.shape != model.shape:
        raise ValueError(f"{name} has shape {list(value.shape)}: expected {list(model.shape)}")
    if value.dtype is not dtype and {value.dtype, dtype} & {torch.uint8, torch.int16}:
        raise ValueError(f"{name} has dtype {value.dtype}: expected {dtype}")  # bits, not numbers
    if not is_wrapper(local_part(value)):
        require_memory(name, local_part(value))
    value = placed_like(model, value)
    if not copy and value.dtype is dtype and local_part(value).device == local_part(model).device:
        return value
    result = empty_like(model, dtype)
    local_part(result).copy_(local_part(value))
    return result
