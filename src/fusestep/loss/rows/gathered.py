"""A few of each row's logits, as a row loss, so that a linear head need not keep the rest."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..base import Flags, Tensors
from .base import RowLoss


@dataclass
class Gathered(RowLoss):
    """The logits at `ids`, which differ within a row, and 0 at their padding of -1."""

    tensor_names = ("logits", "ids", "live")

    def reference(self, tensors: Tensors) -> list[Tensor]:
        logits, ids, _ = tensors
        found = logits.gather(-1, ids.clamp(min=0)).to(working_dtype(logits.dtype))
        return [found.where(ids >= 0, 0).contiguous()]

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        logits, ids, _ = tensors
        return [logits.new_empty(ids.shape, dtype=working_dtype(logits.dtype))]

    def backward(
        self, tensors: Tensors, kept: Tensors, upstreams: Tensors, wanted: Flags, inplace: bool
    ) -> list[Tensor]:
        logits, ids, _ = tensors
        grad = logits.zero_() if inplace else torch.zeros_like(logits)
        values = upstreams[0].where(ids >= 0, 0).to(grad.dtype)
        return [grad.scatter_add_(-1, ids.clamp(min=0), values)]

    def live_rows(self, tensors: Tensors) -> Tensor | None:
        return tensors[2]

    def gradient_bound(self, tensors: Tensors, upstreams: Tensors) -> Tensor:
        return upstreams[0].abs().amax(-1)
