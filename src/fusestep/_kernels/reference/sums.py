"""Sums that do not depend on the number of threads."""

import torch
import torch.nn.functional as F
from torch import Tensor

_RUN = 1 << 14


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def sum_last(x: Tensor) -> Tensor:
    """Over the last axis, which is kept."""
    # On a CPU, `sum` splits a lone long row between threads, but never one of several rows.
    while x.is_cpu and x.shape[-1] > _RUN and x.shape[:-1].numel() == 1:
        x = F.pad(x, (0, -x.shape[-1] % _RUN)).unflatten(-1, (-1, _RUN)).sum(-1)
    return x.sum(-1, keepdim=True)


def sum_all(x: Tensor) -> Tensor:
    return sum_last(x.reshape(-1).to(widest_dtype(x.device))).squeeze(0)
