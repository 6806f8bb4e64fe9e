"""Sums that do not depend on the number of threads."""

import torch
from torch import Tensor


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def sum_last(x: Tensor) -> Tensor:
    """Over the last axis, which is kept."""
    if x.device.type == "cpu" and x.shape[-1] > 0 and x.shape[:-1].numel() == 1:
        # `sum` would split a lone row between threads; `cumsum` is serial, and adds in float64.
        return x.cumsum(-1)[..., -1:].clone()
    return x.sum(-1, keepdim=True)


def sum_all(x: Tensor) -> Tensor:
    return sum_last(x.reshape(-1).to(widest_dtype(x.device))).squeeze(0)
