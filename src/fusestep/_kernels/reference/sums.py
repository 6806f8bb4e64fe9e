"""Sums that do not depend on the number of threads."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors.memory import is_wrapper
from .slices import boxes, slice_size

_RUN = 1 << 14
_HAVE_FLOAT64 = ("cpu", "cuda")


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in _HAVE_FLOAT64 else _probed_widest_dtype(device)


@functools.cache
def _probed_widest_dtype(device: torch.device) -> torch.dtype:
    try:
        torch.ones(1, dtype=torch.float64, device=device).sqrt()
    except (TypeError, RuntimeError):  # as on MPS, and some of Intel's GPUs
        return torch.float32
    return torch.float64


def sum_last(x: Tensor) -> Tensor:
    """Over the last axis, which is kept."""
    # On a CPU, `sum` splits a lone long row between threads, but never one of several rows.
    splits = x.is_cpu and not torch.compiler.is_compiling()  # a trace would fix the sizes
    while splits and x.shape[-1] > _RUN and x.shape[:-1].numel() == 1:
        x = F.pad(x, (0, -x.shape[-1] % _RUN)).unflatten(-1, (-1, _RUN)).sum(-1)
    return x.sum(-1, keepdim=True)


def sum_all(x: Tensor) -> Tensor:
    return sum_last(x.reshape(-1).to(widest_dtype(x.device))).squeeze(0)


def _slices(tensor: Tensor, most: int) -> list[Tensor]:
    if tensor.numel() <= most or is_wrapper(tensor):
        return [tensor]
    return [tensor[box] for box in boxes(tensor.shape, most)]


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    wide = widest_dtype(tensors[0].device)
    most = slice_size(max(tensor.numel() for tensor in tensors))
    parts = [part for tensor in tensors for part in _slices(tensor, most)]
    total = sum_all(torch.stack([sum_all(part.to(wide).square()) for part in parts]))
    plain = torch.empty((), dtype=wide, device=total.device)  # even if the tensors are wrappers
    plain.copy_(total)
    return plain
