"""`RowLoss`: what autograd and the chunk driver need to know of a loss on logits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._kernels.contract import working_dtype
from ..._kernels.transfers import to_device
from ..base import Flags, Loss, Tensors
from .weights import reduced


class RowLoss(Loss):
    """A loss whose first tensors are logits, classes last. Only the first has a gradient.

    Outputs have the rows' axes first, and are 0 in rows that are not live. A subclass must write
    `reference` and `backward`. To be reduced, it has a field named `reduction`.
    """

    tensor_names: ClassVar[Sequence[str]] = ("logits",)
    heads = 1  # how many of those are logits
    # For each of its other tensors: whether it has the rows' axes first. None if they all do.
    per_row: ClassVar[Flags | None] = None
    temporaries = 0  # how many wide copies of one of `row_boxes` it may hold, beside the kernels
    wide_logits = False  # whether 16-bit GEMMs should give float32 logits, where they can

    @property
    def reduction(self) -> str:
        """Of its first output. If that is reduced, no other is differentiable."""
        return "none"

    @property
    def covers_all_rows(self) -> bool:
        """Whether some detached output is defined in the rows that are not live."""
        return False

    def forward(self, tensors: Tensors) -> list[Tensor]:
        return self.reference(tensors)

    def empty_results(self, tensors: Tensors) -> list[Tensor]:
        logits = tensors[0]
        shape = logits.shape[:-1] if self.reduction == "none" else ()
        return [logits.new_empty(shape, dtype=working_dtype(logits.dtype))]

    def unreduced(self) -> "RowLoss":
        """The same loss without the reduction, for logits with one axis of rows."""
        loss: Any = self
        return self if self.reduction == "none" else replace(loss, reduction="none")

    def reduce(self, losses: Tensor, tensors: Tensors) -> Tensor:
        """The first output, from each row's loss."""
        divisor = self.divisor(tensors) if self.reduction == "mean" else None
        return reduced(losses, self.reduction, divisor)

    def upstream_of_rows(self, upstream: Tensor, tensors: Tensors) -> Tensor:
        """The gradient of each row's loss, from that of the first output."""
        if self.reduction == "mean":
            upstream = upstream / self.divisor(tensors)
        return upstream.expand(tensors[0].shape[:-1])

    # The rest may get logits that have a shape and a dtype, but no values.

    def check_rows(self, tensors: Tensors) -> None:
        """Raise for bad values, where that is cheap, while their positions are the caller's."""

    def live_rows(self, tensors: Tensors) -> Tensor | None:
        """Which rows count. None if all do."""
        return None

    def live_row_count(self, tensors: Tensors) -> Tensor:
        logits, live = tensors[0], self.live_rows(tensors)
        dtype = working_dtype(logits.dtype)
        if live is None:
            return logits.new_full((), math.prod(logits.shape[:-1]), dtype=dtype)
        return to_device(live.sum().to(dtype), logits.device)

    def divisor(self, tensors: Tensors) -> Tensor:
        """Of the mean. By default it is 1 if no row counts, so that the mean is then 0."""
        return torch.clamp(self.live_row_count(tensors), min=1)

    def gradient_bound(self, tensors: Tensors, upstreams: Tensors) -> Tensor | None:
        """For each row, a bound on the size of its logits' gradients, if one is known.

        With it, the chunk driver can scale them to the top of float16's range.
        """
        return None
